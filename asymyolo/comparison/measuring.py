"""Each model's predictions, figures and cost. What is slow to make is kept in the comparison's folder."""

import io
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from asymyolo.comparison.code_digest import compute_package_digests, compute_user_digests
from asymyolo.comparison.plan import Entry
from asymyolo.comparison.statistics import image_blocks
from asymyolo.inference.predictor import DETECTION_NMS, Predictor
from asymyolo.inference.settings import Settings
from asymyolo.models.runtime.ensemble import Ensemble
from asymyolo.models.runtime.formats import format_of
from asymyolo.models.runtime.opening import open_runner
from asymyolo.models.runtime.runner import USUAL_SIZE
from asymyolo.models.runtime.torch_runner import TorchRunner
from asymyolo.models.summary import gflops, parameter_count
from asymyolo.models.weights.file_lookup import run_options
from asymyolo.models.weights.model_loader import load_model
from asymyolo.training.run_folder import Row, read_results
from asymyolo.utils.datasets.fingerprints import compute_file_digests
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.store import ImageStore
from asymyolo.utils.detections import Detections
from asymyolo.utils.errors import UserError
from asymyolo.utils.general import NMS
from asymyolo.utils.io import cache
from asymyolo.utils.io.images import read_image
from asymyolo.utils.io.output_folder import OutputFolder
from asymyolo.utils.metrics.matching import RANGES, Matches, match
from asymyolo.utils.metrics.precision import coco_ap, mean_ap, score
from asymyolo.validation.coco_results import AsSaved
from asymyolo.validation.evaluator import Evaluator, require_same_classes, scoring_cap, scoring_nms

TIMED_IMAGES, TIMED_ROUNDS = 8, 5
NOT_PREDICTING = ("asymyolo.comparison", "asymyolo.training", "asymyolo.utils.pictures")


@dataclass
class Measured:
    name: str
    ap: np.ndarray  # (ranges, runs, 1 + blocks), as `statistics` wants it for each range
    figures: dict[str, np.ndarray]  # AP50, P and R, each by run
    pretrained: float  # the share of its parameters that started from weights; NaN if its run does not say
    by_class: np.ndarray
    mistakes: np.ndarray  # for each image, its missed and false boxes, as a mean over the runs
    detections: list[Detections]  # of the first run
    histories: list[list[Row]]
    parameters: float = np.nan
    gflops: float = np.nan
    milliseconds: float = np.nan

    def by_run(self) -> dict[str, np.ndarray]:
        """Every figure of accuracy."""
        return {"AP": self.ap[0, :, 0], **self.figures, **dict(zip(RANGES[1:], self.ap[1:, :, 0]))}


def _mistakes(matches: Matches) -> np.ndarray:
    """For each image, its false boxes and the labels that were missed."""
    sure = matches.scores > DETECTION_NMS.conf
    right, wrong = (np.bincount(matches.owners[sure & kind], minlength=matches.images) for kind in matches.outcomes())
    labels = np.bincount(matches.label_owners[matches.label_in_range[:, 0]], minlength=matches.images)
    return wrong + labels - right


class Scorer:
    """Runs every model on one split in one way: at `imgsz`, or with None each at its own size."""

    def __init__(
        self, split: Split, imgsz: int | None, device: str, folder: OutputFolder, single_cls: bool = False
    ) -> None:
        self.split, self.imgsz, self.device, self.single_cls = split, imgsz, device, single_cls
        self.folder, self.nms = folder, scoring_nms(split, single_cls)
        code = (compute_package_digests(NOT_PREDICTING), compute_user_digests(()))
        self.key = cache.digest(split.digest(), compute_file_digests(split), imgsz, self.nms, code)

    def _predictor(self, weights: Path, usual: NMS, alone: bool = False) -> Predictor:
        settings = Settings(size=[self.imgsz] if self.imgsz else None, max_det=usual.max_det)
        return Predictor(Ensemble([open_runner(weights, self.device, alone=alone)]), settings, usual)

    def _detect(self, weights: Path) -> list[Detections]:
        predictor = self._predictor(weights, self.nms)
        try:
            if not self.single_cls:
                require_same_classes(predictor, self.split)
        except UserError as error:
            raise UserError(f"{weights}: {error}") from error
        found = Evaluator(ImageStore(self.split, max(predictor.shape))).detect(predictor)
        if len(found) < len(self.split):
            raise UserError("models must be compared on the same images; mend or remove those named above")
        return [found[index] for index in range(len(self.split))]

    def _predictions(self, weights: Path) -> list[Detections]:
        name = f"predictions/{cache.digest(self.key, cache.file_digest(weights))[:16]}.npz"
        if not (self.folder.path / name).exists():
            detections, content = self._detect(weights), io.BytesIO()
            np.savez(content, rows=Detections.concatenate(detections).to_rows(), counts=list(map(len, detections)))
            self.folder.write(name, content.getbuffer(), durable=True)
        with np.load(self.folder.path / name) as saved:
            return list(map(Detections.from_rows, np.split(saved["rows"], np.cumsum(saved["counts"])[:-1])))

    def measure(self, entry: Entry) -> Measured:
        blocks, cap = image_blocks(len(self.split)), scoring_cap(self.split, self.nms.max_det)
        figures, whole, mistakes, overall = [], [], [], []
        for weights in entry.weights[::-1]:
            detections = self._predictions(weights)
            matches = match(self.split, AsSaved(detections), "coco", cap)
            ap = coco_ap(matches, len(self.split.names), blocks)
            figures.append(mean_ap(ap).T)
            whole.append(ap[0, 0].copy())
            mistakes.append(_mistakes(matches))
            overall.append(score(matches, len(self.split.names), breakdown=False).overall())
        results = [weights.absolute().parent.parent / "results.csv" for weights in entry.weights]
        histories = [
            read_results(p) for p, w in zip(results, entry.weights) if w.parent.name == "weights" and p.exists()
        ]
        precision, recall, ap50, _ = np.array(overall[::-1]).T
        return Measured(
            name=entry.name,
            ap=np.stack(figures[::-1], 1),
            figures={"AP50": ap50, "P": precision, "R": recall},
            pretrained=float(run_options(entry.weights[0]).get("pretrained_share", "nan")),
            by_class=np.mean(whole, axis=0).mean(1),
            mistakes=np.mean(mistakes, 0),
            detections=detections,
            histories=histories,
        )

    def _latencies(self, weights: Sequence[Path]) -> list[float]:
        """The models take turns, so that a busy moment falls on all of them. An image counts at its fastest."""
        predictors = [self._predictor(path, NMS(), alone=True) for path in weights]
        if any(isinstance(predictor.models.runners[0], TorchRunner) for predictor in predictors):
            for index, path in enumerate(weights):  # one checkpoint did not convert, so none may run in ONNX Runtime
                if not format_of(path) and not isinstance(predictors[index].models.runners[0], TorchRunner):
                    models = Ensemble([TorchRunner(load_model(path), self.device)])
                    predictors[index] = Predictor(models, predictors[index].settings, NMS())
        images = [read_image(path) for path in self.split.paths[:TIMED_IMAGES]]
        seconds = np.empty((TIMED_ROUNDS, len(images), len(predictors)))
        for place in np.ndindex(seconds.shape):
            start = time.perf_counter()
            predictors[place[2]]([images[place[1]]])
            seconds[place] = time.perf_counter() - start
        return list(1000 * seconds.min(0).mean(0))

    def add_costs(self, entries: Sequence[Entry], models: Sequence[Measured]) -> None:
        weights = [entry.weights[0] for entry in entries]
        key = cache.digest(self.key, self.device, list(map(cache.file_digest, weights)))
        name = f"predictions/costs-{key[:16]}.json"
        if not (path := self.folder.path / name).exists():
            networks = (None if format_of(file) else load_model(file) for file in weights)
            sizes = [
                (parameter_count(net), gflops(net, self.imgsz or net.imgsz or USUAL_SIZE)) if net else (np.nan, np.nan)
                for net in networks
            ]
            self.folder.write(name, json.dumps([(*size, ms) for size, ms in zip(sizes, self._latencies(weights))]))
        for model, costs in zip(models, json.loads(path.read_text())):
            model.parameters, model.gflops, model.milliseconds = costs
