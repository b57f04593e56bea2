"""A validation's findings as one HTML page. They travel as JSON, which page.html's script shows as plain text."""

import base64
import json
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from asymyolo.utils.augmentations import GREY, resize
from asymyolo.utils.datasets.store import fitted_shapes
from asymyolo.utils.io.images import ImageError, read_image
from asymyolo.utils.limits import MIB
from asymyolo.utils.metrics.mistakes import MISTAKES, Kind, get_background_name
from asymyolo.utils.metrics.suspects import Suspect
from asymyolo.validation.findings import Findings
from asymyolo.validation.tables import CURVE_STRIDE

PAGE_BYTES = 13 * MIB
LIST_BYTES = 2 * MIB  # of those, for the names and counts of the images with mistakes
SUSPECT_BYTES = 2 * MIB
PICTURES = (40, 400)  # of the worst images, and half as many suspects: one for every ten images, within these bounds
PICTURE_SIDE, CLOSE_UP_SIDE, JPEG_QUALITY = 480, 220, 70
CLOSE_UP_MARGIN = 1.8  # the side of a suspect's picture, in sides of its boxes
MOST_BOXES = 600  # of each sort on one picture
Data = dict[str, Any]


def _json(data: object) -> str:
    """With no < in it, no name can end the script element that holds it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _within(items: Iterable[Data], budget: int) -> Iterator[Data]:
    for item in items:
        if (budget := budget - len(_json(item))) < 0:
            return
        yield item


def _picture(findings: Findings, image: int, window: np.ndarray, side: int) -> str:
    """A window of an image, given as corners in its pixels, in base64 JPEG whose long side is at most `side`."""
    shape, extent = findings.split.shapes[image], (window[2:] - window[:2])[::-1]
    try:
        pixels = read_image(findings.split.paths[image], at_least=int(side * shape.max() / extent.max()))
    except ImageError:
        pixels = np.full((side, side, 3), GREY, np.uint8)
    left, top, right, bottom = np.round(window * np.tile(pixels.shape[1::-1] / shape[::-1], 2)).astype(int)
    part = pixels[top : max(bottom, top + 1), left : max(right, left + 1)]
    if max(part.shape) > side:
        part = resize(part, fitted_shapes(np.array([part.shape[:2]]), side)[0].tolist(), cv2.INTER_LINEAR_EXACT)
    return base64.b64encode(cv2.imencode(".jpg", part, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].data).decode()


def _box(corners: np.ndarray, label: int, *more: float) -> list[float]:
    return [*corners.astype(float).round(1).tolist(), int(label), *more]


def _mistakes_of(findings: Findings, image: int) -> slice:
    return slice(*np.searchsorted(findings.mistakes.images, (image, image + 1)))


def _listed(findings: Findings, image: int) -> Data:
    """An image's name, and rows of kind, labelled class, detected class and how often."""
    mistakes, own = findings.mistakes, _mistakes_of(findings, image)
    counts = Counter(zip(*(column[own].tolist() for column in (mistakes.kinds, mistakes.meant, mistakes.said))))
    return {"image": image, "name": findings.image_names[image], "counts": [[*key, n] for key, n in counts.items()]}


def _to_draw(listed: Sequence[Data]) -> list[int]:
    """By turns, the next worst image of all, and the next worst for some class and kind, so that any filter has one."""
    by_filter: dict[tuple[int, int], Counter[int]] = {}
    for entry in listed:
        for kind, meant, said, count in entry["counts"]:
            by_filter.setdefault((kind, meant if meant >= 0 else said), Counter())[entry["image"]] += count
    largest_first = sorted(by_filter.values(), key=lambda own: -own.total())
    special = chain(*zip_longest(*([image for image, _ in own.most_common(PICTURES[1])] for own in largest_first)))
    turns = chain(*zip_longest((entry["image"] for entry in listed), special))
    return list(dict.fromkeys(image for image in turns if image is not None))


def _drawn(findings: Findings, image: int, sure_count: int) -> Data:
    """A label's row ends with its kind. A detection's ends with its kind, its score and its label's class.

    Of all the images' detections, the best `sure_count` are drawn.
    """
    diagnosis, (height, width) = findings.diagnosis, findings.split.shapes[image].tolist()
    labels, found, own = diagnosis.labels, diagnosis.found, _mistakes_of(findings, image)
    kinds = np.where(labels.crowd, Kind.IGNORED, Kind.RIGHT)
    kinds[findings.mistakes.labels[own][findings.mistakes.kinds[own] == Kind.MISSED]] = Kind.MISSED
    sure = np.flatnonzero(diagnosis.owners[:sure_count] == image)

    def mistakes_first(indices: np.ndarray, their_kinds: np.ndarray) -> list[int]:
        return indices[np.argsort(their_kinds[indices] >= Kind.RIGHT, kind="stable")][:MOST_BOXES].tolist()

    def meant(at: int) -> int:
        return int(labels.classes[diagnosis.targets[at]]) if diagnosis.targets[at] >= 0 else -1

    return {
        "image": image,
        "window": [0, 0, width, height],
        "jpeg": _picture(findings, image, np.array([0, 0, width, height]), PICTURE_SIDE),
        "labels": [
            _box(labels.boxes[at], labels.classes[at], int(kinds[at]))
            for at in mistakes_first(np.arange(*findings.split.starts[image : image + 2]), kinds)
        ],
        "found": [
            _box(found.boxes[at], found.classes[at], int(diagnosis.kinds[at]), round(found.scores[at], 3), meant(at))
            for at in mistakes_first(sure, diagnosis.kinds)
        ],
    }


def _close_up(findings: Findings, suspect: Suspect) -> Data:
    image, label, detection = suspect.image, suspect.label, suspect.detection
    labels, found = findings.split.objects(image), findings.detections[image]
    data: Data = {"name": findings.image_names[image], "kind": suspect.kind, "doubt": round(suspect.doubt, 2)}
    if label is not None:
        data["label"] = _box(labels.boxes[label], labels.classes[label], int(labels.positions[label]))
    if detection is not None:
        data["found"] = _box(found.boxes[detection], found.classes[detection], round(found.scores[detection], 3))
    corners = np.reshape([data[key][:4] for key in ("label", "found") if key in data], (-1, 2))
    low, high, sides = corners.min(0), corners.max(0), findings.split.shapes[image, ::-1]
    extent = np.minimum(max(CLOSE_UP_MARGIN * (high - low).max(), 48), sides)
    start = ((low + high - extent) / 2).clip(0, sides - extent)
    window = np.r_[start, start + extent].round()
    inside = (labels.boxes[:, :2] < window[2:]).all(1) & (labels.boxes[:, 2:] > window[:2]).all(1)
    others = [_box(labels.boxes[at], labels.classes[at]) for at in np.flatnonzero(inside)[:MOST_BOXES] if at != label]
    return data | {
        "window": window.tolist(),
        "others": others,
        "jpeg": _picture(findings, image, window, CLOSE_UP_SIDE),
    }


def _classes(findings: Findings) -> Iterator[Data]:
    scores, figures, counts = findings.scores, findings.scores.by_class(), findings.counts
    curves, thresholds = (scores.precision_curve, scores.recall_curve), scores.class_thresholds
    for label in scores.present.tolist():
        yield {
            "label": label,
            "labels": int(scores.labels[label]),
            "figures": figures[label].round(4).tolist(),
            "costs": findings.costs[:, label].round(4).tolist(),
            "counts": counts[:, label].tolist(),
            "best": [thresholds[label], *(round(curve[label, scores.class_steps[label]], 4) for curve in curves)],
            "curves": [(100 * curve[label, ::CURVE_STRIDE]).round().astype(int).tolist() for curve in curves],
        }


def page(findings: Findings, subject: str) -> str:
    scores, names = findings.scores, findings.split.names
    pictures, thresholds = int(np.clip(len(findings.split) // 10, *PICTURES)), scores.class_thresholds
    worst = findings.worst_first[: len(np.unique(findings.mistakes.images))].tolist()
    data: Data = {
        "subject": subject,
        "images": len(findings.split),
        "names": names,
        "background": get_background_name(names),
        "kinds": [kind.title for kind in MISTAKES],
        "threshold": round(scores.threshold, 3),
        "interpolated": scores.metric != "coco",
        "figures": np.round(scores.overall(), 4).tolist(),
        "costs": findings.mean_costs.round(4).tolist(),
        "counts": findings.counts.sum(1).tolist(),
        "classes": list(_classes(findings)),
        "flag": shlex.join(
            ["--conf-thres", *(f"{name}=" * (len(names) > 1) + f"{value:g}" for name, value in zip(names, thresholds))]
        ),
        "confusion": np.c_[np.argwhere(findings.confusion), findings.confusion[findings.confusion > 0]].tolist(),
        "imagesWithMistakes": len(worst),
        "worst": list(_within((_listed(findings, image) for image in worst), LIST_BYTES)),
        "suspectCount": len(findings.suspects),
        "suspects": list(
            _within((_close_up(findings, one) for one in findings.suspects[: pictures // 2]), SUSPECT_BYTES)
        ),
    }
    sure_count = findings.diagnosis.count_above(scores.threshold)
    drawn = (_drawn(findings, image, sure_count) for image in islice(_to_draw(data["worst"]), pictures))
    data["drawn"] = list(_within(drawn, PAGE_BYTES - len(_json(data))))
    return Path(__file__).with_suffix(".html").read_text(encoding="utf-8").replace("FINDINGS", _json(data), 1)
