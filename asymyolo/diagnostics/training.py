"""Checks that a device trains, and that CUDA graphs work on it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from asymyolo.demo import scene
from asymyolo.flags import CheckOptions, TrainOptions
from asymyolo.models.runtime.cuda_detector import EAGER_CALLS
from asymyolo.models.runtime.torch_runner import TorchRunner
from asymyolo.models.yolo import Model
from asymyolo.training.distributed import join_group
from asymyolo.training.start import start_run
from asymyolo.training.trainer import Trainer
from asymyolo.training.workflow import load_data
from asymyolo.utils.errors import UserError
from asymyolo.utils.general import NMS

SHORT_TRAINING_SIZE, GRAPH_CHECK_SIZE = 160, 64
GRAPH_CHECK_IMAGES = 16
MIN_MAP50 = 0.8  # after the default number of epochs
LOSS_TOLERANCE = 0.05  # relative; 16-bit training from scratch amplifies rounding differences


@contextlib.contextmanager
def open_trainer(device: str, data: Path, max_images: int | None = None, **settings: object) -> Iterator[Trainer]:
    """Yield a trainer that starts from scratch and saves nothing."""
    options = TrainOptions.from_values(
        {"cfg": "yolov5n.yaml", "weights": "", "data": data, "device": device, **settings}
    )
    with join_group(options) as group:
        splits = [split.select(range(len(split))[:max_images]) for split in load_data(options, group, "")[1]]
        yield Trainer(options, *start_run(options, splits[0], group.device, None), splits, group, None)


def check_short_training(options: CheckOptions, data: Path) -> str:
    imgsz = min(SHORT_TRAINING_SIZE, options.imgsz)
    with open_trainer(options.device, data, imgsz=imgsz, epochs=options.epochs, noval=True) as trainer:
        map50 = trainer.run().scores.overall()[2]
    line = f"mAP50 {map50:.2f} after {options.epochs} epochs from scratch, in {trainer.step.precision or torch.float32}"
    if "epochs" not in options.given and not map50 >= MIN_MAP50:
        raise UserError(f"{line}; expected {MIN_MAP50}")
    return line


def check_graph_step(device: str, data: Path, **settings: object) -> str:
    """Compare the mean loss of a short epoch as CUDA graphs with that of eager execution."""
    settings = {"imgsz": GRAPH_CHECK_SIZE, "batch_size": 8, **settings}
    with open_trainer(device, data, GRAPH_CHECK_IMAGES, **settings, no_cuda_graphs=True) as trainer:
        expected = sum(trainer.train_epoch(0).values())
    with open_trainer(device, data, GRAPH_CHECK_IMAGES, **settings) as trainer:
        actual = sum(trainer.train_epoch(0).values())
    assert trainer.step.graphs
    if trainer.step.graphs.rejection_reason:
        raise UserError(trainer.step.graphs.rejection_reason)
    line = f"loss {actual:.4f}, against {expected:.4f} eagerly"
    if not abs(actual - expected) <= LOSS_TOLERANCE * expected:
        raise UserError(line)
    return line


def check_eager_fallback(device: str, data: Path) -> str:
    """Train a model whose forward pass synchronizes, which no graph can capture."""

    def synchronize(module: object, inputs: object, output: Tensor) -> None:
        output.sum().item()

    with open_trainer(device, data, GRAPH_CHECK_IMAGES, imgsz=GRAPH_CHECK_SIZE) as trainer:
        trainer.model.model[0].register_forward_hook(synchronize)
        loss = sum(trainer.train_epoch(0).values())
    if trainer.step.uses_graphs:
        raise UserError("the step was captured despite its synchronization")
    return f"it trains eagerly, with a loss of {loss:.4f}"


def check_graph_inference(device: torch.device) -> str:
    """Compare replayed detections with eager ones, on images that the capture has not seen."""
    torch.manual_seed(0)
    runner = TorchRunner(Model("yolov5n.yaml", nc=3), str(device))
    nms = NMS(conf=0.0001, max_det=20)
    first, second = ([scene(np.random.default_rng(seed), GRAPH_CHECK_SIZE)[0]] for seed in range(2))
    (expected,) = runner.detections(first, nms, None)
    for _ in range(EAGER_CALLS):
        runner.detections(second, nms, None)
    (actual,) = runner.detections(first, nms, None)
    if not runner.detector.graph_count:
        raise UserError("no graph was captured")
    if len(actual) != len(expected) or not np.allclose(actual.to_rows(), expected.to_rows(), rtol=1e-6):
        raise UserError("the detections differ from the eager ones")
    return f"{len(actual)} boxes, equal to the eager ones"
