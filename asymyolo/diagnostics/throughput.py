"""Measurements of a device's training and validation throughput."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import profiler

from asymyolo.diagnostics.training import open_trainer
from asymyolo.flags import CheckOptions
from asymyolo.inference.predictor import Predictor
from asymyolo.inference.settings import Settings
from asymyolo.models.runtime.ensemble import Ensemble
from asymyolo.models.runtime.torch_runner import TorchRunner
from asymyolo.models.yolo import Model
from asymyolo.utils.datasets.scan import load_splits
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.datasets.store import ImageStore
from asymyolo.utils.torch_utils import select_device
from asymyolo.validation.evaluator import Evaluator, scoring_nms


def _measure_throughput(work: Callable[[], object], image_count: int, device: torch.device) -> str:
    """Run `work` three times: to warm up, timed, and in the profiler, which slows the host."""
    work()
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    line = f"{image_count / seconds:.0f} images/s"
    if device.type != "cuda":
        return line
    with profiler.profile(activities=profiler.supported_activities()) as profile:
        work()
    kernels = (event for event in profile.events() or () if event.device_type.name == "CUDA")
    busy_seconds = sum(event.device_time_total for event in kernels if not event.is_user_annotation) / 1e6
    return f"{line}; GPU utilization {f'{busy_seconds / seconds:.0%}' if busy_seconds else 'unknown'}"


def measure_training(options: CheckOptions, data: Path) -> str:
    with open_trainer(options.device, data, imgsz=options.imgsz) as trainer:
        line = _measure_throughput(partial(trainer.train_epoch, 0), trainer.plan.images, trainer.group.device)
    return f"{line} (batch {trainer.plan.batch_size}, {'CUDA graph' if trainer.step.uses_graphs else 'eager'})"


def measure_validation(options: CheckOptions, data: Path) -> str:
    """Use an untrained model with 80 classes, which is the most work for NMS."""
    device = select_device(options.device)
    (split,) = load_splits(DataSpec(data), ["train"])
    torch.backends.cudnn.benchmark = False  # as in val.py; training has turned it on
    models = Ensemble([TorchRunner(Model("yolov5n.yaml"), str(device), half=True)])
    predictor = Predictor(models, Settings(size=[options.imgsz]), scoring_nms(split))
    evaluator = Evaluator(ImageStore(split, options.imgsz))
    return _measure_throughput(partial(evaluator.detect, predictor), len(split), device)
