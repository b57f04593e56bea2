"""The files of a dataset that has no YAML: what kind each is, which belong together, and which split a path names."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from asymyolo.utils import limits
from asymyolo.utils.datasets.class_lists import CLASS_LISTS
from asymyolo.utils.datasets.image_lookup import stem, walk
from asymyolo.utils.datasets.label_formats import ANNOTATION_SUFFIXES, LABEL_SUFFIXES, detect_annotation_format
from asymyolo.utils.datasets.listing import NOT_LABELS
from asymyolo.utils.datasets.model_labels import is_model_labelled_directory
from asymyolo.utils.datasets.yolo import label_stem
from asymyolo.utils.io.images import PICTURES
from asymyolo.utils.io.output_folder import LEDGER

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Words that say what a folder holds, and so do not tell one part of a dataset from another.
ROLE_WORDS = {
    *("image", "images", "img", "imgs", "jpegimages", "photos", "pictures", "obj", "data", "dataset", "set", "split"),
    *("label", "labels", "annotation", "annotations", "ann", "anns", "annots", "instances"),
    *("xml", "xmls", "txt", "json", "yolo", "voc", "coco", "cvat", "labelme", "list", "labeltxt"),
}


class Unclear(Exception):
    """Two readings of a folder are possible. The text says which."""


@cache
def _own_words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?i)(?<=train)set|(?<=val)set|(?<=test)set", "", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    words = re.findall(r"[^\W\d_]+|\d+", spaced.casefold())
    return tuple(SPLIT_WORDS.get(word, word) for word in words if word not in ROLE_WORDS)


def _split_and_rest(name: str) -> tuple[str, tuple[str, ...]] | None:
    """fruit_val2017 is val, of fruit."""
    words = [word for word in _own_words(name) if not word.isdecimal()]
    splits = [word for word in words if word in SPLIT_WORDS]
    return (splits[0], tuple(word for word in words if word != splits[0])) if len(splits) == 1 else None


class FolderFiles:
    """Every path is absolute, and every list sorted. Folders of asymyolo's own results are passed over."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.images: list[str] = []
        self.output_images: list[str] = []  # in the directories that are passed over
        self._is_output_directory = cache(self._check_output_directory)
        self.class_lists: list[str] = []
        self.darknet: list[str] = []  # obj.data
        self.catalogues: list[str] = []
        self.labels: list[str] = []  # files with a label's suffix and an image's stem
        self.others: list[str] = []  # the rest with a label's suffix
        self._parts: dict[str, tuple[str, ...]] = {}
        texts = []
        for count, path in enumerate(
            walk(folder, (*PICTURES, *LABEL_SUFFIXES, *ANNOTATION_SUFFIXES, ".names", ".labels", ".data"))
        ):
            limits.require_within(count, limits.ARCHIVE_FILES, f"{folder}: files")
            name = os.path.basename(path).lower()
            if name.startswith("."):
                continue
            if self._is_output_directory(os.path.dirname(path)):
                if name.endswith(PICTURES):
                    self.output_images.append(path)
            elif name.endswith(PICTURES):
                self.images.append(path)
            elif name in CLASS_LISTS or name.endswith(".names"):
                self.class_lists.append(path)
            elif name.endswith(".data"):
                self.darknet.append(path)
            elif name.endswith(LABEL_SUFFIXES) and name not in NOT_LABELS:
                texts.append(path)
            elif name.endswith(ANNOTATION_SUFFIXES) and detect_annotation_format(path):
                self.catalogues.append(path)
        stems = {stem(image).casefold() for image in self.images}
        crowded = Counter((os.path.dirname(path), path[-4:]) for path in texts)
        for path in texts:
            has_image = stem(path).casefold() in stems
            # One of many label files is not opened to see whether it is a catalogue.
            is_label = has_image and crowded[os.path.dirname(path), path[-4:]] > len(SPLIT_WORDS)
            if not is_label and detect_annotation_format(path):
                self.catalogues.append(path)
            else:
                (self.labels if has_image else self.others).append(path)
        for paths in (self.images, self.class_lists, self.darknet, self.catalogues, self.labels, self.others):
            paths.sort()

    def _check_output_directory(self, directory: str) -> bool:
        """Return whether `directory` is within a run's directory, other than in a dataset that --save-labels wrote."""
        path = Path(directory)
        if path == self.folder or is_model_labelled_directory(path):
            return False
        return (path / LEDGER).exists() or self._is_output_directory(str(path.parent))

    def shown(self, path: str | Path) -> str:
        return Path(os.path.relpath(path, self.folder)).as_posix()

    def holds(self, path: str) -> bool:
        """A catalogue may name images by absolute paths that lead elsewhere."""
        return path.startswith(os.path.join(self.folder, ""))

    def folders_of(self, path: str) -> tuple[str, ...]:
        """Those between the dataset's and the file."""
        if (parent := os.path.dirname(path)) not in self._parts:
            self._parts[parent] = Path(parent).relative_to(self.folder).parts
        return self._parts[parent]

    @cached_property
    def _split_names(self) -> set[tuple[str, tuple[str, ...]] | None]:
        folders = {name for path in (*self.images, *self.labels, *self.catalogues) for name in self.folders_of(path)}
        return set(map(_split_and_rest, [*folders, *map(stem, [*self.catalogues, *self.others])]))

    def split_named(self, names: Iterable[str]) -> str | None:
        """The split for which the first such of these folders or files is named.

        A name with more in it, such as test1 or blood_test, is a split's only if train and another are named alike.
        """
        for name in names:
            if found := _split_and_rest(name):
                alike = {split for split in ("train", "val", "test") if (split, found[1]) in self._split_names}
                if len(_own_words(name)) == 1 or ("train" in alike and len(alike) > 1):
                    return found[0]
        return None

    def split_of(self, path: str) -> str | None:
        return self.split_named(self.folders_of(path))

    def place(self, path: str) -> tuple[str, ...]:
        """The same for images/val/cam1 and val/Annotations/cam1."""
        return tuple(word for folder in self.folders_of(path) for word in _own_words(folder))


class Pairing(NamedTuple):
    labels: dict[str, str]  # by image
    orphans: list[str]


def _in_one_folder(images: Sequence[str], label: str, files: FolderFiles) -> Sequence[str]:
    images = [image for image in images if stem(image) == stem(label)] or images  # otherwise only their case differs
    if len(set(map(os.path.dirname, images))) > 1:
        bare = os.path.splitext(label)[0]
        usual = [image for image in images if bare in (os.path.splitext(image)[0], label_stem(image))]
        if len(set(map(os.path.dirname, usual))) != 1:
            raise Unclear(f"{files.shown(label)} could be for {files.shown(images[0])} or {files.shown(images[-1])}")
        return usual
    return images


def pair_by_name(files: FolderFiles, labels: Sequence[str]) -> Pairing:
    """Each label file of one format goes to the image of its stem that is in a like place.

    A folder of labels none of which has such an image may serve images anywhere, but for those of another split.
    """
    by_place, by_stem = defaultdict(list), defaultdict(list)
    for image in files.images:
        by_place[files.place(image), stem(image).casefold()].append(image)
        by_stem[stem(image).casefold()].append(image)
    alike = {label: by_place.get((files.place(label), stem(label).casefold()), []) for label in labels}
    placed = {os.path.dirname(label) for label in labels if alike[label]}

    def anywhere(label: str) -> list[str]:
        named = [(files.split_of(image), image) for image in by_stem[stem(label).casefold()]]
        own = files.split_of(label)
        return [image for split, image in named if split == own] or [im for split, im in named if not (split and own)]

    pairing = Pairing({}, [])
    for label in labels:
        images = alike[label] if os.path.dirname(label) in placed else anywhere(label)
        if not images:
            pairing.orphans.append(label)
        for image in _in_one_folder(images, label, files):
            if (first := pairing.labels.setdefault(image, label)) != label:
                raise Unclear(f"{files.shown(first)} and {files.shown(label)} could both be for {files.shown(image)}")
    return pairing
