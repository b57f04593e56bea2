"""Streams, events and graphs for the mock CUDA device in fake_cuda.py.

A capture records every device operation with its arguments, and leaves no effect behind: as on a GPU, the tensors that
it creates hold garbage (here NaN) until the first replay. A replay executes the recorded operations on the recorded
memory, and none of the Python code that issued them.
"""

import collections
import contextlib
import itertools
import threading
import weakref

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

local = threading.local()
counts = collections.Counter()  # of operations, synchronizations, uploads, captures and replays
wrapper_counts = collections.Counter()  # by storage key: the live device tensors that use the storage
operation_hooks = []  # called with each executed operation and its result
settings = {"executes_replays": True}  # False leaves only the host's work, for timing it
generator = torch.Generator()  # the device's
_pool_ids = itertools.count(1)
_last_replayed = {}  # by pool


def get_storage_key(tensor):
    return tensor.untyped_storage()._cdata


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def execute(func, args, kwargs):
    """Run a device operation on host tensors."""
    if torch.Tag.nondeterministic_seeded in func.tags:
        with torch.random.fork_rng([]):
            torch.set_rng_state(generator.get_state())
            result = func(*args, **kwargs)
            generator.set_state(torch.get_rng_state())
    else:
        result = func(*args, **kwargs)
    for hook in operation_hooks:
        hook(func, result)
    return result


def get_capturing_graph():
    return getattr(local, "graph", None)


def forbid_during_capture(action):
    if graph := get_capturing_graph():
        graph.is_invalidated = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({action})")


class Stream:
    def __init__(self, *_):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        forbid_during_capture("stream synchronization")


DEFAULT_STREAM = Stream()


def get_current_stream(*_):
    return getattr(local, "stream", DEFAULT_STREAM)


@contextlib.contextmanager
def use_stream(stream):
    previous = get_current_stream()
    local.stream = stream
    try:
        yield
    finally:
        local.stream = previous


class Event:
    """Its clock is the host's work: a hundredth of a millisecond per issued operation."""

    def __init__(self, **_):
        self.milliseconds = None

    def record(self):
        self.milliseconds = counts["ops"] / 100

    def synchronize(self):
        forbid_during_capture("event synchronization")

    def elapsed_time(self, end):
        return end.milliseconds - self.milliseconds


def create_pool_handle():
    return 0, next(_pool_ids)


def _view_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def _list_written_arguments(func, args, kwargs):
    if "batch_norm" in func.name():  # its schema does not declare that it updates the running statistics
        return [tensor for tensor in list_tensors(args) if tensor.ndim == 1]
    values = {**dict(zip((argument.name for argument in func._schema.arguments), args)), **kwargs}
    written = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    return list_tensors([values.get(name) for name in written])


class CUDAGraph:
    def __init__(self):
        self.is_invalidated = False
        self._operations = []
        self._created = {}  # the storages that the capture allocated, by key
        self._external = set()  # the keys of the other device storages that it uses
        self._backups = {}

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if get_current_stream() is DEFAULT_STREAM:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        forbid_during_capture("a nested capture")
        self._pool = pool or create_pool_handle()
        self._rng_state = generator.get_state()
        local.graph = self

    def pool(self):
        return self._pool

    def run_and_record(self, func, args, kwargs):
        """Execute an operation on host tensors, so that its results have shapes, and record it."""
        keys = set(map(get_storage_key, list_tensors((args, kwargs))))
        self._external |= {key for key in keys if key in wrapper_counts and key not in self._created}
        for tensor in _list_written_arguments(func, args, kwargs):
            if (key := get_storage_key(tensor)) not in self._created and key not in self._backups:
                self._backups[key] = (tensor.untyped_storage(), _view_bytes(tensor.untyped_storage()).clone())
        result = execute(func, args, kwargs)
        outputs = {index: t for index, t in enumerate(list_tensors(result)) if get_storage_key(t) not in keys}
        self._created |= {get_storage_key(tensor): tensor.untyped_storage() for tensor in outputs.values()}

        def freeze_host_scalar(value):  # a kernel receives it by value
            is_host_scalar = isinstance(value, torch.Tensor) and not value.ndim
            return value.clone() if is_host_scalar and get_storage_key(value) not in wrapper_counts else value

        if outputs or not func.is_view:
            self._operations.append((func, *tree_map(freeze_host_scalar, (args, kwargs)), outputs))
        return result

    def _invalidate_outputs(self):
        for key, storage in self._created.items():
            if key in wrapper_counts:
                _view_bytes(storage).fill_(255)  # NaN in every float type

    def capture_end(self):
        local.graph = None
        with _disable_current_modes():
            for storage, content in self._backups.values():
                _view_bytes(storage).copy_(content)
            self._backups.clear()
            self._invalidate_outputs()
            generator.set_state(self._rng_state)
        if self.is_invalidated:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        counts["captures"] += 1

    def replay(self):
        forbid_during_capture("a replay")
        counts.update(["ops", "replays"])
        if not settings["executes_replays"]:
            self._operations.clear()  # frees the memory of the intermediate results
            self._created.clear()
            return
        if not self._external <= wrapper_counts.keys():
            raise RuntimeError("CUDA error: the graph uses memory that has been freed")
        with _disable_current_modes(), torch.inference_mode(), torch.autocast("cpu", enabled=False):
            if (previous := _last_replayed.get(self._pool, lambda: None)()) not in (None, self):
                previous._invalidate_outputs()  # graphs of one pool may share any of their memory
            _last_replayed[self._pool] = weakref.ref(self)
            for func, args, kwargs, outputs in self._operations:
                result = execute(func, args, kwargs)
                results = list_tensors(result) if outputs else []
                for index, output in outputs.items():
                    output.copy_(results[index])
