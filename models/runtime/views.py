"""Test-time views: an input made smaller, perhaps mirrored, and the way back from its boxes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from asymyolo.utils.arrays import Array, constant, join
from asymyolo.utils.augmentations import GREY, Shape, resize
from asymyolo.utils.general import Candidates, round_up, xywh2xyxy, xyxy2xywh

if TYPE_CHECKING:
    from torch import Tensor

PLAIN = ((1.0, False),)  # scale, and whether mirrored
AUGMENTED = (*PLAIN, (0.83, True), (0.67, False))


class View(NamedTuple):
    original: Shape
    size: Shape
    padded: Shape  # at the bottom and right
    mirrored: bool

    @classmethod
    def scaled(cls, original: Shape, scale: float, mirrored: bool, stride: int, min_side: int) -> "View":
        if scale == 1 and not mirrored:
            return cls(original, original, original, False)
        height, width = (max(int(side * scale), 1) for side in original)
        padded = max(round_up(height, stride), min_side), max(round_up(width, stride), min_side)
        return cls(original, (height, width), padded, mirrored)

    @property
    def changes(self) -> bool:
        return self.mirrored or self.size != self.original

    @property
    def _margins(self) -> tuple[int, int]:
        return self.padded[0] - self.size[0], self.padded[1] - self.size[1]

    def of_images(self, images: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if not self.changes:
            return images
        (below, beside), grey = self._margins, [GREY] * 3
        small = (resize(cv2.flip(image, 1) if self.mirrored else image, self.size) for image in images)
        return [cv2.copyMakeBorder(image, 0, below, 0, beside, cv2.BORDER_CONSTANT, value=grey) for image in small]

    def of_tensor(self, planes: "Tensor") -> "Tensor":
        from torch.nn import functional

        if not self.changes:
            return planes
        below, beside = self._margins
        small = functional.interpolate(planes.flip(3) if self.mirrored else planes, self.size, mode="bilinear")
        return functional.pad(small, (0, beside, 0, below), value=GREY / 255)

    def restore_points(self, points: Array) -> Array:
        """(..., 2) in the view's frame, to the original's."""
        (height, width), (small_height, small_width) = self.original, self.size
        gain = np.array([(-1 if self.mirrored else 1) * width / small_width, height / small_height], np.float32)
        return points * constant(gain, points) + constant(np.array([width * self.mirrored, 0], np.float32), points)

    def restore_rows(self, rows: Array) -> Array:
        """Rows that start with a centre and a size."""
        if not self.changes:
            return rows
        gain = np.divide(self.original, self.size, dtype=np.float32)[::-1].copy()
        return join([self.restore_points(rows[..., :2]), rows[..., 2:4] * constant(gain, rows), rows[..., 4:]])

    def restore(self, found: Candidates) -> Candidates:
        if not self.changes:
            return found
        keypoints = None if found.keypoints is None else self.restore_points(found.keypoints)
        return found._replace(boxes=xywh2xyxy(self.restore_rows(xyxy2xywh(found.boxes))), keypoints=keypoints)
