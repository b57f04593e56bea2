"""A report's facts as CSV files. Each row carries the confidence at which it holds."""

import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from asymyolo.utils.datasets.records import Objects
from asymyolo.utils.detections import Detections
from asymyolo.utils.metrics.mistakes import MISTAKES, Kind, get_background_name
from asymyolo.validation.findings import Findings

Rows = Iterator[Sequence[object]]
CURVE_STRIDE = 10  # steps of the confidence between two rows
EDGES = ("left", "top", "right", "bottom")
LABEL_COLUMNS = ("label class", "label file", "label number", *(f"label {edge}" for edge in EDGES))
DETECTION_COLUMNS = ("detected class", "score", *(f"detected {edge}" for edge in EDGES))


def _figures(*values: float) -> list[float | str]:
    return ["" if np.isnan(value) else round(float(value), 4) for value in values]


def _label_cells(findings: Findings, image: int, labels: Objects, at: int | None) -> list[object]:
    """Its number is its line in a YOLO file, and otherwise its place among its image's objects, from 1."""
    split = findings.split
    file = os.path.basename(split.label_files.get(split.paths[image], ""))
    if at is None or at < 0:
        return ["", file, *[""] * 5]
    return [split.names[labels.classes[at]], file, labels.positions[at], *labels.boxes[at].round(1).tolist()]


def _detection_cells(findings: Findings, found: Detections, at: int | None) -> list[object]:
    if at is None or at < 0:
        return [""] * len(DETECTION_COLUMNS)
    return [findings.split.names[found.classes[at]], float(found.scores[at]), *found.boxes[at].round(1).tolist()]


def _errors(findings: Findings) -> Rows:
    yield "class", "kind", "AP50 cost", "count", "confidence"
    counts, (threshold,) = findings.counts, _figures(findings.scores.threshold)
    for kind in MISTAKES:
        yield "all", kind.title, *_figures(findings.mean_costs[kind]), counts[kind].sum(), threshold
    for label, name in enumerate(findings.split.names):
        for kind in MISTAKES if findings.scores.labels[label] or counts[:, label].any() else ():
            yield name, kind.title, *_figures(findings.costs[kind, label]), counts[kind, label], threshold


def _images(findings: Findings) -> Rows:
    yield "image", "mistakes", *(kind.title for kind in MISTAKES), "confidence"
    counts = np.zeros((len(findings.split), len(MISTAKES)), np.int64)
    np.add.at(counts, (findings.mistakes.images, findings.mistakes.kinds), 1)
    threshold = _figures(findings.scores.threshold)
    for image in findings.worst_first:
        yield findings.image_names[image], counts[image].sum(), *counts[image].tolist(), *threshold


def _mistakes(findings: Findings) -> Rows:
    yield "image", "kind", *LABEL_COLUMNS, *DETECTION_COLUMNS, "confidence"
    diagnosis, threshold = findings.diagnosis, _figures(findings.scores.threshold)
    for image, kind, detection, label, _, _ in zip(*(column.tolist() for column in findings.mistakes)):
        cells = _label_cells(findings, image, diagnosis.labels, label) + _detection_cells(
            findings, diagnosis.found, detection
        )
        yield findings.image_names[image], Kind(kind).title, *cells, *threshold


def _suspects(findings: Findings) -> Rows:
    yield "image", "kind", "doubt", *LABEL_COLUMNS, *DETECTION_COLUMNS
    for doubt, kind, image, label, detection in findings.suspects:
        cells = _label_cells(findings, image, findings.split.objects(image), label)
        cells += _detection_cells(findings, findings.detections[image], detection)
        yield findings.image_names[image], kind, *_figures(doubt), *cells


def _classes(findings: Findings) -> Rows:
    yield (
        "class",
        "labels",
        "mAP50",
        "mAP50-95",
        "confidence",
        "P",
        "R",
        "best confidence",
        "P there",
        "R there",
        "F1 there",
    )
    scores, figures = findings.scores, findings.scores.by_class()
    curves, thresholds = (scores.precision_curve, scores.recall_curve, scores.f1_curve), scores.class_thresholds
    for label in scores.present:
        best = thresholds[label], *(curve[label, scores.class_steps[label]] for curve in curves)
        precision, recall, ap50, ap = figures[label]
        yield (
            findings.split.names[label],
            scores.labels[label],
            *_figures(ap50, ap, scores.threshold, precision, recall, *best),
        )


def _curves(findings: Findings) -> Rows:
    yield "class", "confidence", "P", "R", "F1"
    scores = findings.scores
    curves = np.stack([scores.precision_curve, scores.recall_curve, scores.f1_curve], axis=-1)[:, ::CURVE_STRIDE].round(
        4
    )
    confidences = scores.confidences[::CURVE_STRIDE].round(4).tolist()
    for label in scores.present:
        yield from ((findings.split.names[label], at, *row) for at, row in zip(confidences, curves[label].tolist()))


def _confusion(findings: Findings) -> Rows:
    yield "labelled as", "detected as", "count", "confidence"
    names, threshold = (
        [*findings.split.names, get_background_name(findings.split.names)],
        _figures(findings.scores.threshold),
    )
    for true, predicted in np.argwhere(findings.confusion.T).tolist():
        yield names[true], names[predicted], findings.confusion[predicted, true], *threshold


TABLES: dict[str, Callable[[Findings], Rows]] = {
    "errors.csv": _errors,
    "images.csv": _images,
    "mistakes.csv": _mistakes,
    "suspects.csv": _suspects,
    "classes.csv": _classes,
    "curves.csv": _curves,
    "confusion_matrix.csv": _confusion,
}
