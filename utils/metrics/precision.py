"""Average precision, and the other figures that follow from matches.

Shape letters: C classes, R ranges, T IoU thresholds, S subsets of the images.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from asymyolo.utils.general import NMS
from asymyolo.utils.metrics.matching import RANGES, THRESHOLDS, Matches

RECALLS = np.linspace(0, 1, 101)
GRID = np.linspace(0, 1, 1000)  # recalls at which curves are given, and YOLOv5's confidences
CONFIDENCES = np.arange(1000) / 1000  # ours, each of which can be typed just as it is printed
LEAST_LABELS = 5  # for a class to get a threshold of its own


def _by_class(matches: Matches, nc: int) -> Iterator[tuple[int, slice]]:
    bounds = np.searchsorted(matches.classes, np.arange(nc + 1))
    for label in np.unique(matches.label_classes[matches.label_in_range[:, 0]]):
        yield label, slice(bounds[label], bounds[label + 1])


def _coco_areas(hits: np.ndarray, misses: np.ndarray, classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """COCO's AP as (S, C), with NaN where `labels` (S, C) has none.

    Precision peaks only at a right detection, so only those are given: the class of each, and the counts (S, each) of
    that class's right and wrong detections up to it.
    """
    reached = RECALLS.searchsorted(hits / np.maximum(labels[:, classes], 1), side="right") - 1
    curves = np.arange(labels.size).reshape(labels.shape)[:, classes]
    peaks = np.zeros(labels.size * len(RECALLS))
    np.maximum.at(peaks, (curves * len(RECALLS) + reached).ravel(), (hits / np.maximum(hits + misses, 1)).ravel())
    envelopes = np.maximum.accumulate(peaks.reshape(*labels.shape, -1)[..., ::-1], axis=2)
    return np.where(labels > 0, envelopes.mean(2), np.nan)


def coco_ap(matches: Matches, nc: int, blocks: np.ndarray | None = None, ranges: int = len(RANGES)) -> np.ndarray:
    """AP as (S, R, C, T); NaN where a class has no label in a range.

    The first subset is all images. If `blocks` numbers each image's block, one follows for each block left out.
    """
    block_of = np.zeros(matches.images, np.int64) if blocks is None else blocks
    count, detections = int(block_of.max(initial=0)) + 1, len(matches.classes)
    # The detections block after block, each with a rising key from which its block and its rank can be told.
    by_block = np.argsort(block_of[matches.owners], kind="stable")
    keys, first_keys = block_of[matches.owners[by_block]] * detections + by_block, np.arange(count) * detections
    class_starts = matches.classes.searchsorted(np.arange(nc))

    def subsets(of_blocks: np.ndarray) -> np.ndarray:
        total = of_blocks.sum(0, keepdims=True)
        return total if blocks is None else np.concatenate([total, total - of_blocks])

    def running(counted: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """(S, ranks): how many of the `counted` detections its class has up to each of these."""
        own = keys[counted[by_block]]
        before = own.searchsorted(first_keys[:, None] + class_starts)[:, matches.classes[ranks]]
        return subsets(own.searchsorted(first_keys[:, None] + ranks, side="right") - before)

    ap = np.empty((1 if blocks is None else 1 + count, ranges, nc, len(THRESHOLDS)))
    label_cells = block_of[matches.label_owners] * nc + matches.label_classes
    for r in range(ranges):
        labels = subsets(np.bincount(label_cells[matches.label_in_range[:, r]], minlength=count * nc).reshape(-1, nc))
        for t in range(len(THRESHOLDS)):
            right, wrong = matches.outcomes(in_range=r, threshold=t)
            ranks = np.flatnonzero(right)
            ap[:, r, :, t] = _coco_areas(running(right, ranks), running(wrong, ranks), matches.classes[ranks], labels)
    return ap


def mean_ap(ap: np.ndarray) -> np.ndarray:
    """(..., C, T) to (...): the mean over the classes that have labels, NaN if none has."""
    by_class = ap.mean(-1)
    present = (~np.isnan(by_class)).sum(-1)
    return np.where(present > 0, np.nansum(by_class, -1) / np.maximum(present, 1), np.nan)


def _closed_curve(hit: np.ndarray, labels: int, at: np.ndarray) -> np.ndarray:
    """YOLOv5's precision at given recalls: the envelope, closed by a straight line to (1, 0)."""
    hits = hit.cumsum()
    precision = np.r_[1, hits / np.arange(1, len(hit) + 1), 0]
    return np.interp(at, np.r_[0, hits / labels, 1], np.maximum.accumulate(precision[::-1])[::-1])


def average_precision(hit: np.ndarray, labels: int, metric: str) -> float:
    """Of one class at one IoU, from whether each detection is right, best first."""
    if not hit.any():
        return 0.0
    if metric == "coco":
        hits, misses = (counted.cumsum()[None, hit] for counted in (hit, ~hit))
        return _coco_areas(hits, misses, np.zeros(hits.size, np.int64), np.array([[labels]])).item()
    return float(np.trapezoid(_closed_curve(hit, labels, RECALLS), RECALLS))


def _middle_of_peak(curve: np.ndarray) -> int:
    """The middle of the longest run of steps at the maximum, which is the farthest from a worse value."""
    edges = np.flatnonzero(np.diff(np.r_[False, curve >= curve.max() - 1e-12, False]))
    starts, ends = edges[::2], edges[1::2]
    longest = (ends - starts).argmax()
    return int(starts[longest] + ends[longest] - 1) // 2


@dataclass
class Scores:
    matches: Matches
    metric: str
    labels: np.ndarray  # (C,)
    ap: np.ndarray  # (R, C, T); YOLOv5's metric has only the first range
    precision_curve: np.ndarray  # (C, steps) of the detections above each of `confidences`, at IoU 0.5
    recall_curve: np.ndarray
    pr_curve: np.ndarray  # (C, GRID) by recall

    @property
    def present(self) -> np.ndarray:
        return np.flatnonzero(self.labels)

    @property
    def f1_curve(self) -> np.ndarray:
        return (
            2 * self.precision_curve * self.recall_curve / np.maximum(self.precision_curve + self.recall_curve, 1e-16)
        )

    @property
    def confidences(self) -> np.ndarray:
        return CONFIDENCES if self.metric == "coco" else GRID

    @cached_property
    def best_step(self) -> int:
        """Where the classes' mean F1 peaks; under YOLOv5's metric, when smoothed."""
        total = self.f1_curve.sum(0)
        if not total.any():
            return int(np.searchsorted(self.confidences, NMS.conf))
        if self.metric == "coco":
            return _middle_of_peak(total)
        return int(np.convolve(np.pad(total, 50, mode="edge"), np.ones(101), "valid").argmax())

    @property
    def threshold(self) -> float:
        """The confidence at which P, R and every count and picture of a validation are given."""
        return float(self.confidences[self.best_step])

    @cached_property
    def class_steps(self) -> np.ndarray:
        """Where each class's own F1 peaks. One with too few labels to tell, or never found, takes `best_step`."""
        known = [count >= LEAST_LABELS and curve.any() for count, curve in zip(self.labels, self.f1_curve)]
        return np.array([_middle_of_peak(own) if sure else self.best_step for own, sure in zip(self.f1_curve, known)])

    @property
    def class_thresholds(self) -> list[float]:
        """None is 0, at which a detector would report its every guess."""
        return self.confidences[self.class_steps.clip(1)].round(3).tolist()

    def by_class(self) -> np.ndarray:
        """(C, 4): P, R, mAP50, mAP50-95."""
        step = self.best_step
        return np.c_[self.precision_curve[:, step], self.recall_curve[:, step], self.ap[0, :, 0], self.ap[0].mean(1)]

    def overall(self) -> list[float]:
        return self.by_class()[self.present].mean(0).tolist() if len(self.present) else [0.0] * 4

    @property
    def fitness(self) -> float:
        return float(np.dot(self.overall(), (0, 0, 0.1, 0.9)))

    def by_range(self) -> dict[str, float]:
        return dict(zip(RANGES[1:], mean_ap(self.ap[1:]).tolist()))


def score(matches: Matches, nc: int, metric: str = "coco", breakdown: bool = True) -> Scores:
    labels = np.bincount(matches.label_classes[matches.label_in_range[:, 0]], minlength=nc)
    if metric == "coco":
        ap = coco_ap(matches, nc, ranges=len(RANGES) if breakdown else 1)[0]
    else:
        ap = np.where(labels[None, :, None] > 0, np.zeros(len(THRESHOLDS)), np.nan)
    scores = Scores(matches, metric, labels, ap, *np.zeros((3, nc, len(GRID))))
    for label, own in _by_class(matches, nc):
        right, wrong = matches.outcomes(own)
        hit, confidence = right[right | wrong], matches.scores[own][right | wrong]
        if not len(hit):
            continue
        hits, rising = hit.cumsum()[::-1], confidence[::-1]
        recall, precision = hits / labels[label], hits / np.arange(len(hit), 0, -1)
        scores.pr_curve[label] = _closed_curve(hit, labels[label], GRID)
        if metric == "coco":
            first_above = np.searchsorted(rising, CONFIDENCES, side="right")
            scores.recall_curve[label] = np.r_[recall, 0][first_above]
            scores.precision_curve[label] = np.r_[precision, 0][first_above]
            scores.pr_curve[label, recall[0] < GRID] = 0
        else:
            scores.recall_curve[label] = np.interp(GRID, rising, recall, right=0)
            scores.precision_curve[label] = np.interp(GRID, rising, precision, right=1)
            each = (matches.outcomes(own, threshold=t).right for t in range(len(THRESHOLDS)))
            ap[0, label] = [average_precision(right, labels[label], metric) for right in each]
    return scores
