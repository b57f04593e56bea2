"""The images that an export is calibrated and tried on, and its comparison with torch."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from asymyolo.models.runtime.formats import Precision
from asymyolo.models.runtime.graphs import NMS_CANDIDATES, opened_for_checking
from asymyolo.models.runtime.onnx_format import OnnxRunner
from asymyolo.models.runtime.runner import Runner
from asymyolo.utils.augmentations import Shape, letterbox, resize
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.store import ImageStore
from asymyolo.utils.errors import UserError
from asymyolo.utils.general import NMS, Candidates, iou

CALIBRATION_IMAGES = 100
SUREST = 100


class Tolerance(NamedTuple):
    limit: float  # of a score, and of a box edge as a part of the box's size
    exact: bool  # every prediction must meet it; otherwise the SUREST must on average


def tolerance(precision: Precision) -> Tolerance:
    return Tolerance({"fp32": 0.005, "fp16": 0.05, "int8": 0.25}[precision], exact=precision == "fp32")


def calibration_images(split: Split, shape: Shape) -> list[np.ndarray]:
    store, chosen = ImageStore(split, max(shape)), np.random.default_rng(0).permutation(len(split))
    return [letterbox(store[index], shape, auto=False)[0] for index in chosen[:CALIBRATION_IMAGES]]


def sample_image(height: int, width: int) -> np.ndarray:
    """Blobs of several sizes, which stir every level of a network."""
    random = np.random.default_rng(0)
    layers = [resize(random.integers(0, 86, (side, side, 3), np.uint8), (height, width)) for side in (4, 16, 64)]
    return layers[0] + layers[1] + layers[2]


def _prediction_errors(got: Candidates, wanted: Candidates, exact: bool) -> np.ndarray:
    if got.scores.shape != wanted.scores.shape:
        raise UserError(f"it gives predictions of shape {got.scores.shape}, and torch {wanted.scores.shape}")
    sizes = np.maximum((wanted.boxes[:, 2:4] - wanted.boxes[:, :2]).max(1), 8)
    edges = abs(got.boxes - wanted.boxes).max(1) / sizes
    errors = np.maximum(edges, abs(got.scores - wanted.scores).max(1))
    return errors if exact else errors[np.argsort(-wanted.scores.max(1))[:SUREST]]


def _detection_errors(got: Candidates, wanted: Candidates, nms: NMS) -> np.ndarray:
    """Near ties may fall either way in NMS, so: is each box one of torch's predictions, and are there as many?"""
    expected = len(nms(wanted.select(np.argsort(-wanted.scores.max(1))[:NMS_CANDIDATES])))
    if abs(len(got.boxes) - expected) > 2 + expected // 4:
        raise UserError(f"it gives {len(got.boxes)} detections, and torch {expected}")
    errors = [
        np.maximum(1 - iou(wanted.boxes, box), abs(wanted.scores[:, scores.argmax()] - scores.max())).min()
        for box, scores in zip(got.boxes[:SUREST], got.scores)
    ]
    return np.array(errors)


def _predictions(runner: Runner, image: np.ndarray) -> Candidates:
    return runner.candidates(runner.forward([image]), image.shape, -1)[0]


def _difference(errors: np.ndarray, allowed: Tolerance) -> float:
    if not len(errors):
        raise UserError("it gives nothing that could be compared with torch")
    difference = float(errors.max() if allowed.exact else errors.mean())
    if not difference <= allowed.limit:
        raise UserError(f"it differs from torch by {difference:.2g}, and {allowed.limit} is allowed")
    return difference


def compare_predictions(export: Runner, reference: Runner, image: np.ndarray, allowed: Tolerance) -> float:
    """Run both on `image`, and return how far apart they are. Too far is an error."""
    got, wanted = (_predictions(runner, image) for runner in (export, reference))
    return _difference(_prediction_errors(got, wanted, allowed.exact), allowed)


def compare_detections(path: Path, reference: Runner, image: np.ndarray, nms: NMS, allowed: Tolerance) -> float:
    """The same for an ONNX file that holds NMS.

    The image may have nothing above the file's threshold. So the file is also run with that set to zero, when it must
    give boxes, and with its predictions laid open, when they must all be torch's.
    """
    wanted = _predictions(reference, image)
    errors = [_detection_errors(_predictions(OnnxRunner(path, alone=True), image), wanted, nms)]
    opened = OnnxRunner(opened_for_checking(path.read_bytes()), alone=True)
    *finished, decoded = opened.forward([image])
    (got,) = opened.candidates(finished, image.shape, -1)
    errors.append(_detection_errors(got, wanted, nms.with_conf(np.zeros(1))))
    before_nms = _prediction_errors(Candidates.from_rows(decoded[0], -1), wanted, allowed.exact)
    return max(_difference(np.concatenate(errors), allowed), _difference(before_nms, allowed))
