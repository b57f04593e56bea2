"""What `--int8` gains and costs: speed and AP, before and after."""

import time
from pathlib import Path

import numpy as np

from asymyolo.inference.predictor import Predictor
from asymyolo.inference.settings import Settings
from asymyolo.models.runtime.ensemble import Ensemble
from asymyolo.models.runtime.opening import open_runner
from asymyolo.utils.augmentations import Shape
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.store import ImageStore
from asymyolo.utils.errors import UserError, log
from asymyolo.utils.general import NMS
from asymyolo.validation.evaluator import Evaluator, in_classes_of, score_detections, scoring_nms

SCORED_IMAGES = 500  # at most
TIMED_RUNS = 15


def _predictor(weights: Path, shape: Shape, split: Split) -> Predictor:
    models = Ensemble([open_runner(weights, "cpu", alone=True)])
    return Predictor(models, Settings(size=shape, tile=0), scoring_nms(split))


def _milliseconds(predictor: Predictor, image: np.ndarray) -> float:
    """For an image's predictions, with no NMS."""
    batch, times = [image] * (predictor.models.runners[0].batch or 1), []
    for _ in range(TIMED_RUNS):
        start = time.perf_counter()
        predictor.models.candidates(batch, conf=0.25)
        times.append(1000 * (time.perf_counter() - start) / len(batch))
    return float(np.median(times))


def _ap(predictor: Predictor, split: Split) -> float:
    evaluator = Evaluator(ImageStore(split, max(predictor.shape)), square=True, workers=1)
    store, detections = evaluator.complete(evaluator.detect(predictor))
    return score_detections(store.split, detections, "coco", predictor.nms.max_det, breakdown=False).overall()[3]


def report_int8(checkpoint: Path, export: Path, split: Split, image: np.ndarray, nms: NMS) -> None:
    """`image` has the export's input size, and `nms` is what it holds, if any. Both get the same padding."""
    split = split.select(np.sort(np.random.default_rng(0).permutation(len(split))[:SCORED_IMAGES]).tolist())
    before, after = (_predictor(path, (image.shape[0], image.shape[1]), split) for path in (checkpoint, export))
    slow, fast = (_milliseconds(predictor, image) for predictor in (before, after))
    log.info(
        f"  speed on this CPU: {slow:.1f} ms an image as the checkpoint, {fast:.1f} ms in int8 ({slow / fast:.2f}x)"
    )
    try:
        split = in_classes_of(before.models, split)
    except UserError as error:
        log.info(f"  AP is not measured: {error}")
        return
    if after.models.runners[0].info.kind == "nms":
        before.nms = nms
    was, now = (_ap(predictor, split) for predictor in (before, after))
    log.info(f"  AP on {len(split):,} val images: {was:.4f} as the checkpoint, {now:.4f} in int8 ({now - was:+.4f})")
