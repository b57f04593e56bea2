"""Detections as YOLO label files, for val and detect."""

from collections.abc import Sequence

import numpy as np

from asymyolo.utils.detections import Detections
from asymyolo.utils.general import xyxy2xywh


def label_text(found: Detections, shape: Sequence[int], scores: bool, corners: bool = False) -> str:
    """Rows of `class cx cy w h [score] [id]`, for an image of (height, width)."""
    boxes = (found.boxes if corners else xyxy2xywh(found.boxes)) / (shape[1], shape[0], shape[1], shape[0])
    table = np.column_stack([found.classes, boxes, *([found.scores] if scores else [])])
    ends = ["\n"] * len(found) if found.ids is None else [f" {number}\n" for number in found.ids.tolist()]
    return "".join(" ".join(f"{value:g}" for value in row) + end for row, end in zip(table.tolist(), ends))
