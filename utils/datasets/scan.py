"""Reading a whole split: images are probed and labels parsed once, then kept in the cache until a file changes."""

import contextlib
import io
import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain

import numpy as np
from tqdm import tqdm

from asymyolo.utils import limits
from asymyolo.utils.datasets.annotation_file import AnnotationFile
from asymyolo.utils.datasets.class_lists import disagreements
from asymyolo.utils.datasets.coco import CocoFile
from asymyolo.utils.datasets.entries import Entry, dataset_names, source_entries
from asymyolo.utils.datasets.label_formats import file_format
from asymyolo.utils.datasets.listing import expected_label
from asymyolo.utils.datasets.partition import (
    divide_dataset,
    drop_empty_model_labels,
    drop_trained_images,
    select_unseen_images,
)
from asymyolo.utils.datasets.records import ERROR, NOTES, ImageLabels, Label, Objects, Problem, Split, Vocabulary
from asymyolo.utils.datasets.spec import SPLITS, DataSpec, MissingPath
from asymyolo.utils.errors import UserError, log
from asymyolo.utils.io import cache
from asymyolo.utils.io.files import SHIPPED
from asymyolo.utils.io.images import ImageError, probe_image

ALL = "all"  # in place of a split's name


def _read_labels(entry: Entry, vocabulary: Vocabulary, shape: tuple[int, int]) -> ImageLabels:
    if entry.labels is None:
        return ImageLabels(entry.image)
    try:
        if isinstance(entry.labels, str):
            return file_format(entry.labels).read(entry.labels, vocabulary, shape)
        return entry.labels.labels(entry.key, vocabulary, shape)
    except (UserError, OSError) as error:
        return ImageLabels(entry.image, problems=[Problem(ERROR, str(error))])


def _read_entries(entries: Sequence[Entry], vocabulary: Vocabulary, title: str) -> Split:
    paths: list[str] = []
    shapes, starts, values = [], [0], array("d")
    outlines, problems = {}, []
    for entry in tqdm(entries, f"Reading {title}", unit=" images", delay=1, leave=False, disable=None):
        image = entry.image
        try:
            shape = probe_image(image)
        except ImageError as error:
            problems.append(Problem("unreadable", str(error)))
            continue
        labels = _read_labels(entry, vocabulary, shape)
        problems += labels.problems
        if not labels.rows and not labels.problems:
            problems.append(Problem("empty" if entry.labels else "missing", image))
        if labels.outlines:
            outlines[len(paths)] = labels.outlines
        paths.append(image)
        shapes.append(shape)
        values.extend(chain.from_iterable(labels.rows))
        starts.append(len(values) // len(Label._fields))
    names, objects = vocabulary.names, Objects.from_table(values)
    return Split(names, paths, np.array(shapes, np.int64).reshape(-1, 2), objects, np.array(starts), outlines, problems)


def _cached(key: str | None, read: Callable[[], Split]) -> Split:
    if key and (stored := cache.fetch(key)):
        with np.load(io.BytesIO(stored)) as arrays:
            names, paths, outlines, problems = json.loads(arrays["text"].tobytes())
            polygons = {int(image): {int(row): xy for row, xy in rows.items()} for image, rows in outlines.items()}
            tables = (arrays["shapes"], Objects.from_table(arrays["labels"]), arrays["starts"])
            return Split(names, paths, *tables, polygons, [Problem(*problem) for problem in problems])
    split = read()
    if key:
        text = np.frombuffer(json.dumps([split.names, split.paths, split.outlines, split.problems]).encode(), np.uint8)
        content = io.BytesIO()
        np.savez(content, text=text, shapes=split.shapes, labels=split.labels.to_table(), starts=split.starts)
        cache.store(key, content.getvalue())
    return split


def _label_file(entry: Entry) -> str | None:
    return entry.labels if entry.labels is None or isinstance(entry.labels, str) else str(entry.labels.path)


def _cache_key(entries: Sequence[Entry], vocabulary: Vocabulary) -> str | None:
    readers = [
        *sorted(SHIPPED.glob("utils/datasets/*.py")),
        SHIPPED / "utils/io/images.py",
        SHIPPED / "utils/limits.py",
    ]
    files = (file for entry in entries for file in entry[:2] if isinstance(file, str))
    catalogues = dict.fromkeys(entry.labels.path for entry in entries if isinstance(entry.labels, AnnotationFile))
    state = cache.fingerprint(chain(files, readers, catalogues))
    return state and cache.digest(state, vocabulary, [entry.key for entry in entries])


def _scan(spec: DataSpec, name: str, single_cls: bool) -> Split:
    """A split as the dataset has it, or ALL of them as one. With `single_cls`, any class number is accepted."""
    by_split = spec.present_sources() if name == ALL else {name: spec.sources(name)}
    sources, names = list(chain(*by_split.values())), dataset_names(spec)
    parts = [source_entries(source, spec, split) for split, own in by_split.items() for source in own]
    entries = [entry for own, _ in parts for entry in own]
    if name != "train":  # repeating an image weighs it in training, but it is scored once
        entries = list({entry.image: entry for entry in entries}.values())
    vocabulary = Vocabulary(names, limits.CLASSES if single_cls else len(names), spec.keypoint_values)
    split = _cached(_cache_key(entries, vocabulary), partial(_read_entries, entries, vocabulary, name))

    readable = set(split.paths)
    for source, (own, problems) in zip(sources, parts):
        if readable.isdisjoint(entry.image for entry in own):
            causes = (f" ({odd})" for odd in (*problems, *split.problems) if odd.kind in ("unreadable", ERROR))
            place = source.images or source.labels
            raise MissingPath(f"{spec.path}: {name} has no readable images in {place}{next(causes, '')}")
    split.label_files = {entry.image: file for entry in entries if (file := _label_file(entry))}
    general = list(spec.found.problems) if spec.found and name in ("train", ALL) else []
    if not spec.found or "names" in spec.content:
        general += disagreements(split.label_files.values(), str(spec.home), names)
    split.problems = [*general, *(problem for _, problems in parts for problem in problems), *split.problems]
    coco = entries[0].labels
    if isinstance(coco, CocoFile) and len(sources) == 1:
        split.image_ids, split.category_ids = {entry.image: entry.key for entry in entries}, coco.category_ids(names)

    if not len(split.labels) and name != "test" and not any(problem.kind == ERROR for problem in split.problems):
        sought = split.label_files.get(split.paths[0]) or expected_label(split.paths[0], sources[0])[0] + ".txt"
        orphan = next((f" Unclaimed: {problem}" for problem in split.problems if problem.kind == "orphan"), "")
        shape = next((f" Left out: {problem}" for problem in split.problems if problem.kind == "no area"), "")
        raise UserError(
            f"{spec.path}: {name} has no labels. Those of {split.paths[0]} were sought in {sought}.{orphan}{shape}"
        )
    return drop_empty_model_labels(split) if name == "train" else split


def scan_splits(
    spec: DataSpec, required: Sequence[str], single_cls: bool = False, optional: Sequence[str] = ()
) -> dict[str, Split]:
    """The required splits, and those of `optional` that exist. Each problem is recorded, and does not stop it.

    A required val or test split has no image that is in a required train split or in `spec.history`.
    """
    if spec.found:
        log.info(f"{spec.home} has {spec.found.title} labels, of {', '.join(dataset_names(spec)[:80])}")
    splits = {}
    if "val" not in spec.splits and "train" in spec.splits and {"train", "val"} & set(required):
        whole = _scan(spec, "train", single_cls)
        splits = divide_dataset(spec, whole) if "train" in required else {"val": select_unseen_images(spec, whole)}
    for name in sorted(set(required) - splits.keys(), key=lambda name: name != "train"):
        splits[name] = _scan(spec, name, single_cls)
        if name in ("val", "test"):
            splits[name] = drop_trained_images(spec, name, splits[name], splits.get("train"))
    for name in optional:
        with contextlib.suppress(MissingPath):
            if name not in splits and spec.sources(name, fetch=False):
                splits[name] = _scan(spec, name, single_cls)
    for split in splits.values() if single_cls else []:
        split.merge_classes()
    return splits


def refuse_errors(splits: Iterable[Split]) -> None:
    errors = list(dict.fromkeys(problem for split in splits for problem in split.problems if problem.kind == ERROR))
    if errors:
        files = len({problem.where.split(", ")[0] for problem in errors})
        more = f" ({len(errors)} errors in {files} files; train.py --check lists them)" if len(errors) > 1 else ""
        raise UserError(f"{errors[0]}{more}")


def describe_split(name: str, split: Split) -> None:
    """Log the counts, with an example of each kind of problem."""
    log.info(f"{name}: {len(split):,} images, {len(split.labels.without_crowds()):,} boxes")
    for kind, count in Counter(problem.kind for problem in split.problems if problem.kind in NOTES).items():
        examples = [problem for problem in split.problems if problem.kind == kind][: 20 if kind == "unreadable" else 1]
        log.info(f"  {NOTES[kind]}: {count:,} ({'; '.join(map(str, examples))}{', ...' * (count > len(examples))})")


def load_splits(
    spec: DataSpec, required: Sequence[str], single_cls: bool = False, check_all: bool = False
) -> list[Split]:
    """The named splits, ready for use. An error in their labels (with `check_all`, in any split's) is refused."""
    splits = scan_splits(spec, required, single_cls, SPLITS if check_all else ())
    refuse_errors(splits.values())
    for name in required:
        describe_split(name, splits[name])
    return [splits[name] for name in required]
