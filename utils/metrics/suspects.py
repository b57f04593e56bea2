"""Labels that are probably wrong or missing: where a model that is sure of what it sees disagrees with them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from asymyolo.utils.datasets.records import Objects, Split
from asymyolo.utils.detections import Detections
from asymyolo.utils.general import box_area, intersection
from asymyolo.utils.host_kernels import greedy_nms
from asymyolo.utils.metrics.overlaps import Pairs, overlapping_pairs

MISSING, WRONG_CLASS, MISPLACED, NOTHING_THERE = "missing label", "wrong class", "misplaced box", "nothing there"
LEAST_SCORE = 0.05  # of a detection that counts as an opinion
# A suspect is listed if its doubt exceeds the model's own error, 1 - mAP50-95, kept within these bounds: the worse the
# model, the more of its disagreements with the labels are its own mistakes.
MIN_DOUBT_BOUNDS = (0.2, 0.5)
SAME_OBJECT = 0.5  # IoU
NEAR = 0.05  # IoU, at which a label may still be meant for a detected object
MISPLACED_IOU = (0.4, 0.7)  # a label is surely off below the first, and surely not above the second
# Doubt grows as these powers of the score. A model seldom sees an object well and yet as another class, so there a low
# score says much; it often sees one where there is none, so for a missing label the power is 1.
WRONG_CLASS_POWER, MISPLACED_POWER = 0.2, 0.5
UNSEEN_DOUBT = 0.3  # of a label where nothing is seen, in a class whose every other label is found


class Suspect(NamedTuple):
    doubt: float  # from 0 to 1: an order, not a probability
    kind: str
    image: int
    label: int | None  # among the image's objects
    detection: int | None  # among its detections


def _partners(pairs: Pairs, found: Detections, labels: Objects) -> dict[int, tuple[int, float]]:
    """For each detection, the label that is meant for its object and their IoU. The best fits are settled first."""
    same = found.classes[pairs.detection] == labels.classes[pairs.label]
    possible = np.flatnonzero((same | (pairs.overlap >= SAME_OBJECT)) & ~labels.crowd[pairs.label])
    fit = pairs.overlap * np.sqrt(found.scores[pairs.detection])
    partners, taken = {}, set()
    for detection, label, overlap in zip(*(column[possible[np.argsort(-fit[possible])]].tolist() for column in pairs)):
        if detection not in partners and label not in taken:
            partners[detection] = label, overlap
            taken.add(label)
    return partners


def _in_image(image: int, labels: Objects, everything: Detections, recall: np.ndarray) -> Iterator[Suspect]:
    places = np.flatnonzero(everything.scores >= LEAST_SCORE)
    places = places[np.argsort(-everything.scores[places], kind="stable")]
    found = everything[places]
    pairs = overlapping_pairs(found.boxes, np.zeros(len(found)), labels, np.zeros(len(labels)), NEAR)
    support = np.zeros(len(labels))  # the best score with which each label is seen just as it is
    agrees = (found.classes[pairs.detection] == labels.classes[pairs.label]) & (pairs.overlap >= SAME_OBJECT)
    np.maximum.at(support, pairs.label[agrees], found.scores[pairs.detection[agrees]])
    closest = np.zeros(len(found))
    np.maximum.at(closest, pairs.detection, pairs.overlap)

    objects = greedy_nms(found.boxes, np.zeros(len(found), int), SAME_OBJECT)  # one detection of each, of any class
    own = np.isin(pairs.detection, objects)
    partners = _partners(Pairs(*(column[own] for column in pairs)), found, labels)
    for rank, detection in enumerate(objects.tolist()):
        score, place = float(found.scores[detection]), int(places[detection])
        if detection not in partners:
            # A box that lies in a surer one, or around it, is more often a part or a group than a further object.
            box, surer = found.boxes[detection], found.boxes[objects[:rank]]
            nested = intersection(surer, box) / np.minimum(box_area(surer), box_area(box)).clip(1e-9)
            apart = (1 - closest[detection]) * (1 - nested.max(initial=0))
            yield Suspect(score * apart, MISSING, image, None, place)
            continue
        label, overlap = partners[detection]
        if labels.classes[label] != found.classes[detection]:
            yield Suspect((1 - support[label] / score) * score**WRONG_CLASS_POWER, WRONG_CLASS, image, label, place)
        else:
            # Where the sizes differ too, it is more often the model that has taken a part for the whole.
            smaller, larger = sorted((box_area(found.boxes[detection]), box_area(labels.boxes[label])))
            off = np.interp(overlap, MISPLACED_IOU, (1, 0)) * np.sqrt(smaller / larger)
            yield Suspect(off * score**MISPLACED_POWER, MISPLACED, image, label, place)
    unseen = ~labels.crowd & (support == 0)
    unseen[[label for label, _ in partners.values()]] = False
    for label in np.flatnonzero(unseen).tolist():
        yield Suspect(UNSEEN_DOUBT * recall[labels.classes[label]] ** 4, NOTHING_THERE, image, label, None)


def suspect_labels(split: Split, detections: Sequence[Detections], recall: np.ndarray, mean_ap: float) -> list[Suspect]:
    """Most likely first, and no label twice. `recall` is the share of each class that the model finds."""
    min_doubt = np.clip(1 - mean_ap, *MIN_DOUBT_BOUNDS)
    each = (_in_image(image, split.objects(image), detections[image], recall) for image in range(len(split)))
    min_doubts = {NOTHING_THERE: MIN_DOUBT_BOUNDS[0]}  # whose doubt allows for the model's recall already
    listed = (one for own in each for one in own if one.doubt >= min_doubts.get(one.kind, min_doubt))
    return sorted(listed, key=lambda one: -one.doubt)
