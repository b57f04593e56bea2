"""Capturing CUDA graphs, for training and inference alike."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from asymyolo.utils.parallel import no_garbage_collection

T = TypeVar("T")
_side_stream_lock = threading.RLock()  # another thread's work on the stream would end up in the capture
_failed_graphs: list[torch.cuda.CUDAGraph] = []  # never freed, since the pinned allocator may still refer to them


@functools.cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def use_side_stream(device: torch.device) -> Iterator[None]:
    """Run the body on the stream that captures use, in order with the current stream. Warm-up belongs there too."""
    with _side_stream_lock, torch.cuda.device(device):
        current, side = torch.cuda.current_stream(device), _get_side_stream(device)
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            current.wait_stream(side)


@contextlib.contextmanager
def _use_private_blas_workspace() -> Iterator[None]:
    """Make a capture allocate cuBLAS's workspace in its own pool.

    Destroying any graph frees its stream's cached workspace, which the other graphs would otherwise still use.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class GraphPool:
    """Graphs that share their temporary memory. So a replay invalidates the outputs of all the other graphs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def capture(self, function: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """Record `function` without executing its kernels. Its result is valid after each replay of the graph."""
        graph = torch.cuda.CUDAGraph()
        # The garbage collector could destroy another graph, which CUDA forbids during a capture.
        with use_side_stream(self.device), no_garbage_collection(), _use_private_blas_workspace():
            pool = next((other.pool() for other in self._graphs), None) or torch.cuda.graph_pool_handle()
            graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads pin memory meanwhile
            try:
                result = function()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the function's own error names the cause
                    self._end_capture(graph, pool)
                raise
            self._end_capture(graph, pool)
        self._graphs.add(graph)
        return graph, result

    def _end_capture(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # After an invalidated capture, torch 2.11 leaves its allocators and its random generator in capture mode.
            _failed_graphs.append(graph)
            with contextlib.suppress(RuntimeError):  # later versions have ended it, and release the pool themselves
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
                torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
            trivial_graph = torch.cuda.CUDAGraph()
            trivial_graph.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self.device)
            trivial_graph.capture_end()
            raise


def measure_milliseconds(function: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `function`, and the time until the current stream has completed its work."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    result = function()
    end.record()
    end.synchronize()
    return result, start.elapsed_time(end)
