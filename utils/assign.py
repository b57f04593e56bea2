"""Which cells must predict which objects.

Assignment needs only the labels and the table, so it runs on the host and a training step never waits for the device.
Shape letters: T objects, M maps, P positives.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from asymyolo.utils.arrays import expand_counts
from asymyolo.utils.general import xyxy2xywh
from asymyolo.utils.maps import Cells, Table

DARKNET_SHAPE_IOU = 0.213
OBJECT_WEIGHT = 3.0  # what the cells inside an object share on one map: as much as YOLOv5's three cells
SPREAD = 0.7  # in cells: how quickly that weight falls away from the object's middle


@dataclass(frozen=True)
class Targets:
    """The objects of a batch, on the host. Indexing picks some of them."""

    images: np.ndarray  # (T,) places in the batch, rising
    classes: np.ndarray  # (T,)
    boxes: np.ndarray  # (T, 4) centre and size in input pixels

    @classmethod
    def of(cls, each: Sequence[tuple[np.ndarray, np.ndarray]]) -> "Targets":
        """From each image's classes and corner boxes."""
        classes, boxes = zip(*each)
        images = np.repeat(np.arange(len(each)), [len(own) for own in classes])
        return cls(images, np.concatenate(classes), xyxy2xywh(np.concatenate(boxes)).astype(np.float32))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, chosen: np.ndarray) -> "Targets":
        return Targets(self.images[chosen], self.classes[chosen], self.boxes[chosen])

    def scaled(self, across: float, down: float) -> "Targets":
        return replace(self, boxes=(self.boxes * (across, down, across, down)).astype(np.float32))


class Positives(NamedTuple):
    target: np.ndarray  # (P,) index of the object
    row: np.ndarray  # (P,) row of the table
    weight: np.ndarray  # (P,) in (0, 1]


def size_mismatch(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """(T, M): the largest factor by which a side of each box differs from that of each anchor."""
    across, down = (sizes[:, axis, None] / anchors[:, axis] for axis in (0, 1))
    return np.maximum(np.maximum(across, 1 / across), np.maximum(down, 1 / down))


# The functions below use `take` and combine columns by hand: NumPy is slow to index rows and to reduce a short axis.


def _position(table: Table, points: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Pixels to the cell coordinates of the given maps, by their true stride and offset."""
    origins = Cells(table.origins.rows.take(maps, 0))
    return points / origins.stride - origins.corner


def _holding_cell(table: Table, position: np.ndarray, maps: np.ndarray) -> np.ndarray:
    return np.clip(np.floor(position), 0, table.extent.take(maps, 0) - 1).astype(np.int64)


def nearest_cells(table: Table, images: np.ndarray, boxes: np.ndarray, anchor_t: float) -> Positives:
    """YOLOv5's rule: the centre cell and its nearer neighbour on each axis, on every anchor of a similar size."""
    target, maps = np.nonzero(size_mismatch(boxes[:, 2:], table.origins.anchor) < anchor_t)
    position = _position(table, boxes.take(target, 0)[:, :2], maps)
    center = _holding_cell(table, position, maps)
    step = np.sign(position - center - 0.5).astype(np.int64)
    extent = table.extent.take(maps, 0)
    has_neighbor = (step != 0) & (center + step >= 0) & (center + step < extent)
    center_rows = table.index(maps, center)
    rows = np.concatenate([center_rows, center_rows + step[:, 0], center_rows + step[:, 1] * extent[:, 0]])
    valid = np.concatenate([np.ones(len(target), bool), *has_neighbor.T])
    return Positives(np.tile(target, 3)[valid], rows[valid], np.ones(valid.sum()))


def centre_cell(table: Table, images: np.ndarray, boxes: np.ndarray, anchor_t: float) -> Positives:
    """Darknet's rule: the centre cell, on the best anchor and on any other whose shape is close enough."""
    anchors, sizes = table.origins.anchor, boxes[:, None, 2:]
    shared = np.minimum(sizes, anchors).prod(2)
    shape_iou = shared / (sizes.prod(2) + anchors.prod(1) - shared)
    target, maps = np.nonzero((shape_iou > DARKNET_SHAPE_IOU) | (shape_iou == shape_iou.max(1, keepdims=True)))
    cells = _holding_cell(table, _position(table, boxes[target, :2], maps), maps)
    return Positives(target, table.index(maps, cells), np.ones(len(target)))


def cells_inside(
    table: Table, boxes: np.ndarray, maps: np.ndarray, at_least_one: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """For pairs of a box and a map, every cell whose middle is in the box: the pair that each belongs to, and its x, y.

    With `at_least_one`, a box too small to hold a middle gets the cell that holds its own.
    """
    middle, half = _position(table, boxes[:, :2], maps), boxes[:, 2:] / 2 / table.origins.stride[maps]
    first = np.maximum(np.floor(middle - half - 0.5) + 1, 0).astype(np.int64)
    last = np.minimum(np.ceil(middle + half - 0.5), table.extent[maps]).astype(np.int64) - 1
    if at_least_one:
        too_small = (last < first).any(1)
        first[too_small] = last[too_small] = _holding_cell(table, middle, maps)[too_small]
    span = (last - first + 1).clip(0)
    pair, index = expand_counts(span[:, 0] * span[:, 1])
    row, column = np.divmod(index, span[:, 0][pair])
    return pair, np.stack([first[:, 0][pair] + column, first[:, 1][pair] + row]).T


def inside_cells(table: Table, images: np.ndarray, boxes: np.ndarray, anchor_t: float) -> Positives:
    """The keypoint paper's rule: every cell whose centre is in the box, on the anchors that match it.

    The smallest box wins a contested cell. An object's cells on a map share OBJECT_WEIGHT, most of it near the
    middle, so that a large object counts no more than a small one.
    """
    mismatch = size_mismatch(boxes[:, 2:], table.origins.anchor)
    target, maps = np.nonzero((mismatch < anchor_t) | (mismatch == mismatch.min(1, keepdims=True)))
    middle = _position(table, boxes[target, :2], maps)
    pair, cells = cells_inside(table, boxes[target], maps, at_least_one=True)
    rows = table.index(maps[pair], cells)
    slot = (images[target] * len(table.rows))[pair] + rows
    area_ranks = (boxes[:, 2] * boxes[:, 3]).argsort(kind="stable").argsort()
    order = np.argsort(slot * len(boxes) + area_ranks[target][pair], kind="stable")  # fastest on sorted runs
    won = order[np.diff(slot[order], prepend=-1) != 0]
    pair, rows = pair[won], rows[won]

    across, down = (cells[:, axis][won] + 0.5 - middle[:, axis][pair] for axis in (0, 1))
    closeness = np.exp((across * across + down * down) / (-2 * SPREAD**2)) + 1e-6
    share = closeness / np.bincount(pair, closeness)[pair]
    return Positives(target[pair], rows, np.minimum(OBJECT_WEIGHT * share, 1))


Assigner = Callable[[Table, np.ndarray, np.ndarray, float], Positives]  # (table, images, cxcywh pixels, anchor_t)
ASSIGNERS: dict[str, Assigner] = {"nearest": nearest_cells, "centre": centre_cell, "inside": inside_cells}
