"""What a data YAML would say, for a folder as a labelling tool saved it."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from asymyolo.utils.datasets.annotation_file import AnnotationFile
from asymyolo.utils.datasets.class_lists import read_class_list
from asymyolo.utils.datasets.folder_files import SPLIT_WORDS, FolderFiles, Unclear, pair_by_name
from asymyolo.utils.datasets.image_lookup import find_images, stem
from asymyolo.utils.datasets.label_formats import (
    FILE_FORMATS,
    YOLO,
    FileFormat,
    file_format,
    get_annotation_format,
    open_annotation_file,
)
from asymyolo.utils.datasets.listing import Source, shared_labels
from asymyolo.utils.datasets.records import Problem
from asymyolo.utils.datasets.split_lists import Settings, darknet_settings, listed_splits
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.yaml_io import yaml_text

OTHER_COCO_TASKS = ("person_keypoints_", "captions_", "stuff_", "panoptic_", "image_info_")
SHOWN_YAMLS = 3


@dataclass
class Found:
    splits: dict[str, list[Source]]
    title: str  # of the labels' format
    names: list[str] | None = None  # if a class list gives them
    problems: list[Problem] = field(default_factory=list)


class _Labels(NamedTuple):
    """Where an image's are."""

    file: str | None
    key: Any = None  # the image's, if the file is a catalogue
    split: str | None = None  # if the file's name or content says


def _class_list(files: FolderFiles, darknet: Settings) -> list[str] | None:
    """LabelImg adds classes as they are first used, so one folder's list may be the start of another's."""
    lists = {path: read_class_list(path) for path in darknet.get("names", files.class_lists)}
    longest = max(lists, key=lambda path: len(lists[path]), default="")
    for path, names in lists.items():
        if names != lists[longest][: len(names)]:
            raise Unclear(f"{files.shown(path)} has {names[:20]}, but {files.shown(longest)} has {lists[longest][:20]}")
    return lists.get(longest) or None


def _of_format(files: FolderFiles, row: FileFormat) -> list[str]:
    return [path for path in files.labels if file_format(path) is row]


def _file_labels(files: FolderFiles, problems: list[Problem]) -> dict[str, str]:
    """Each image's label file. A folder may mix formats, as LabelImg's does after a switch, but an image may not."""
    labels: dict[str, str] = {}
    for row in FILE_FORMATS:
        own = _of_format(files, row)
        if row.suffix == ".json" and not any(map(row.classes, own)):  # a camera's notes, not LabelMe's files
            continue
        pairing = pair_by_name(files, own)
        for image in sorted(labels.keys() & pairing.labels.keys()):
            first, second = files.shown(labels[image]), files.shown(pairing.labels[image])
            raise Unclear(f"{files.shown(image)} has labels in both {first} and {second}")
        labels |= pairing.labels
        folders = set(map(os.path.dirname, pairing.labels.values()))
        strays = [path for path in files.others if file_format(path) is row and os.path.dirname(path) in folders]
        strays = [path for path in strays if not stem(path).lower().startswith(("readme", *SPLIT_WORDS))]
        problems += [Problem("orphan", path) for path in pairing.orphans + strays]
    problems += shared_labels(labels.items())
    return labels


def _image_folders(files: FolderFiles, catalogue: str, subset: str, split: str | None) -> list[Path]:
    """Where a catalogue's names may start.

    That is the nearest folder around it that has images, or the one in that which is for its subset or split; and
    then the deepest folder that still has all of those images.
    """
    own, homes = files.folders_of(catalogue), set(map(files.folders_of, files.images))
    base = next(own[:end] for end in range(len(own), -1, -1) if any(home[:end] == own[:end] for home in homes))
    below = {home[:end] for home in homes if home[: len(base)] == base for end in range(len(base) + 1, len(home) + 1)}
    fitting = [one for one in below if one[-1] == subset] or [
        one for one in below if split and files.split_named(one[-1:]) == split and not files.split_named(one[:-1])
    ]
    start = fitting[0] if len(fitting) == 1 else base
    deepest = os.path.commonpath([files.folder.joinpath(*home) for home in homes if home[: len(start)] == start])
    return list(dict.fromkeys((files.folder.joinpath(*start), Path(deepest))))


def _catalogue_labels(
    files: FolderFiles, catalogues: Sequence[AnnotationFile], problems: list[Problem]
) -> dict[str, _Labels]:
    labels: dict[str, _Labels] = {}
    for catalogue in catalogues:
        path, by_subset = str(catalogue.path), defaultdict(list)
        for key in catalogue.files:
            by_subset[catalogue.subsets.get(key, "")].append(key)
        for subset, keys in by_subset.items():
            split = files.split_named([subset, *files.folders_of(path), stem(path)])
            names = [catalogue.files[key] for key in keys]
            for key, image in zip(keys, find_images(names, _image_folders(files, path, subset, split), None)):
                if isinstance(image, Problem):
                    problems.append(image._replace(where=f"{path}: {image.where}"))
                elif (first := labels.setdefault(image, _Labels(path, key, split)).file or path) != path:
                    raise Unclear(
                        f"{files.shown(image)} has labels in both {files.shown(first)} and {files.shown(path)}"
                    )
    if not labels:
        raise Unclear(f"none of the images that {files.shown(catalogues[0].path)} names is there")
    return labels


def _sources(
    files: FolderFiles, labels: dict[str, _Labels], darknet: Settings, problems: list[Problem]
) -> dict[str, list[Source]]:
    """An image's split is that of a list that names it, or else that of its labels, or else that of its folder."""
    listed = listed_splits(files, darknet, labels)
    problems += [Problem("unlabelled", image) for image in files.images if image not in labels]
    problems += [Problem("results", image) for image in files.output_images]
    image_splits = {
        image: listed.get(image) or own.split or (files.split_of(image) if files.holds(image) else None)
        for image, own in labels.items()
    }
    has_train = "train" in image_splits.values()
    parts = defaultdict(list)
    for image, own in sorted(labels.items()):
        if image_splits[image] or not has_train:
            catalogue = None if own.key is None else own.file
            parts[image_splits[image] or "train", catalogue].append((image, own.key if catalogue else own.file))
        else:
            problems.append(Problem("unlisted", image))
    splits = defaultdict(list)
    uses_names = any(split == "train" for split, _ in parts)  # if not, what the parts are called says nothing
    for (split, catalogue), pairs in parts.items():
        source = Source(files.folder, Path(catalogue) if catalogue else None, pairs=tuple(pairs))
        splits[split if uses_names else "train"].append(source)
    return dict(splits)


def _yaml_for(files: FolderFiles, labels: str, more: dict[str, str], names: Sequence[str] | None) -> str:
    """A data YAML that takes one of the readings."""
    homes = Counter(map(os.path.dirname, files.images))
    alike = [home for home in homes if files.place(f"{home}/_") == files.place(f"{labels}/_")]
    images = max(alike or homes, key=homes.__getitem__, default=files.folder)
    content: dict[str, Any] = {"train": {"images": files.shown(images), "labels": files.shown(labels), **more}}
    return yaml_text(content | ({"names": list(names)} if names else {}), compact=True)


def _refusal(files: FolderFiles, reason: str) -> UserError:
    found, yamls = [f"{len(files.images):,} images"], []
    for row in FILE_FORMATS:
        for folder, count in Counter(map(os.path.dirname, _of_format(files, row))).most_common(SHOWN_YAMLS):
            found.append(f"{count:,} {row.title} files in {files.shown(folder)}")
            names = None
            if row.has_class_indices:
                names = read_class_list(files.class_lists[0]) if files.class_lists else ["cat", "dog"]
            yamls.append(_yaml_for(files, folder, {"format": row.name}, names))
    for path in files.catalogues:
        found.append(f"the labels of many in {files.shown(path)}")
        yamls.append(_yaml_for(files, path, {}, None))
    choices = "or\n".join(yamls[:SHOWN_YAMLS] or [_yaml_for(files, str(files.folder / "labels"), {}, ["cat", "dog"])])
    return UserError(
        f"{files.folder}: {reason}. It has {', '.join(found)}. To say what is meant, save a data.yaml there, such as "
        f"(with a val entry in the same form, or none to have a split made):\n{choices.rstrip()}"
    )


def _read_folder(files: FolderFiles) -> Found:
    if not files.images:
        raise Unclear("there are no images in it; if a labelling tool saved it, export it again with its images")
    problems: list[Problem] = []
    labels, darknet = _file_labels(files, problems), darknet_settings(files)
    if labels and files.catalogues:
        one = files.shown(min(labels.values()))
        raise Unclear(f"it has labels both in files such as {one} and in {files.shown(files.catalogues[0])}")
    if not labels and not files.catalogues:
        reason = "no label file has an image's name, and no file lists the labels of many images"
        if files.others:
            reason += (
                f"; the label files, such as {files.shown(files.others[0])} ({len(files.others):,} in all), must be "
                f"named like the images, such as {files.shown(files.images[0])}"
            )
        raise Unclear(reason)
    if not labels:
        paths = [path for path in files.catalogues if not stem(path).startswith(OTHER_COCO_TASKS)] or files.catalogues
        catalogues = [open_annotation_file(Path(path)) for path in paths]
        splits = _sources(files, _catalogue_labels(files, catalogues, problems), darknet, problems)
        return Found(
            splits,
            " and ".join(dict.fromkeys(get_annotation_format(Path(path)).title for path in paths)),
            None,
            problems,
        )
    formats = list(dict.fromkeys(map(file_format, labels.values())))
    has_class_indices = any(row.has_class_indices for row in formats)
    names = _class_list(files, darknet) if has_class_indices else None
    if has_class_indices and len(formats) > 1 and not names:
        raise Unclear("some labels have their classes' numbers and some their names, and no classes.txt links the two")
    located = {image: _Labels(label, split=files.split_of(label)) for image, label in labels.items()}
    splits = _sources(files, located, darknet, problems)
    return Found(splits, " and ".join(row.title for row in formats), names, problems)


def discover(folder: Path, only: Path | None = None) -> Found:
    """`only` is a catalogue or an obj.data in the folder that the user named; other labels are then ignored."""
    files = FolderFiles(folder)
    if only and only.suffix.lower() == ".data":
        files.darknet, files.catalogues, files.labels = [str(only)], [], _of_format(files, YOLO)
    elif only:
        files.catalogues, files.labels = [str(only)], []
    try:
        return _read_folder(files)
    except Unclear as error:
        raise _refusal(files, str(error)) from None
