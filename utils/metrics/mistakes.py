"""Why each wrong detection is wrong, and what each kind of mistake costs, as in TIDE (Bolya et al., ECCV 2020).

All of it follows from the matches that were scored, so its counts are those of the printed table.
Shape letters: D detections, G labels, C classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from asymyolo.utils.datasets.records import Objects, Split
from asymyolo.utils.detections import Detections
from asymyolo.utils.metrics.matching import THRESHOLDS, Matches
from asymyolo.utils.metrics.overlaps import overlapping_pairs
from asymyolo.utils.metrics.precision import average_precision

FOUND_IOU, BACKGROUND_IOU = float(THRESHOLDS[0]), 0.1


class Kind(IntEnum):
    WRONG_CLASS = 0  # it would have found a label of another class
    LOOSE_BOX = 1  # it overlaps a label of its class, but too little
    CLASS_AND_BOX = 2  # both of those
    DUPLICATE = 3  # a better detection has found its label
    BACKGROUND = 4
    MISSED = 5  # a label that none of those is about
    RIGHT = 6
    IGNORED = 7  # it is in a crowd region

    @property
    def title(self) -> str:
        return self.name.lower().replace("_", " ")


MISTAKES = tuple(Kind)[: Kind.RIGHT]
_MENDABLE = (Kind.WRONG_CLASS, Kind.LOOSE_BOX)  # put right, such a detection may find its label


def get_background_name(class_names: Sequence[str]) -> str:
    """Return the name of the confusion matrix's last row and column, which differs from every class's."""
    name = "background"
    while name in map(str.casefold, class_names):
        name = f"({name})"
    return name


class Mistakes(NamedTuple):
    """Those at one threshold, by image. An index is -1 where the mistake has no detection, or no label."""

    images: np.ndarray
    kinds: np.ndarray
    detections: np.ndarray
    labels: np.ndarray
    said: np.ndarray  # the detection's class, or -1
    meant: np.ndarray  # the label's

    @property
    def classes(self) -> np.ndarray:
        """The class against which each counts: its label's, if it has one."""
        return np.where(self.meant >= 0, self.meant, self.said)


@dataclass(frozen=True)
class Diagnosis:
    nc: int
    found: Detections  # (D,) of all images, best first
    owners: np.ndarray  # the image of each
    kinds: np.ndarray
    targets: np.ndarray  # the label that each is about, or -1
    labels: Objects  # (G,) in pixels
    label_owners: np.ndarray

    def count_above(self, threshold: float) -> int:
        return int(np.count_nonzero(self.found.scores > threshold))

    def _first_for_each_label(self, kinds: Sequence[Kind], count: int) -> np.ndarray:
        """(G,): of the best `count` detections, the best of these kinds that is about each label, or -1."""
        first, own = np.full(len(self.labels), -1), np.flatnonzero(np.isin(self.kinds[:count], kinds))
        labels, places = np.unique(self.targets[own], return_index=True)
        first[labels] = own[places]
        return first

    def _missed(self, count: int) -> np.ndarray:
        return (self._first_for_each_label((Kind.RIGHT, *_MENDABLE), count) < 0) & ~self.labels.crowd

    @cached_property
    def _stand_ins(self) -> np.ndarray:
        """The detections that would be right if mended: the best that is about each label that was not found."""
        mendable, right = (self._first_for_each_label(kinds, len(self.kinds)) for kinds in (_MENDABLE, [Kind.RIGHT]))
        return mendable[(mendable >= 0) & (right < 0)]

    def ap50(self, metric: str, without: Kind | None = None) -> np.ndarray:
        """(C,): each class's AP at IoU 0.5, if it made no mistake of one kind. NaN for a class with no labels."""
        counted = ~self.labels.crowd
        present = np.bincount(self.labels.classes[counted], minlength=self.nc)
        if without == Kind.MISSED:
            counted = counted & ~self._missed(len(self.kinds))
        classes, hit = self.found.classes.copy(), self.kinds == Kind.RIGHT
        mended = self._stand_ins[self.kinds[self._stand_ins] == without]
        classes[mended], hit[mended] = self.labels.classes[self.targets[mended]], True

        kept = np.flatnonzero(hit | ((self.kinds != without) & (self.kinds != Kind.IGNORED)))
        kept = kept[np.argsort(classes[kept], kind="stable")]
        by_class = np.split(hit[kept], np.searchsorted(classes[kept], np.arange(1, self.nc)))
        totals = np.bincount(self.labels.classes[counted], minlength=self.nc)
        # A class whose every label is missed has nothing left to find without them.
        each = [average_precision(own, total, metric) if total else 1 for own, total in zip(by_class, totals)]
        return np.where(present > 0, each, np.nan)

    def costs(self, metric: str) -> np.ndarray:
        """(MISTAKES, C): the AP at IoU 0.5 that would be gained without each kind. They need not add up to the loss."""
        return np.stack([self.ap50(metric, kind) for kind in MISTAKES]) - self.ap50(metric)

    def mistakes(self, threshold: float) -> Mistakes:
        count = self.count_above(threshold)
        wrong, missed = np.flatnonzero(self.kinds[:count] < Kind.RIGHT), np.flatnonzero(self._missed(count))
        images = np.r_[self.owners[wrong], self.label_owners[missed]]
        order = np.argsort(images, kind="stable")
        kinds = np.r_[self.kinds[wrong], np.full(len(missed), Kind.MISSED)][order]
        detections, labels = np.r_[wrong, np.full(len(missed), -1)][order], np.r_[self.targets[wrong], missed][order]
        said, meant = np.r_[self.found.classes, -1][detections], np.r_[self.labels.classes, -1][labels]
        return Mistakes(images[order], kinds, detections, labels, said, meant)

    def confusion(self, threshold: float) -> np.ndarray:
        """Counts as [predicted, true], with the background last. Each detection and each label is there once."""
        count, background = self.count_above(threshold), self.nc
        right, other = (self._first_for_each_label([kind], count) for kind in (Kind.RIGHT, Kind.WRONG_CLASS))
        seen_by = np.where(right >= 0, right, other)[~self.labels.crowd]
        spare = np.setdiff1d(np.flatnonzero(self.kinds[:count] != Kind.IGNORED), seen_by)
        counts = np.zeros((background + 1, background + 1), np.int32)
        np.add.at(counts, (np.r_[self.found.classes, background][seen_by], self.labels.without_crowds().classes), 1)
        np.add.at(counts[:, background], self.found.classes[spare], 1)
        return counts


def diagnose(split: Split, detections: Sequence[Detections], matches: Matches) -> Diagnosis:
    """`matches` are those of these detections."""
    best_first = np.argsort(-matches.scores, kind="stable")
    owners, starts = matches.owners[best_first], np.cumsum([0, *map(len, detections)])
    boxes = np.concatenate([own.boxes for own in detections])[starts[owners] + matches.places[best_first]]
    found = Detections(boxes, matches.scores[best_first], matches.classes[best_first])
    right, wrong = (outcome[best_first] for outcome in matches.outcomes())
    kinds = np.select([right, wrong], [Kind.RIGHT, Kind.BACKGROUND], Kind.IGNORED)
    targets, labels = matches.found_labels[best_first], split.objects()

    wrong, counted = np.flatnonzero(wrong), np.flatnonzero(~labels.crowd)
    pairs = overlapping_pairs(boxes[wrong], owners[wrong], labels[counted], split.owners[counted], BACKGROUND_IOU)
    detection, label = wrong[pairs.detection], counted[pairs.label]
    same, close = found.classes[detection] == labels.classes[label], pairs.overlap >= FOUND_IOU
    is_twin = np.isin(detection, detection[same & close])
    # TIDE's order of precedence, last first. A detection's closest label is the last of its pairs, so that one stays.
    for kind, fits in (
        (Kind.CLASS_AND_BOX, ~same),
        (Kind.DUPLICATE, same & close),
        (Kind.WRONG_CLASS, ~same & close),
        (Kind.LOOSE_BOX, same & ~is_twin),
    ):
        closest = np.flatnonzero(fits)[np.diff(detection[fits], append=-1) != 0]
        kinds[detection[closest]], targets[detection[closest]] = kind, label[closest]
    return Diagnosis(len(split.names), found, owners, kinds, targets, labels, split.owners)
