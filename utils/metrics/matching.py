"""Which detections are right, by COCO's rule or by YOLOv5's.

Every detection is judged at T IoU thresholds in each of R ranges of size or shape. To keep that small and quick, a
*set of thresholds* is one uint16, whose bit t stands for THRESHOLDS[t]. So `a | b` is the union of two sets, `a & ~b`
their difference, and one operation settles all thresholds. Only this file knows that: others ask `Matches.outcomes`.

Shape letters: D detections, G labels, R ranges, T thresholds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from asymyolo.utils.arrays import ranks_within
from asymyolo.utils.datasets.records import Objects, Split
from asymyolo.utils.detections import Detections
from asymyolo.utils.general import FAMILIES, box_area, shape_family
from asymyolo.utils.metrics.overlaps import Pairs, overlapping_pairs

THRESHOLDS = np.linspace(0.5, 0.95, 10)
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
RANGES = ("all", *SIZES, *FAMILIES)
COCO_CAP = 100
IMAGES_AT_ONCE = 500

_ONLY = (1 << np.arange(len(THRESHOLDS))).astype(np.uint16)  # for each threshold, the set that holds it alone
_NONE = np.uint16(0)


class Outcomes(NamedTuple):
    """For each detection. One that is neither is ignored: it found a crowd, or is outside the range."""

    right: np.ndarray
    wrong: np.ndarray


@dataclass
class Matches:
    """Every scored detection, ordered by class and then by falling score, and every label that counts."""

    images: int
    label_classes: np.ndarray  # (G,)
    label_owners: np.ndarray
    label_in_range: np.ndarray  # (G, R); a crowd is in none
    classes: np.ndarray  # (D,)
    scores: np.ndarray
    owners: np.ndarray  # the image of each
    places: np.ndarray  # and its index among that image's detections
    right_at: np.ndarray  # (D, R) sets of thresholds
    ignored_at: np.ndarray  # likewise
    found_labels: np.ndarray  # (D,) the label that each found at IoU 0.5, or -1

    def outcomes(self, among: slice = slice(None), in_range: int = 0, threshold: int = 0) -> Outcomes:
        """Both numbers are indices, in RANGES and in THRESHOLDS. By default: objects of any kind, at IoU 0.5."""
        right = (self.right_at[among, in_range] & _ONLY[threshold]) > 0
        ignored = (self.ignored_at[among, in_range] & _ONLY[threshold]) > 0
        return Outcomes(right, ~(right | ignored))


class _Verdicts(NamedTuple):
    """As `Matches` has them."""

    right_at: np.ndarray
    ignored_at: np.ndarray
    found_labels: np.ndarray


def _in_ranges(boxes: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """(boxes, R): whether each box belongs to each range."""
    by_size = [(areas >= low) & (areas <= high) for low, high in SIZES.values()]
    family = shape_family(boxes[:, 2:] - boxes[:, :2])
    by_shape = [family == kind for kind in range(len(FAMILIES))]
    return np.stack([np.ones(len(boxes), bool), *by_size, *by_shape], axis=1)


def _thresholds_reached(overlaps: np.ndarray) -> np.ndarray:
    return np.where(overlaps[:, None] >= THRESHOLDS, _ONLY, _NONE).sum(1, dtype=np.uint16)


def _turns(pairs: Pairs, groups: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The order in which to try the pairs, as batches of their indices.

    Groups do not affect each other. So the n-th turn is that of the n-th best contender of *every* group, and its
    k-th batch pairs each of those with its k-th closest label. No batch has a detection or a label twice.
    """
    contenders, contender = np.unique(pairs.detection, return_inverse=True)
    turn = ranks_within(groups[contenders])[contender]
    by_turn = np.argsort(turn, kind="stable")
    if not len(by_turn):
        return
    for own in np.split(by_turn, np.flatnonzero(np.diff(turn[by_turn])) + 1):
        closest_first = own[::-1]
        choice = ranks_within(pairs.detection[closest_first])
        yield [closest_first[choice == place] for place in range(choice.max() + 1)]


def _coco_rule(pairs: Pairs, groups: np.ndarray, in_range: np.ndarray, crowd: np.ndarray) -> _Verdicts:
    """Best first, each detection takes its closest free label, and one in the range before any other.

    It is right where it took a label in the range, and ignored where it took one outside it.
    """
    took_inside, took_outside = np.zeros((2, len(groups), len(RANGES)), np.uint16)
    found_labels = np.full(len(groups), -1)
    taken = np.zeros(in_range.shape, np.uint16)  # (G, R): where each label has gone to a detection
    reached = _thresholds_reached(pairs.overlap)
    for batches in _turns(pairs, groups):
        for took, inside in ((took_inside, True), (took_outside, False)):
            for batch in batches:
                detection, label = pairs.detection[batch], pairs.label[batch]
                settled = took_inside[detection] | took_outside[detection] | taken[label]
                won = np.where(in_range[label] == inside, reached[batch, None] & ~settled, _NONE)
                took[detection] |= won
                taken[label] |= np.where(crowd[label, None], _NONE, won)  # a crowd is never used up
                if inside:
                    found = (won[:, 0] & _ONLY[0]) > 0
                    found_labels[detection[found]] = label[found]
    return _Verdicts(took_inside, took_outside, found_labels)


def _yolov5_rule(pairs: Pairs, detections: int, crowd: np.ndarray) -> _Verdicts:
    """Each detection claims only its closest label, and the best-scored claimant wins. It has only the first range."""
    right_at, found_labels = np.zeros((detections, len(RANGES)), np.uint16), np.full(detections, -1)
    closest_first = np.flatnonzero(~crowd[pairs.label])[::-1]
    claims = closest_first[ranks_within(pairs.detection[closest_first]) == 0][::-1]  # one a detection, best first
    for threshold, alone in zip(THRESHOLDS, _ONLY):
        valid = claims[pairs.overlap[claims] >= threshold]
        _, first_on_each_label = np.unique(pairs.label[valid], return_index=True)
        winners = valid[first_on_each_label]
        right_at[pairs.detection[winners], 0] |= alone
        if threshold == THRESHOLDS[0]:
            found_labels[pairs.detection[winners]] = pairs.label[winners]
    return _Verdicts(right_at, np.zeros_like(right_at), found_labels)


def _judge(
    found: Detections, groups: np.ndarray, labels: Objects, label_groups: np.ndarray, in_range: np.ndarray, rule: str
) -> _Verdicts:
    """The detections come ordered by group, and best first in each."""
    pairs = overlapping_pairs(found.boxes, groups, labels, label_groups, THRESHOLDS[0])
    if rule != "coco":
        return _yolov5_rule(pairs, len(found), labels.crowd)
    verdicts = _coco_rule(pairs, groups, in_range, labels.crowd)
    # Outside its own ranges a detection is no mistake, wherever it found nothing.
    in_own_range = _in_ranges(found.boxes, box_area(found.boxes))
    return verdicts._replace(ignored_at=np.where(in_own_range, verdicts.ignored_at, ~verdicts.right_at))


def match(split: Split, detections: Sequence[Detections], rule: str = "coco", cap: int = COCO_CAP) -> Matches:
    """Match each image's detections to its labels. COCO's rule takes the best `cap` of a class."""
    labels, label_owners, nc = split.objects(), split.owners, len(split.names)
    label_groups = label_owners * nc + labels.classes  # a group is one class in one image
    in_range = _in_ranges(labels.boxes, labels.areas) & ~labels.crowd[:, None]
    parts = []
    for start in range(0, len(split), IMAGES_AT_ONCE):
        images = range(start, min(start + IMAGES_AT_ONCE, len(split)))
        each = [detections[image] for image in images]
        found, owners = Detections.concatenate(each), np.repeat(images, list(map(len, each)))
        groups = owners * nc + found.classes
        order = np.lexsort((-found.scores, groups))
        if rule == "coco":
            order = order[ranks_within(groups[order]) < cap]
        found, own = found[order], slice(split.starts[images.start], split.starts[images.stop])
        verdicts = _judge(found, groups[order], labels[own], label_groups[own], in_range[own], rule)
        in_split = np.where(verdicts.found_labels < 0, -1, verdicts.found_labels + own.start).astype(np.int32)
        whose = (column[order].astype(np.int32) for column in (owners, ranks_within(owners)))
        parts.append((found.classes.astype(np.int32), found.scores, *whose, *verdicts._replace(found_labels=in_split)))
    classes, scores, *rest = map(np.concatenate, zip(*parts))
    order = np.lexsort((-scores, classes))
    ranked = (column[order] for column in (classes, scores, *rest))
    return Matches(len(split), labels.classes, label_owners, in_range, *ranked)
