"""From images to detections on a CUDA device. An input shape that recurs is replayed as a CUDA graph."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from asymyolo.models.runtime.device_detections import DevicePostprocessor, FirstAttempt
from asymyolo.models.runtime.runner import Observer
from asymyolo.models.yolo import Model
from asymyolo.utils.cuda_graphs import GraphPool, use_side_stream
from asymyolo.utils.detections import Detections
from asymyolo.utils.errors import first_line, log
from asymyolo.utils.general import NMS
from asymyolo.utils.torch_utils import get_memory_budget, images_to_tensor

T = TypeVar("T")
EAGER_CALLS = 2  # with one key, before its capture, which costs about as much as five of them
MAX_GRAPHS = 64
MAX_TRACKED_KEYS = 1000
RETAINED_FRACTION = 0.05  # of the GPU's memory, for the inputs and outputs of all graphs


class _Result(NamedTuple):
    postprocessor: DevicePostprocessor
    attempt: FirstAttempt
    head_outputs: list[Tensor]  # empty unless they are observed


class _Graph(NamedTuple):
    cuda_graph: torch.cuda.CUDAGraph
    images: Tensor
    result: _Result


class CudaDetector:
    """Only `upload` may be called by several threads at once. Graphs follow in-place changes to the model's weights."""

    def __init__(self, model: Model, use_graphs: bool) -> None:
        self.model = model
        self.use_graphs = use_graphs
        weight = next(model.parameters())
        self._device = weight.device
        self._dtype = weight.dtype
        self._pool = GraphPool(self._device)
        self._graphs: dict[Hashable, _Graph] = {}
        self._call_counts: Counter[Hashable] = Counter()
        self._retained_bytes = 0
        # cuDNN caches its execution plans per thread, and building those of one input shape takes a long time.
        self._network_thread = ThreadPoolExecutor(1)

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def upload(self, images: Sequence[np.ndarray]) -> Tensor:
        """Start copying BGR `images` of one size to the device, as (B, H, W, 3) bytes."""
        with torch.cuda.device(self._device):
            staging = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=True)
            np.stack(images, out=staging.numpy())
            return staging.to(self._device, non_blocking=True)

    @torch.inference_mode()
    def detect(self, images: Tensor, nms: NMS, observe: Observer | None) -> tuple[list[Detections], bool]:
        """Return the detections of uploaded `images`, and whether the network's outputs were finite."""
        keeps_outputs = observe is not None
        key = (images.shape, repr(nms), keeps_outputs)
        with torch.cuda.device(self._device):
            if graph := self._graphs.get(key):
                graph.images.copy_(images)
                graph.cuda_graph.replay()
                result = graph.result
            else:
                result = self._call_on_network_thread(lambda: self._run_or_capture(key, images, nms, keeps_outputs))
            if observe:
                observe(result.head_outputs)
            return result.postprocessor.finish(result.attempt)

    def _call_on_network_thread(self, function: Callable[[], T]) -> T:
        stream = torch.cuda.current_stream(self._device)

        def call() -> T:
            with torch.inference_mode(), torch.cuda.device(self._device), torch.cuda.stream(stream):
                return function()

        try:
            future = self._network_thread.submit(call)
        except RuntimeError:  # the main thread has ended, and the caller is a thread that outlives it
            return call()
        return future.result()

    def _compute(self, images: Tensor, postprocessor: DevicePostprocessor, keeps_outputs: bool) -> _Result:
        head_outputs = self.model.blocks(images_to_tensor(images, self._device).to(self._dtype))
        return _Result(postprocessor, postprocessor.start(head_outputs), head_outputs if keeps_outputs else [])

    def _should_capture(self, key: Hashable) -> bool:
        if len(self._call_counts) > MAX_TRACKED_KEYS:
            self._call_counts.clear()
        self._call_counts[key] += 1
        return (
            self.use_graphs
            and self._call_counts[key] > EAGER_CALLS
            and len(self._graphs) < MAX_GRAPHS
            and self._retained_bytes < get_memory_budget(self._device, RETAINED_FRACTION)
        )

    def _run_or_capture(self, key: Hashable, images: Tensor, nms: NMS, keeps_outputs: bool) -> _Result:
        layout = self.model.layout
        postprocessor = DevicePostprocessor(layout, layout.table_at(*images.shape[1:3]), nms, self._device)
        if not self._should_capture(key):
            return self._compute(images, postprocessor, keeps_outputs)
        with use_side_stream(self._device):
            eager = self._compute(images, postprocessor, keeps_outputs)
        try:
            self._capture(key, images.clone(), eager, keeps_outputs)
        except RuntimeError as error:
            log.info(f"Inference runs eagerly, without CUDA graphs: {first_line(error)}")
            self.use_graphs = False
            self._graphs.clear()
        return eager

    def _capture(self, key: Hashable, images: Tensor, eager: _Result, keeps_outputs: bool) -> None:
        cuda_graph, result = self._pool.capture(lambda: self._compute(images, eager.postprocessor, keeps_outputs))
        cuda_graph.replay()
        if not torch.allclose(result.attempt.checksum, eager.attempt.checksum, equal_nan=True):
            raise RuntimeError("a replay and an eager pass give different outputs")
        self._graphs[key] = _Graph(cuda_graph, images, result)
        self._retained_bytes += sum(tensor.nbytes for tensor in (images, *result.attempt, *result.head_outputs))
