"""The record in which one image's detections travel, from NMS to every score, picture and file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

UNTRACKED = -1  # the id of an object that has not been followed for long enough to get one


@dataclass(frozen=True)
class Detections:
    """Best first, unless a function says otherwise. Indexing picks some of them."""

    boxes: np.ndarray  # (n, 4) corners in pixels
    scores: np.ndarray  # (n,)
    classes: np.ndarray  # (n,) integers
    keypoints: np.ndarray | None = None  # (n, 2), from a keypoint head
    ids: np.ndarray | None = None  # (n,) from a tracker: from 1, or UNTRACKED

    @classmethod
    def empty(cls) -> Self:
        return cls.from_rows(np.zeros((0, 6), np.float32))

    @classmethod
    def certain(cls, classes: np.ndarray, boxes: np.ndarray) -> Self:
        """Labels in the form of detections."""
        return cls(boxes, np.ones(len(boxes)), classes.astype(np.int64))

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Self:
        """From YOLOv5's rows of x1, y1, x2, y2, score, class."""
        return cls(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64))

    @classmethod
    def concatenate(cls, parts: Sequence["Detections"]) -> Self:
        return cls(
            np.concatenate([part.boxes for part in parts]),
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.classes for part in parts]),
            joined_keypoints([part.keypoints for part in parts]),
        )

    def to_rows(self, keypoints: bool = False) -> np.ndarray:
        """YOLOv5's rows, for the interfaces that promise them. With `keypoints`, any keypoint's x and y follow."""
        extra = [self.keypoints] if keypoints and self.keypoints is not None else []
        return np.column_stack([self.boxes, self.scores, self.classes, *extra]).astype(np.float32)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Detections":
        keypoints, ids = (None if column is None else column[chosen] for column in (self.keypoints, self.ids))
        return Detections(self.boxes[chosen], self.scores[chosen], self.classes[chosen], keypoints, ids)

    def __iter__(self) -> Iterator[tuple[list[float], float, int]]:
        """Each one's box, score and class, as plain numbers."""
        return zip(self.boxes.tolist(), self.scores.tolist(), self.classes.tolist())

    def known_ids(self) -> list[int | None]:
        """Each one's id, or None if it has none."""
        return (
            [None] * len(self) if self.ids is None else [None if one == UNTRACKED else one for one in self.ids.tolist()]
        )

    def above(self, conf: float) -> "Detections":
        return self[self.scores > conf]

    def scaled(self, gain: float) -> "Detections":
        keypoints = None if self.keypoints is None else self.keypoints * gain
        return replace(self, boxes=self.boxes * gain, keypoints=keypoints)

    def shifted(self, x: float, y: float) -> "Detections":
        step = np.array([x, y], self.boxes.dtype)
        keypoints = None if self.keypoints is None else self.keypoints + step
        return replace(self, boxes=self.boxes + np.tile(step, 2), keypoints=keypoints)


def joined_keypoints(parts: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """None unless every part has keypoints."""
    present = [part for part in parts if part is not None]
    return np.concatenate(present) if len(present) == len(parts) else None
