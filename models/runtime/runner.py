"""The one interface over every runtime that can execute a model."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeAlias

import cv2
import numpy as np

from asymyolo.models.runtime.deferred_head import DeferredHead
from asymyolo.models.runtime.model_info import ModelInfo
from asymyolo.utils.arrays import AnyArray
from asymyolo.utils.detections import Detections
from asymyolo.utils.errors import UserError
from asymyolo.utils.general import NMS, Candidates
from asymyolo.utils.parallel import cores

if TYPE_CHECKING:
    from torch import Tensor

MAX_WORKERS = 8
USUAL_SIZE = 640  # for a model whose own is unknown
Outputs = list[Any]  # NumPy arrays, or tensors from a runner that keeps them on its device
InputBatch: TypeAlias = "Sequence[np.ndarray] | Tensor"  # BGR images of one size, or the result of `Runner.upload`
Observer = Callable[[Outputs], None]  # is shown a batch's raw outputs


def to_planes(images: Sequence[np.ndarray]) -> np.ndarray:
    """BGR bytes (H, W, 3) of one size to the network's input: RGB (B, 3, H, W) from 0 to 1."""
    batch = np.empty((len(images), images[0].shape[2], *images[0].shape[:2]), np.float32)
    for image, planes in zip(images, batch):
        for channel, plane in zip(cv2.split(image)[::-1], planes):
            np.divide(channel, np.float32(255), out=plane)
    return batch


class Runner(ABC):
    info: ModelInfo
    device = "cpu"
    takes_tensors = False  # whether `run` takes torch tensors as well as arrays
    shape: tuple[int, int] | None = None  # the input's height and width, if the file fixes them
    batch: int | None = None  # likewise
    channels = 3
    workers = 1  # how many threads should call it at once
    batches_well = False  # whether one call on many images beats many calls on one
    suppresses = False  # whether it can do NMS on its device
    alone = False  # set when calls come one at a time, so that each should use every core
    turn: AbstractContextManager[object] = contextlib.nullcontext()  # held by the thread whose batch is on the device

    @abstractmethod
    def run(self, planes: AnyArray) -> Outputs:
        """The graph's outputs for its input."""

    def prepare(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """The input for BGR images of one size."""
        return to_planes(self.convert_channels(images))

    def convert_channels(self, images: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Return BGR `images` as grey (H, W, 1) if the model has one input channel."""
        if self.channels != 1:
            return images
        return [cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[..., None] for image in images]

    def forward(self, images: Sequence[np.ndarray]) -> Outputs:
        """The graph's outputs for BGR images of one size, however many."""
        planes = self.prepare(images)
        if self.batch in (None, len(images)):
            return self.run(planes)
        assert self.batch
        padded = np.concatenate([planes, np.zeros((-len(planes) % self.batch, *planes.shape[1:]), planes.dtype)])
        parts = [self.run(part) for part in np.split(padded, len(padded) // self.batch)]
        return [np.concatenate(outputs)[: len(images)] for outputs in zip(*parts)]

    def shared(self) -> "Runner":
        """The same model, for calls that come side by side and so should each use their share of the cores."""
        twin = copy.copy(self)
        twin.alone = False
        return twin

    @property
    def threads(self) -> int:
        """How many cores one call should use."""
        return cores() if self.alone else cores() // self.workers

    def group_size(self, most: int) -> int:
        """How many images one call should get."""
        return self.batch or (most if self.batches_well else 1)

    @property
    def min_side(self) -> int:
        return self.info.layout.min_side if self.info.layout else self.info.stride

    @property
    def gives_keypoints(self) -> bool:
        return self.info.kind in ("raw", "deferred") and self.info.layout is not None and self.info.layout.has_keypoints

    def upload(self, images: InputBatch) -> InputBatch:
        """Return `images` on the device of a runner that `suppresses`. It needs no `turn`."""
        return images

    def detections(self, images: InputBatch, nms: NMS, observe: Observer | None) -> list[Detections]:
        """All the way through NMS, for a runner that `suppresses`."""
        raise TypeError(f"{type(self).__name__} leaves NMS to the host")

    def candidates(self, outputs: Outputs, shape: Sequence[int], conf: float) -> list[Candidates]:
        """Each image's predictions above `conf`, from the outputs for inputs of (height, width)."""
        layout = self.info.layout
        if layout and self.info.kind == "raw":
            return layout.candidates(outputs, conf)
        if layout and self.info.kind == "deferred":
            return DeferredHead(layout, outputs).candidates(conf)
        if self.info.kind in ("nms", "end2end"):
            each = (Detections.from_rows(rows).above(0) for rows in outputs[0])  # the rest is padding
            return [Candidates.from_detections(found, len(self.info.names)) for found in each]
        families = layout.table_at(*shape[:2]).family if layout else None
        return [Candidates.from_rows(rows, conf, families) for rows in self.decoded_rows(outputs[0])]

    def has_prediction_columns(self, output: np.ndarray) -> bool:
        """Return whether `output` is ultralytics' (B, 4 + nc, N). Without metadata, N is the longer axis."""
        nc = len(self.info.names)
        if self.info.kind != "decoded":
            return self.info.kind == "columns"
        return output.shape[1] == 4 + nc != output.shape[2] - 1 if nc else output.shape[1] < output.shape[2]

    def decoded_rows(self, output: np.ndarray) -> np.ndarray:
        """An output that is decoded, but has not been through NMS, as YOLOv5's (B, N, 5 + nc)."""
        nc, shape = len(self.info.names), output.shape
        if output.ndim == 3:
            if self.has_prediction_columns(output):
                output = np.insert(output, 4, 1, axis=1).transpose(0, 2, 1)
            if output.shape[2] == 5 + nc or (not nc and output.shape[2] > 5):
                return output
        raise UserError(f"this export gives {shape}, which is no YOLO detector's output")

    def _fix_input(self, dimensions: Sequence[object]) -> None:
        batch, channels, height, width = (side if isinstance(side, int) and side > 0 else None for side in dimensions)
        self.channels = channels or 3
        self.batch, self.shape = batch, (height, width) if height and width else None
