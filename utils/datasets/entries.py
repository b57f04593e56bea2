"""From a split's sources to its images, each with the place of its labels; and from those labels to the classes."""

import contextlib
import os
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from asymyolo.utils import limits
from asymyolo.utils.datasets.annotation_file import AnnotationFile
from asymyolo.utils.datasets.image_lookup import Others, find_images, stem
from asymyolo.utils.datasets.label_formats import file_format, open_annotation_file
from asymyolo.utils.datasets.listing import Source, listed_ids, listed_paths, pair_files
from asymyolo.utils.datasets.records import Problem
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.errors import UserError
from asymyolo.utils.io import cache
from asymyolo.utils.io.files import natural_order


class Entry(NamedTuple):
    image: str
    labels: str | AnnotationFile | None
    key: Any = None  # the image's, in a catalogue


Entries = tuple[list[Entry], list[Problem]]


def _catalogue_entries(catalogue: AnnotationFile, source: Source, spec: DataSpec, others: Others) -> Entries:
    if source.pairs:
        return [Entry(image, catalogue, key) for image, key in source.pairs], []
    files = catalogue.files
    keys = sorted(files, key=lambda key: (isinstance(key, str), key))
    times = listed_ids(source.ids) if source.ids else None
    folders = [source.images] if source.images else [catalogue.path.parent, *[r for r in spec.roots if r.is_dir()][:1]]
    listed = None
    if source.images and source.images.is_file():
        listed = Counter(listed_paths(source.images, spec.roots))
        folders, stems = list(dict.fromkeys(Path(path).parent for path in listed)), set(map(stem, listed))
        if len(folders) > 1:  # names such as cam1/0001.jpg start from the folder above
            folders = [Path(os.path.commonpath(folders))]
        keys = [key for key in keys if stem(files[key]) in stems]
    keys = [key for key in keys if times is None or times[stem(files[key])]]
    found = find_images([files[key] for key in keys], folders, None if source.images else others)

    entries = []
    for key, image in zip(keys, found):
        if isinstance(image, str):
            repeats = (1 if times is None else times[stem(image)]) * (1 if listed is None else listed[image])
            entries += [Entry(image, catalogue, key)] * repeats
    return entries, [odd._replace(where=f"{catalogue.path}: {odd.where}") for odd in found if isinstance(odd, Problem)]


def _entries(source: Source, spec: DataSpec, others: Others) -> Entries:
    if source.catalogue:
        return _catalogue_entries(open_annotation_file(source.catalogue), source, spec, others)
    pairs, problems = pair_files(source, spec.roots, others)
    return [Entry(*pair) for pair in pairs], problems


def _training_images(spec: DataSpec, but: Source) -> set[str]:
    try:
        sources = [source for source in spec.sources("train", fetch=False) if source != but]
        return {entry.image for source in sources for entry in _entries(source, spec, set)[0]}
    except UserError:
        return set()


def source_entries(source: Source, spec: DataSpec, split: str) -> Entries:
    return _entries(source, spec, set if split == "train" else partial(_training_images, spec, source))


def _names_in_files(paths: list[str]) -> list[str]:
    def read() -> list[str]:
        found: set[str] = set()
        for path in tqdm(paths, "Reading the classes", unit=" files", delay=1, leave=False, disable=None):
            with contextlib.suppress(UserError, OSError):  # it is reported when its labels are read
                found.update(file_format(path).classes(path))
        return sorted(found - {""}, key=natural_order)

    return cache.remembered([*paths, __file__], read)


def _names_in_labels(spec: DataSpec) -> list[str]:
    sources = [source for own in spec.present_sources().values() for source in own]
    listed = [name for source in sources if source.catalogue for name in open_annotation_file(source.catalogue).names]
    pairs = (pair for source in sources if not source.catalogue for pair in pair_files(source, spec.roots, set)[0])
    paths = list(dict.fromkeys(label for _, label in pairs if label))
    if not any(file_format(path).has_class_indices for path in paths):
        return list(dict.fromkeys(listed + _names_in_files(paths)))
    if not spec.found:
        raise UserError(f"{spec.path} has no names; add a line such as: names: [cat, dog]")
    return [str(number) for number in range(max(map(int, _names_in_files(paths)), default=0) + 1)]


def dataset_names(spec: DataSpec) -> list[str]:
    """Those that the dataset lists, or else those in the labels of all its splits, so that each numbers them alike."""
    if spec.names is None:
        spec.names = _names_in_labels(spec)
        limits.require_within(len(spec.names), limits.CLASSES, f"{spec.path}: classes")
    return spec.names
