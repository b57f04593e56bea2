"""The interface of a label format that has one file for many images."""

import math
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from asymyolo.utils.datasets.frames import label_frame, upright_box
from asymyolo.utils.datasets.records import ERROR, ImageLabels, Vocabulary
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.files import natural_order


class AnnotationFile(ABC):
    path: Path
    files: dict[Any, str]  # each image's file name, by its key
    subsets: dict[Any, str]  # by key, for a format that names splits
    names: list[str]  # of the classes

    @abstractmethod
    def labels(self, key: Any, vocabulary: Vocabulary, shape: tuple[int, int]) -> ImageLabels:
        """Return the labels of the image with `key`, whose height and width are `shape`."""


def contains_all(path: str, *markers: bytes) -> bool:
    """Return whether the file contains all `markers`, without parsing it."""
    if not os.path.getsize(path):
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(content.find(marker) >= 0 for marker in markers)


class NamedBox(NamedTuple):
    name: str | None  # None for a shape that has no area
    corners: tuple[float, ...] = ()  # in pixels
    frame: tuple[Any, Any] = (None, None)  # the image's width and height, if the file states them


class BoxListFile(AnnotationFile):
    """A format that is small enough to parse at once. `parse` returns the boxes by image file name."""

    def __init__(self, parse: Callable[[Path], dict[str, list[NamedBox]]], path: Path) -> None:
        self.path = path
        try:
            boxes_by_image = parse(path)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise UserError(f"{path}: a value is missing or malformed ({type(error).__name__}: {error})") from error
        self._boxes = list(boxes_by_image.values())
        self.files = {key: name.replace("\\", "/") for key, name in enumerate(boxes_by_image)}
        self.subsets = {}
        names = {box.name for boxes in self._boxes for box in boxes if box.name}
        if names and all(name.isdecimal() and len(name) <= 4 for name in names):  # class indices, which may have gaps
            names |= set(map(str, range(max(map(int, names)))))
        self.names = sorted(names, key=natural_order)

    def labels(self, key: int, vocabulary: Vocabulary, shape: tuple[int, int]) -> ImageLabels:
        labels = ImageLabels(f"{self.path}, image {self.files[key]}", "box")
        for number, box in enumerate(self._boxes[key], start=1):
            if box.name is None:
                labels.report("no area", number)
            elif not box.name or not math.isfinite(sum(box.corners)):
                labels.report(ERROR, number, f"expected a class and four numbers, got '{box.name}' and {box.corners}")
            else:
                frame = label_frame(*box.frame, shape, labels.file)
                labels.add_named(number, box.name, vocabulary, upright_box(box.corners, 0, frame))
        return labels
