"""Overlapping tiles of a large image, and one set of detections from theirs and the whole image's."""

import math
from collections.abc import Sequence

import numpy as np

from asymyolo.utils.detections import Detections
from asymyolo.utils.general import NMS, best_first, box_area, intersection
from asymyolo.utils.host_kernels import greedy_nms

OVERLAP = 0.25
EDGE = 0.01  # a box within this part of a tile's inner edge is probably cut by it
CUT_PENALTY = 0.5
COVERED = 0.7  # a cut box with this much of its area inside a better, uncut one is a piece of it
Window = tuple[int, int, int, int]  # left, top, right, bottom


def windows(shape: Sequence[int], side: int) -> list[Window]:
    def spans(length: int) -> list[tuple[int, int]]:
        count = 1 + max(0, math.ceil((length - side) / (side * (1 - OVERLAP))))
        starts = np.linspace(0, max(length - side, 0), count).round().astype(int).tolist()
        return [(start, min(start + side, length)) for start in starts]

    return [(left, top, right, bottom) for top, bottom in spans(shape[0]) for left, right in spans(shape[1])]


def _cut_by(window: Window, boxes: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Which boxes touch an edge of the window that is not an edge of the image."""
    inner = np.not_equal(window, (0, 0, shape[1], shape[0]))
    return (inner & (abs(boxes - window) <= EDGE * (window[2] - window[0]))).any(1)


def merge(
    whole: Detections, parts: Sequence[Detections], frames: Sequence[Window], shape: Sequence[int], nms: NMS
) -> Detections:
    """`parts` are each tile's detections, in its own pixels."""
    placed = [part.shifted(left, top) for part, (left, top, _, _) in zip(parts, frames)]
    found = Detections.concatenate([whole, *placed])
    cuts = [_cut_by(frame, part.boxes, shape) for frame, part in zip(frames, placed)]
    cut = np.concatenate([np.zeros(len(whole), bool), *cuts])
    found.scores[cut] *= CUT_PENALTY
    order = best_first(found.scores)
    order = order[nms.passes(found.scores, found.classes)[order]][: 10 * nms.max_det]
    groups = found.classes * (not nms.agnostic)
    keep = order[greedy_nms(found.boxes[order], groups[order], nms.iou)]
    found, cut, groups = found[keep], cut[keep], groups[keep]
    piece = np.zeros(len(found), bool)
    for index in np.flatnonzero(cut):
        box, better = found.boxes[index], found.boxes[:index][~cut[:index] & (groups[:index] == groups[index])]
        piece[index] = (intersection(better, box) > COVERED * box_area(box)).any()
    return found[~piece][: nms.max_det]
