"""What a format's writer is given."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from asymyolo.models.runtime.formats import Precision
from asymyolo.models.runtime.graphs import RawGraph
from asymyolo.models.runtime.runner import to_planes


@dataclass(frozen=True)
class ExportJob:
    graph: RawGraph
    example: Tensor  # an input of the size to trace at
    stem: str
    opset: int
    precision: Precision = "fp32"
    dynamic: bool = False
    simplify: bool = False
    unsigned: bool = False  # for int8 ONNX
    calibration: Sequence[np.ndarray] = ()  # for int8: BGR images at the input's size

    def traced(self) -> tuple[RawGraph, Tensor]:
        """The graph and its input, in the precision to export."""
        if self.precision == "fp16":
            return copy.deepcopy(self.graph).half(), self.example.half()
        return self.graph, self.example

    def calibration_inputs(self, form: Callable[[np.ndarray], Any] = np.asarray) -> "_Inputs":
        """Each as the graph's (B, 3, H, W), and then in the `form` that a quantiser wants."""
        return _Inputs(self.calibration, lambda image: form(to_planes([image] * len(self.example))))


@dataclass(frozen=True)
class _Inputs:
    """Quantisers go through their inputs several times. These are made anew each time, to spare memory."""

    images: Sequence[np.ndarray]
    prepare: Callable[[np.ndarray], Any]

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[Any]:
        return map(self.prepare, self.images)
