"""Box coders: how a cell's raw values stand for a box. Loss, inference and export share each decode.

Boxes are (..., 4) centre and size in input pixels. `raw` is (..., V) and starts with the coder's `size` values.
"""

import functools
from abc import ABC, abstractmethod

import numpy as np

from asymyolo.utils.arrays import Array, join, logit, mean_bins, namespace, sigmoid
from asymyolo.utils.maps import Cells

MAX_LOG_SIZE = 8.0  # keeps exp() finite


def _grow(raw: Array, anchor: Array) -> Array:
    return anchor * namespace(raw).exp(raw.clip(-MAX_LOG_SIZE, MAX_LOG_SIZE))


def _within_cell(points: Array, cells: Cells[Array]) -> Array:
    return points / cells.stride - cells.corner


def _on_both_axes(holds: np.ndarray) -> np.ndarray:
    return holds[..., 0] & holds[..., 1]  # many times as fast as `all` over so short an axis


class BoxCoder(ABC):
    size = 4
    has_keypoints = False

    @abstractmethod
    def decode(self, raw: Array, cells: Cells[Array]) -> Array: ...

    def keypoints(self, raw: Array, cells: Cells[Array]) -> Array:
        raise TypeError(f"{type(self).__name__} has no keypoints")


class AnchorCoder(BoxCoder):
    """A box is a change to the cell's anchor, which only a cell near enough can make."""

    initial: tuple[float, ...] = (0, 0, 0, 0)  # the raw values of an anchor-sized box in the middle of its cell

    @abstractmethod
    def encode(self, boxes: Array, cells: Cells[Array]) -> Array:
        """Raw values that decode to `boxes`."""

    @abstractmethod
    def reaches(self, boxes: np.ndarray, cells: Cells[np.ndarray]) -> np.ndarray:
        """Whether each cell is near enough to its box to draw it."""


class YOLOv5Coder(AnchorCoder):
    """centre = (2s - 0.5 + cell) * stride and size = (2s)^2 * anchor, with s the sigmoid."""

    def decode(self, raw: Array, cells: Cells[Array]) -> Array:
        doubled = sigmoid(raw[..., :4]) * 2
        shift, root = doubled[..., :2], doubled[..., 2:]
        return join([(shift + (cells.corner - 0.5)) * cells.stride, root * root * cells.anchor])

    def encode(self, boxes: Array, cells: Cells[Array]) -> Array:
        return logit(join([_within_cell(boxes[..., :2], cells) + 0.5, (boxes[..., 2:] / cells.anchor) ** 0.5]) / 2)

    def reaches(self, boxes: np.ndarray, cells: Cells[np.ndarray]) -> np.ndarray:
        return _on_both_axes(abs(_within_cell(boxes[..., :2], cells) - 0.5) <= 1)


class DarknetCoder(AnchorCoder):
    """centre = (k * s - (k - 1) / 2 + cell) * stride and size = anchor * exp(t)."""

    def decode(self, raw: Array, cells: Cells[Array]) -> Array:
        shift = (sigmoid(raw[..., :2]) - 0.5) * cells.scale_xy + 0.5
        return join([(shift + cells.corner) * cells.stride, _grow(raw[..., 2:4], cells.anchor)])

    def encode(self, boxes: Array, cells: Cells[Array]) -> Array:
        shift = (_within_cell(boxes[..., :2], cells) - 0.5) / cells.scale_xy + 0.5
        return join([logit(shift), namespace(boxes).log(boxes[..., 2:] / cells.anchor)])

    def reaches(self, boxes: np.ndarray, cells: Cells[np.ndarray]) -> np.ndarray:
        return _on_both_axes(abs(_within_cell(boxes[..., :2], cells) - 0.5) <= cells.scale_xy / 2)


class KeypointCoder(AnchorCoder):
    """A keypoint in the cell, then its distances to the left, top, right and bottom edges: anchor * exp(t)."""

    size = 6
    has_keypoints = True
    initial = (0, 0, *[float(np.log(0.5))] * 4)

    def keypoints(self, raw: Array, cells: Cells[Array]) -> Array:
        return (sigmoid(raw[..., :2]) + cells.corner) * cells.stride

    def decode(self, raw: Array, cells: Cells[Array]) -> Array:
        before, after = _grow(raw[..., 2:4], cells.anchor), _grow(raw[..., 4:6], cells.anchor)
        return join([self.keypoints(raw, cells) + (after - before) / 2, before + after])

    def encode(self, boxes: Array, cells: Cells[Array]) -> Array:
        """Any keypoint in both the cell and the box would do. This takes the middle of what they share."""
        xp = namespace(boxes)
        low, high = (_within_cell(boxes[..., :2] + side * boxes[..., 2:], cells) for side in (-0.5, 0.5))
        point = (low.clip(0, 1) + high.clip(0, 1)) / 2
        in_anchors = cells.stride / cells.anchor
        return join([logit(point), xp.log((point - low) * in_anchors), xp.log((high - point) * in_anchors)])

    def reaches(self, boxes: np.ndarray, cells: Cells[np.ndarray]) -> np.ndarray:
        return _on_both_axes(abs(_within_cell(boxes[..., :2], cells) - 0.5) < 0.5 + boxes[..., 2:] / 2 / cells.stride)


class DistanceCoder(BoxCoder):
    """The distances, in cells, from a point to the left, top, right and bottom edges.

    With several bins, each is the mean of a softmax over 0, 1, 2, ... The point is the cell's middle, unless two last
    values place it in the cell, as a keypoint.
    """

    def __init__(self, bins: int, has_keypoints: bool) -> None:
        self.bins, self.has_keypoints, self.size = bins, has_keypoints, 4 * bins + 2 * has_keypoints

    def keypoints(self, raw: Array, cells: Cells[Array]) -> Array:
        if not self.has_keypoints:
            return (cells.corner + 0.5) * cells.stride
        return (cells.corner + sigmoid(raw[..., 4 * self.bins : self.size])) * cells.stride

    def distances(self, raw: Array) -> Array:
        if self.bins == 1:
            return raw[..., :4]
        return mean_bins(raw[..., : 4 * self.bins], self.bins).reshape(*raw.shape[:-1], 4)

    def decode(self, raw: Array, cells: Cells[Array]) -> Array:
        pixels = self.distances(raw) * cells.stride
        before, after = pixels[..., :2], pixels[..., 2:]
        return join([self.keypoints(raw, cells) + (after - before) / 2, before + after])


CODERS: dict[str, AnchorCoder] = {"yolov5": YOLOv5Coder(), "darknet": DarknetCoder(), "keypoint": KeypointCoder()}


@functools.cache
def coder_named(name: str, bins: int) -> BoxCoder:
    return CODERS[name] if name in CODERS else DistanceCoder(bins, has_keypoints=name == "keypoint distances")
