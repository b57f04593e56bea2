"""What every label format is read into, and the tidying that they all share."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from asymyolo.utils.arrays import expand_counts
from asymyolo.utils.detections import Detections
from asymyolo.utils.errors import nearest
from asymyolo.utils.io import cache


class Label(NamedTuple):
    """One object, as a label file gives it. Corners are parts of the image's sides."""

    label: int
    left: float
    top: float
    right: float
    bottom: float
    crowd: bool
    area: float  # in pixels; -1 for the box's own
    position: int  # its line or number in the file


# What each kind of problem means. Errors stop a run; the rest are counted and shown.
ERROR = "error"
NOTES = {
    "unreadable": "unreadable images, left out",
    "hidden": "hidden files such as macOS's ._ companions, left out",
    "missing": "images with no label file, taken as background",
    "unlabelled": "images with no label file, left out; an empty label file makes one background",
    "unlisted": "images that are in none of the dataset's splits, left out",
    "results": "images in asymyolo's own output directories, left out",
    "trained": "images that were trained on, or are copies or tiles of such, left out",
    "margin": "video frames next to a held-out one, left out",
    "model-labelled": "images with uncorrected model labels, never held out",
    "unverified": "images with uncorrected model labels, left out",
    "undetected": "images in which the labelling model found nothing, left out",
    "empty": "images with no objects",
    "orphan": "label files with no image",
    "class list": "class lists among the labels, not read as labels",
    "shared": "images that share a label file with another of the same stem",
    "clipped": "boxes clipped to the image",
    "zero": "boxes of no size, dropped",
    "no area": "points, lines and other shapes that are no objects, left out",
    "repeated": "repeated boxes, counted once",
}


class Problem(NamedTuple):
    kind: str  # ERROR or a key of NOTES
    where: str  # the file, and the line if there is one
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.where}: {self.detail}" if self.detail else self.where


@dataclass(frozen=True)
class Vocabulary:
    """All that decides how a label file is read."""

    names: list[str]
    nc: int  # class numbers must be below this
    keypoint_values: int = 0  # that follow the box in each row of a pose dataset

    @cached_property
    def classes(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}


@dataclass
class ImageLabels:
    """One image's objects, gathered row by row."""

    file: str
    unit: str = "line"  # what a row's position in the file is called
    rows: list[Label] = field(default_factory=list)
    outlines: dict[int, list[float]] = field(default_factory=dict)  # x, y, ... from 0 to 1, by row
    problems: list[Problem] = field(default_factory=list)
    _seen: set[tuple[float, ...]] = field(default_factory=set)

    def report(self, kind: str, position: int, detail: str = "") -> None:
        self.problems.append(Problem(kind, f"{self.file}, {self.unit} {position}", detail))

    def add(
        self,
        position: int,
        label: int,
        box: Sequence[float],
        outline: list[float] | None = None,
        crowd: bool = False,
        area: float = -1,
    ) -> None:
        """Add a corner box. It is clipped to the image, and left out if nothing remains or it is there already."""
        inside = min(box) >= 0 and max(box) <= 1
        x1, y1, x2, y2 = box if inside else [min(max(value, 0.0), 1.0) for value in box]
        if x2 <= x1 or y2 <= y1:
            return self.report("zero", position)
        if (identity := (label, crowd, *box)) in self._seen:
            return self.report("repeated", position)
        self._seen.add(identity)
        if not inside and (min(box) < -1e-4 or max(box) > 1 + 1e-4):  # less is the rounding of the file's digits
            self.report("clipped", position)
        if outline:
            self.outlines[len(self.rows)] = outline
        self.rows.append(Label(label, x1, y1, x2, y2, crowd, area, position))

    def add_named(
        self,
        position: int,
        name: str,
        vocabulary: Vocabulary,
        box: Sequence[float],
        crowd: bool = False,
        area: float = -1,
    ) -> None:
        if name in vocabulary.classes:
            self.add(position, vocabulary.classes[name], box, crowd=crowd, area=area)
        else:
            self.report(ERROR, position, f"'{name}' is not in the dataset's names; {nearest(name, vocabulary.names)}")


@dataclass(frozen=True)
class Objects:
    """Many labels, a column at a time. Indexing picks some of them."""

    classes: np.ndarray
    boxes: np.ndarray  # (n, 4) corners
    crowd: np.ndarray  # regions in which detections are neither right nor wrong
    areas: np.ndarray
    positions: np.ndarray

    @classmethod
    def from_table(cls, values: ArrayLike) -> "Objects":
        """From the fields of one `Label` after another."""
        table = np.asarray(values, np.float64).reshape(-1, len(Label._fields))
        classes, *corners, crowd, areas, positions = table.T
        return cls(classes.astype(np.int64), np.stack(corners, 1), crowd > 0, areas.copy(), positions.astype(np.int64))

    def to_table(self) -> np.ndarray:
        return np.column_stack([self.classes, self.boxes, self.crowd, self.areas, self.positions])

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Objects":
        return Objects(*(column[chosen] for column in vars(self).values()))

    def without_crowds(self) -> "Objects":
        return self[~self.crowd]

    def as_detections(self) -> Detections:
        """Those that are no crowds, to draw or to add to a model's."""
        counted = self.without_crowds()
        return Detections.certain(counted.classes, counted.boxes)


@dataclass
class Split:
    """The images of a split with their labels, in flat arrays."""

    names: list[str]
    paths: list[str]
    shapes: np.ndarray  # (images, 2) upright height and width
    labels: Objects  # in the order of the images, with corners as parts of their sides
    starts: np.ndarray  # (images + 1,) where each image's labels begin
    outlines: dict[int, dict[int, list[float]]] = field(default_factory=dict)  # by image, then by its row
    problems: list[Problem] = field(default_factory=list)
    image_ids: dict[str, int | str] = field(default_factory=dict)  # a COCO JSON's own numbering, by path
    category_ids: list[int] = field(default_factory=list)  # likewise, by class
    label_files: dict[str, str] = field(default_factory=dict)  # by path, for the images that have one

    @property
    def files(self) -> list[str]:
        """All that it was read from."""
        return [*self.paths, *dict.fromkeys(self.label_files.values())]

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def owners(self) -> np.ndarray:
        """The image of each label."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def digest(self) -> str:
        """Changes with the classes, the labels, or an image's name or size on disk, but not when the dataset moves."""
        files = [(os.path.basename(path), os.path.getsize(path)) for path in self.paths]
        labels = self.labels.to_table().tobytes() + self.starts.tobytes()
        return cache.digest(self.names, files, hashlib.sha256(labels).digest())

    def objects(self, image: int | None = None) -> Objects:
        """One image's objects, or with None those of all, in pixels."""
        labels = self.labels if image is None else self.labels[self.starts[image] : self.starts[image + 1]]
        boxes = labels.boxes * self.shapes[self.owners if image is None else image][..., [1, 0, 1, 0]]
        areas = np.where(labels.areas < 0, (boxes[:, 2:] - boxes[:, :2]).prod(1), labels.areas)
        return replace(labels, boxes=boxes, areas=areas)

    def box_sizes(self, imgsz: int, tile: int | None = None) -> np.ndarray:
        """The width and height of each box, crowds aside, when its image's long side, or a tile's, is `imgsz`."""
        objects, gain = self.objects(), imgsz / self.shapes.max(1).clip(max=tile)[self.owners]
        return ((objects.boxes[:, 2:] - objects.boxes[:, :2]) * gain[:, None])[~objects.crowd]

    def select(self, images: Sequence[int]) -> "Split":
        """These images in this order. One that is named twice is there twice."""
        chosen = np.asarray(images, np.int64)
        counts = np.diff(self.starts)[chosen]
        owner, place = expand_counts(counts)
        return replace(
            self,
            paths=[self.paths[image] for image in images],
            shapes=self.shapes[chosen],
            labels=self.labels[self.starts[chosen][owner] + place],
            starts=np.r_[0, np.cumsum(counts)],
            outlines={new: self.outlines[old] for new, old in enumerate(images) if old in self.outlines},
        )

    def without_repeats(self) -> "Split":
        """For scoring the training split, which may list an image many times."""
        once = {path: index for index, path in enumerate(self.paths)}
        return self if len(once) == len(self) else self.select(list(once.values()))

    def with_labels(self, keep: np.ndarray) -> "Split":
        """Only these objects, and only the images that still have one. It is for scoring: polygons are not kept."""
        counts = np.bincount(self.owners[keep], minlength=len(self))
        thinned = replace(self, labels=self.labels[keep], starts=np.r_[0, np.cumsum(counts)], outlines={})
        return thinned.select(np.flatnonzero(counts).tolist())

    def renumbered(self, names: Sequence[str], numbers: Sequence[int]) -> "Split":
        """With these classes in place of its own. `numbers` has the new number of each of its own, or -1."""
        classes = np.asarray(numbers, np.int64)[self.labels.classes]
        ids = dict(zip(numbers, self.category_ids))
        category_ids = [ids.get(number, -1) for number in range(len(names))] if ids else []
        return replace(self, names=list(names), labels=replace(self.labels, classes=classes), category_ids=category_ids)

    def merge_classes(self) -> None:
        """Treat every object as one class, for --single-cls."""
        self.labels.classes[:] = 0
        if len(self.names) > 1:
            self.names, self.category_ids = ["item"], []
