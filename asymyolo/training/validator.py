"""Validation during training, sharded over the processes."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from asymyolo.flags import TrainOptions
from asymyolo.inference.predictor import Predictor
from asymyolo.inference.settings import Settings
from asymyolo.models.runtime.ensemble import Ensemble
from asymyolo.models.runtime.runner import Outputs
from asymyolo.models.runtime.torch_runner import ModuleRunner, TorchRunner
from asymyolo.models.yolo import Model
from asymyolo.training.distributed import ProcessGroup
from asymyolo.training.start import Plan
from asymyolo.utils.assign import Targets
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.store import ImageStore, fitted_shapes
from asymyolo.utils.detections import Detections
from asymyolo.utils.loss import DetectionLoss
from asymyolo.utils.metrics.precision import Scores
from asymyolo.utils.torch_utils import RESIDENT_VALIDATION_FRACTION, get_memory_budget
from asymyolo.validation.evaluator import Evaluator, score_detections, scoring_nms

MAX_GPU_BATCH_SIZE = 32
MIN_CPU_BATCH_SIZE = 8
MAX_BYTES_PER_PIXEL = 1500  # a generous bound for the largest models: an eager float32 pass, its NMS and its graph


class Validation(NamedTuple):
    store: ImageStore  # the images that could be read
    detections: list[Detections]
    scores: Scores
    losses: dict[str, float]


class Validator:
    """On a CUDA device it keeps its letterboxed images and its graphs there, and runs the model in place."""

    def __init__(
        self, split: Split, options: TrainOptions, plan: Plan, loss: DetectionLoss, group: ProcessGroup
    ) -> None:
        self.loss = loss
        self.group = group
        self._batch_size = plan.batch_size
        self._imgsz = plan.imgsz
        cache = {None: "auto", "val": "ram"}.get(options.cache, options.cache or "")
        is_resident = False
        if group.device.type == "cuda" and cache != "none" and not plan.tile:
            padded_bytes = 3 * (fitted_shapes(split.shapes, plan.imgsz) + loss.layout.stride).prod(1).sum()
            is_resident = padded_bytes / group.size <= get_memory_budget(group.device, RESIDENT_VALIDATION_FRACTION)
        store = ImageStore(split, plan.imgsz, "none" if is_resident else cache)
        self.evaluator = Evaluator(store, metric=options.metric, keeps_uploads=is_resident)
        self.nms = scoring_nms(split)
        self.settings = Settings(size=[plan.imgsz], max_det=self.nms.max_det)
        self._cuda_runner: ModuleRunner | None = None

    def score(self, store: ImageStore, detections: Sequence[Detections], breakdown: bool) -> Scores:
        return score_detections(store.split, detections, self.evaluator.metric, self.nms.max_det, breakdown)

    def _choose_batch_size(self, use_graphs: bool) -> int:
        if self.group.device.type == "cpu":
            return max(self._batch_size, MIN_CPU_BATCH_SIZE)
        # The step may fill the device. A float32 batch of a quarter of its size needs less, even with frozen layers.
        safe_size = max(self._batch_size // self.group.size // 4, 1)
        if not use_graphs:
            return safe_size
        torch.cuda.empty_cache()
        fitting_size = torch.cuda.mem_get_info(self.group.device)[0] // (MAX_BYTES_PER_PIXEL * self._imgsz**2)
        return max(safe_size, min(self._batch_size, MAX_GPU_BATCH_SIZE, fitting_size))

    def _get_runner(self, model: Model, use_graphs: bool) -> ModuleRunner:
        if not next(model.parameters()).is_cuda:
            return TorchRunner(copy.deepcopy(model), str(self.group.device), use_graphs=False)
        if self._cuda_runner is None or self._cuda_runner.model is not model:
            self._cuda_runner = ModuleRunner(model, use_graphs)
        return self._cuda_runner

    def __call__(self, model: Model, use_graphs: bool = False) -> Validation:
        """`model` is in evaluation mode. `use_graphs` is for a run whose step leaves enough memory for graphs."""
        group, evaluator = self.group, self.evaluator
        predictor = Predictor(Ensemble([self._get_runner(model, use_graphs)]), self.settings, self.nms)
        evaluator.at_once = predictor.tiles_at_once = evaluator.at_once or self._choose_batch_size(use_graphs)
        torch.backends.cudnn.benchmark = False  # tuning every validation shape would take longer than it saves
        batch_losses = []  # they stay on the device until the end

        def add_loss(head_outputs: Outputs, targets: Targets) -> None:
            with torch.inference_mode():
                terms = self.loss(model.layout.grids(head_outputs), targets)
                batch_losses.append(torch.stack(list(terms.values())) * len(head_outputs[0]))

        shard = evaluator.detect(predictor, evaluator.groups(predictor)[group.rank :: group.size], add_loss)
        shards = group.gather((shard, torch.stack(batch_losses).tolist() if batch_losses else []))
        by_image = {index: detections for part, _ in shards for index, detections in part.items()}
        store, detections = evaluator.complete(by_image)
        # Tiles give no loss: an image's labels are not cut up for them.
        losses = sum((terms for _, part in shards for terms in part), np.zeros(len(self.loss.names))) / len(by_image)
        scores = self.score(store, detections, breakdown=False)
        return Validation(store, detections, scores, dict(zip(self.loss.names, losses.tolist())))
