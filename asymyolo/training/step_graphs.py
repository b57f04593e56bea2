"""Running a training step's computations as CUDA graphs, each of which is first verified against eager execution."""

import pickle
import random
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asymyolo.utils.cuda_graphs import GraphPool, measure_milliseconds, use_side_stream
from asymyolo.utils.errors import first_line, log
from asymyolo.utils.step_inputs import DeviceInputs, HostInputs, StaticInputs, upload_inputs

OUTPUT_TOLERANCE = 2e-3  # relative, for each loss term
STATE_TOLERANCE = 0.1  # relative to the norm of the change; 16-bit gradients differ between two eager runs too
MAX_SLOWDOWN = 1.1
MAX_MEMORY_FRACTION = 0.45  # graphs keep their memory, and verifying the next one needs as much again
MAX_POOL_GROWTH = 1.25
TIMED_REPLAYS = 3
MAX_QUEUED_REPLAYS = 8  # each holds pinned memory

Compute = Callable[[DeviceInputs], Tensor]
State = dict[str, list[Tensor]]  # groups of tensors, by their name in the log


class GraphRejectedError(Exception):
    """A graph must not replace eager execution. The message gives the reason."""


class _Graph(NamedTuple):
    cuda_graph: torch.cuda.CUDAGraph
    inputs: StaticInputs
    output: Tensor


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


class _Snapshot:
    """A copy of `state` and of the device's random generator."""

    def __init__(self, state: State, device: torch.device) -> None:
        self._state = {name: [tensor.detach() for tensor in tensors] for name, tensors in state.items() if tensors}
        self._copies = {name: [tensor.clone() for tensor in tensors] for name, tensors in self._state.items()}
        self._device = device
        self._rng_state = torch.cuda.get_rng_state(device)

    def compute_changes(self) -> dict[str, Tensor]:
        return {name: _flatten(tensors).sub_(_flatten(self._copies[name])) for name, tensors in self._state.items()}

    def restore(self) -> None:
        for name, tensors in self._state.items():
            torch._foreach_copy_(tensors, self._copies[name])
        torch.cuda.set_rng_state(self._rng_state, self._device)


def _describe_host_state(model: nn.Module) -> dict[str, object]:
    """Return the host state that a forward pass could change. A replay would leave it unchanged."""
    generators = (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
    state: dict[str, object] = {"a random generator on the host": pickle.dumps(generators)}
    for path, module in model.named_modules():
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
            if isinstance(value, int | float):
                state[f"the attribute {path}.{name}"] = repr(value)
            elif isinstance(value, Tensor):
                state[f"the attribute {path}.{name}"] = id(value)
    return state


class StepGraphs:
    """Once a graph is rejected, none is used for the rest of the run."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.rejection_reason = ""
        self.capture_count = 0
        self._model = model
        self._device = device
        self._pool = GraphPool(device)
        self._pool_bytes = 0
        self._graphs: dict[Hashable, _Graph] = {}
        self._queued_replays: deque[torch.cuda.Event] = deque()

    def clear(self) -> None:
        self._graphs.clear()
        self._pool_bytes = 0

    def replay(
        self, key: Hashable, compute: Compute, inputs: HostInputs, get_state: Callable[[], State]
    ) -> Tensor | None:
        """Return the result of `compute(inputs)` from the graph for `key`, or None if the caller must run it eagerly.

        A graph is captured for a new `key` and when `inputs` exceed its capacity. `get_state` lists the tensors that
        `compute` modifies.
        """
        graph = self._graphs.get(key)
        if not self.rejection_reason and not (graph and graph.inputs.has_capacity_for(inputs)):
            graph = self._try_capture(key, compute, inputs, get_state())
        if graph is None:
            return None
        graph.inputs.load(inputs)
        graph.cuda_graph.replay()
        self._limit_queue()
        return graph.output.clone()

    def _limit_queue(self) -> None:
        event = torch.cuda.Event(blocking=True)
        event.record()
        self._queued_replays.append(event)
        if len(self._queued_replays) > MAX_QUEUED_REPLAYS:
            self._queued_replays.popleft().synchronize()

    def _try_capture(self, key: Hashable, compute: Compute, inputs: HostInputs, state: State) -> _Graph | None:
        previous = self._graphs.get(key)
        snapshot = None
        try:
            snapshot = _Snapshot(state, self._device)
            static_inputs = StaticInputs(inputs, self._device, previous.inputs if previous else None)
            graph = self._capture_verified(compute, inputs, static_inputs, snapshot)
        except Exception as error:  # a user's block can fail in any way; if it also fails eagerly, that is raised
            self.rejection_reason = first_line(error)
            log.info(f"The training step runs eagerly, without a CUDA graph: {self.rejection_reason}")
            self.clear()
            return None
        finally:
            if snapshot:
                snapshot.restore()
        if graph:
            self._graphs[key] = graph
        return graph

    def _capture_verified(
        self, compute: Compute, inputs: HostInputs, static_inputs: StaticInputs, snapshot: _Snapshot
    ) -> _Graph | None:
        """Return None if the eager result is non-finite, since it could not be compared."""
        eager_inputs = upload_inputs(inputs, self._device)  # without padding
        with use_side_stream(self._device):
            compute(eager_inputs)  # selects cuDNN's algorithms
            snapshot.restore()
            torch.cuda.empty_cache()
            idle_bytes = torch.cuda.memory_reserved(self._device)
            available_bytes = torch.cuda.mem_get_info(self._device)[0] + self._pool_bytes
            host_state = _describe_host_state(self._model)
            expected, eager_milliseconds = measure_milliseconds(lambda: compute(eager_inputs))
            step_bytes = torch.cuda.memory_reserved(self._device) - idle_bytes
        for name, value in _describe_host_state(self._model).items():
            if host_state.get(name) != value:
                raise GraphRejectedError(f"the forward pass changes {name}")
        if step_bytes > MAX_MEMORY_FRACTION * available_bytes:
            raise GraphRejectedError(f"a step takes {step_bytes / available_bytes:.0%} of the free GPU memory")
        expected_changes = snapshot.compute_changes()
        if not all(values.isfinite().all() for values in (expected, *expected_changes.values())):
            return None

        if step_bytes > MAX_POOL_GROWTH * self._pool_bytes:
            self.clear()  # a pool cannot merge its blocks, so under --multi-scale it would hold every size's
        snapshot.restore()
        static_inputs.load(inputs)
        try:
            cuda_graph, output = self._pool.capture(lambda: compute(static_inputs.tensors))
        except RuntimeError as error:
            raise GraphRejectedError(f"capture failed ({first_line(error)})") from error
        self._pool_bytes = max(self._pool_bytes, step_bytes)
        snapshot.restore()
        cuda_graph.replay()
        if not torch.allclose(output.float(), expected.float(), rtol=OUTPUT_TOLERANCE):
            raise GraphRejectedError(f"a replay gives {output.tolist()}, and an eager step {expected.tolist()}")
        for name, change in snapshot.compute_changes().items():
            if not (change - expected_changes[name]).norm() <= STATE_TOLERANCE * expected_changes[name].norm():
                raise GraphRejectedError(f"a replay and an eager step give different {name}")

        if not self.capture_count:  # only once, so that a later delay on a shared GPU does not reject all graphs
            milliseconds = min(measure_milliseconds(cuda_graph.replay)[1] for _ in range(TIMED_REPLAYS))
            timings = f"{milliseconds:.1f} ms, against {eager_milliseconds:.1f} ms eagerly"
            if milliseconds > MAX_SLOWDOWN * eager_milliseconds:
                raise GraphRejectedError(f"a replay takes {timings}")
            log.info(f"The training step runs as a CUDA graph: {timings}")
        self.capture_count += 1
        return _Graph(cuda_graph, static_inputs, output)
