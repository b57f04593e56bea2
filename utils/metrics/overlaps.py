"""Which detections overlap which labels, in bounded memory however dense an image is."""

from typing import NamedTuple

import numpy as np

from asymyolo.utils.arrays import expand_counts
from asymyolo.utils.datasets.records import Objects
from asymyolo.utils.general import box_area, intersection

PAIRS_AT_ONCE = 250_000


class Pairs(NamedTuple):
    """Ordered by detection, and for one detection by rising overlap."""

    detection: np.ndarray
    label: np.ndarray
    overlap: np.ndarray  # IoU; with a crowd region, the part of the detection that is inside it


def overlapping_pairs(
    boxes: np.ndarray, groups: np.ndarray, labels: Objects, label_groups: np.ndarray, least: float
) -> Pairs:
    """The pairs of a box and a label that share a group, such as an image, and overlap by `least` or more."""
    by_group = np.argsort(label_groups, kind="stable")
    first, last = (np.searchsorted(label_groups[by_group], groups, side) for side in ("left", "right"))
    rivals = last - first  # for each box, the labels of its group
    cuts = np.flatnonzero(np.diff(np.cumsum(rivals) // PAIRS_AT_ONCE)) + 1
    parts = []
    for some in np.split(np.arange(len(boxes)), cuts):
        owner, place = expand_counts(rivals[some])
        detection = some[owner]
        label = by_group[first[detection] + place]
        ours, theirs = boxes[detection], labels.boxes[label]
        shared = intersection(ours, theirs)
        union = np.where(labels.crowd[label], box_area(ours), box_area(ours) + box_area(theirs) - shared)
        overlap = shared / np.maximum(union, 1e-12)
        near = np.flatnonzero(overlap >= least)
        near = near[np.lexsort((label[near], overlap[near], detection[near]))]
        parts.append((detection[near], label[near], overlap[near]))
    return Pairs(*map(np.concatenate, zip(*parts)))
