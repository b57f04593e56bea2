"""Finding a source's images, and the label file of each."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asymyolo.utils import limits
from asymyolo.utils.datasets.class_lists import CLASS_LISTS
from asymyolo.utils.datasets.image_lookup import Others, find_images, stem, walk
from asymyolo.utils.datasets.label_formats import LABEL_SUFFIXES, file_format
from asymyolo.utils.datasets.records import ERROR, Problem
from asymyolo.utils.datasets.yolo import label_stem
from asymyolo.utils.io.files import read_lines
from asymyolo.utils.io.images import PICTURES

NOT_LABELS = (*CLASS_LISTS, "predefined_classes.txt")
Pair = tuple[str, str | None]  # an image, and its label file


@dataclass(frozen=True)
class Source:
    """One entry of a split."""

    images: Path | None  # a folder, list file or image; None when they are to be found from the labels
    labels: Path | None = None  # a folder of label files, or a catalogue; None for YOLOv5's rule
    ids: Path | None = None  # a list of the image stems to keep, as in VOC's ImageSets
    suffixes: tuple[str, ...] = LABEL_SUFFIXES  # of the label files that are read, in order of preference
    # For a folder that has been searched already: each image with its label file, or its key in the catalogue.
    pairs: tuple[tuple[str, Any], ...] = ()

    @property
    def catalogue(self) -> Path | None:
        return self.labels if self.labels and self.labels.is_file() else None


class ListFile:
    """A file with a path on each line."""

    def __init__(self, path: Path, bases: Sequence[Path] = ()) -> None:
        """Relative paths are tried from its folder, then from `bases`, the working folder and the folder above it."""
        self.lines = read_lines(path, limits.LIST_BYTES)
        self.folders = [str(base.absolute()) for base in (path.parent, *bases, Path(), path.absolute().parent.parent)]

    def path_of(self, line: str) -> str:
        """The file that a line names. If there is none, where it was sought first."""
        line = line.replace("\\", "/")
        places = [(folder, line) for folder in self.folders]
        places.append((self.folders[0], line.removeprefix("data/")))  # CVAT adds data/, which its export lacks
        tried = (os.path.normpath(os.path.join(*place)) for place in places)
        first = next(tried)
        return first if os.path.exists(first) else next(filter(os.path.exists, tried), first)


def listed_paths(list_file: Path, bases: Sequence[Path] = ()) -> list[str]:
    listed = ListFile(list_file, bases)
    return list(map(listed.path_of, listed.lines))


def listed_ids(ids_file: Path) -> Counter[str]:
    """How often each stem is listed. In VOC's lists for one class, a number follows it."""
    return Counter(re.sub(r"\s+-?[01]$", "", line) for line in read_lines(ids_file, limits.LIST_BYTES))


def _images(source: Source, roots: Sequence[Path]) -> list[str]:
    if source.images is None:
        return []
    if source.images.is_dir():
        return list(walk(source.images, PICTURES))
    if source.images.suffix.lower() in PICTURES:
        return [str(source.images)]
    return listed_paths(source.images, roots)


def _label_file(image: str, source: Source) -> str | None:
    endings = [ending for suffix in source.suffixes for ending in (suffix, suffix.upper())]
    return next(filter(os.path.isfile, (base + end for base in expected_label(image, source) for end in endings)), None)


def expected_label(image: str, source: Source) -> list[str]:
    """Where an image's label file may be, less the suffix, in order of preference."""
    bare = os.path.splitext(image)[0]
    if source.labels is None:
        return list(dict.fromkeys([label_stem(image), bare]))
    inner = os.path.relpath(bare, source.images) if source.images and source.images.is_dir() else stem(image)
    return list(dict.fromkeys(os.path.join(source.labels, name) for name in (inner, stem(image))))


def shared_labels(pairs: Iterable[Pair]) -> Iterator[Problem]:
    """Label files that two images claim."""
    claims: dict[str, set[str]] = defaultdict(set)
    for image, label in pairs:
        if label:
            claims[label].add(image)
    for label, images in claims.items():
        if len(set(map(os.path.dirname, images))) > 1:
            yield Problem(
                ERROR, label, f"it could be for {' or '.join(sorted(images)[:2])}; mirror the images' folders"
            )
        elif len(images) > 1:
            yield from (Problem("shared", image, f"labelled by {label}") for image in sorted(images))


def _strays(pairs: list[Pair], source: Source) -> Iterator[Problem]:
    """Label files that no image claims."""
    claims = {label for _, label in pairs if label}
    if source.ids or not (source.images and source.images.is_dir()):
        return
    folder = source.labels or os.path.dirname(label_stem(os.path.join(source.images, "any.jpg")))
    in_use = {file_format(label).suffix for label in claims}
    for path in sorted(walk(folder, tuple(end for end in source.suffixes if end != ".json" or end in in_use))):
        name = os.path.basename(path)
        if path not in claims:
            kind = "hidden" if name.startswith(".") else "class list" if name.lower() in NOT_LABELS else "orphan"
            doubled = stem(name).lower().endswith(PICTURES)
            yield Problem(kind, path, f"should it be {stem(stem(name))}{Path(name).suffix}?" if doubled else "")


def pair_files(source: Source, roots: Sequence[Path], others: Others) -> tuple[list[Pair], list[Problem]]:
    """Each image of a source with its label file, or None, and what was odd about the files."""
    if source.pairs:
        return list(source.pairs), []
    images = sorted(_images(source, roots))  # a line that a list repeats stays repeated
    problems = [Problem("hidden", path) for path in images if os.path.basename(path).startswith(".")]
    pairs = [(path, _label_file(path, source)) for path in images if os.path.basename(path)[0] != "."]
    folder = source.labels or source.images
    if not images and folder and folder.is_dir():  # a folder of labels alone: look for their images
        labels = sorted(path for path in walk(folder, (".xml",)) if not os.path.basename(path).startswith("."))
        folders = [source.images] if source.images and source.labels else [root for root in roots if root.is_dir()][:1]
        found = find_images([os.path.basename(label) for label in labels], folders, others)
        pairs = [(image, label) for image, label in zip(found, labels) if isinstance(image, str)]
        problems += [image._replace(where=label) for image, label in zip(found, labels) if isinstance(image, Problem)]
    else:
        problems += [*shared_labels(pairs), *_strays(pairs, source)]
    if source.ids:
        wanted = listed_ids(source.ids)
        pairs = [pair for pair in pairs for _ in range(wanted[stem(pair[0])])]
        problems += [
            Problem("unreadable", f"{source.ids}: {name}", "no such image")
            for name in sorted(wanted.keys() - {stem(image) for image, _ in pairs})
        ]
    return pairs, problems
