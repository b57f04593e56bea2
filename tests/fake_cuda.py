"""A mock cuda:0. It computes on the CPU, enforces a GPU's rules, and counts.

Call install(7) for a float16 GPU or install(8) for bfloat16, first, in a process of its own: it patches private parts
of torch 2.14. It raises on mixed devices, on .numpy(), on fused optimizer state in the wrong layout, and on whatever a
CUDA graph capture forbids. `counts` has the operations, synchronizations and uploads, `sites` their origins, and
`memory` the allocated bytes. `operation_hooks` takes callbacks, for example to inject a NaN. It does not model time,
cuDNN, NCCL, tracing, or races between streams.
"""

import collections
import contextlib
import sys
import threading
import weakref
from importlib.util import find_spec
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests import fake_cuda_graphs as graphs
from tests.fake_cuda_graphs import counts, wrapper_counts

aten, CUDA = torch.ops.aten, torch.device("cuda", 0)
sites, memory = collections.Counter(), {"now": 0, "peak": 0, "reserved": 0}
operation_hooks = graphs.operation_hooks
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
SYNCHRONIZING = {
    *(aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default, aten.masked_select.default),
    *(aten.allclose.default, aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default),
    *(aten.bincount.default, aten.repeat_interleave.Tensor),
}
_memory_lock = threading.RLock()
_backward = []


def _note(kind):
    counts[kind] += 1
    graphs.forbid_during_capture(kind)
    frame = sys._getframe()
    while frame and (
        "site-packages" in frame.f_code.co_filename or frame.f_code.co_filename.endswith(("fake_cuda.py", "arrays.py"))
    ):
        frame = frame.f_back
    if frame:
        sites[kind, f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"] += 1


def _track_wrapper(key, size, change):
    """Count a storage's bytes as allocated for as long as a device tensor uses it."""
    with _memory_lock:
        was_allocated = key in wrapper_counts
        wrapper_counts[key] += change
        if not wrapper_counts[key]:
            del wrapper_counts[key]
        memory["now"] += size * ((key in wrapper_counts) - was_allocated)
        memory["peak"] = max(memory["peak"], memory["now"])
        memory["reserved"] = max(memory["reserved"], memory["now"])


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        with torch.inference_mode(host.is_inference()):
            self = cls._make_wrapper_subclass(
                cls,
                host.shape,
                strides=host.stride(),
                storage_offset=host.storage_offset(),
                dtype=host.dtype,
                device=CUDA,
                dispatch_device=True,
            )
        self.host = host
        storage = (graphs.get_storage_key(host), host.untyped_storage().nbytes())
        _track_wrapper(*storage, 1)
        weakref.finalize(self, _track_wrapper, *storage, -1).atexit = False
        return self

    def numpy(self, **_):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnGpu({self.host})"

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update({k: v for k, v in vars(self).items() if k != "host"})
        return twin

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _run(func, args, kwargs):
    if func is torch.ops.prim.device.default:
        return torch.device("cpu") if _backward else CUDA  # autograd wants real streams
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    on_gpu, target = any(isinstance(t, OnGpu) for t in tensors), kwargs.get("device")
    named = [d for d in (*args, target) if isinstance(d, torch.device) and d.type == "cuda"]
    if not (on_gpu or named or _backward):
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
        with Mode():
            return func.decompose(*args, **kwargs)  # inference mode hands these over whole
    to_gpu = bool(_backward) or (on_gpu if target is None else target.type == "cuda")
    if _backward:
        pass  # torch's own formulas
    elif func in (aten._to_copy.default, aten.copy_.default):
        source = args[func is aten.copy_.default]
        to_gpu = isinstance(args[0], OnGpu) if func is aten.copy_.default else to_gpu
        if isinstance(source, OnGpu) != to_gpu:
            _note("upload" if to_gpu else "sync")
            if to_gpu and not (kwargs.get("non_blocking") or any(args[2:])):
                _note("sync")  # CUDA waits for all that is queued before such a copy returns
            counts["bytes up" if to_gpu else "bytes down"] += source.nbytes
    elif func in INDEXING:
        if not isinstance(args[0], OnGpu):
            raise RuntimeError(f"{func}: indices should be on cpu or the indexed tensor's device")
        if any(i is not None and i.dtype == torch.bool for i in args[1]):
            _note("sync")
    elif on_gpu and any(not isinstance(t, OnGpu) and t.ndim for t in tensors):
        raise RuntimeError(f"{func}: expected all tensors to be on the same device, but found cuda:0 and cpu")
    if func.name().startswith("aten::_fused_"):  # ATen/native/ForeachUtils.h
        for group in zip(*[a for a in args[:4] if isinstance(a, list) and a]):
            if len({(t.dtype, *(s for s, n in zip(t.stride(), t.shape) if n > 1)) for t in group}) > 1:
                raise RuntimeError(f"{func}: params, grads and moments must have the same dtype and layout")
    if func in SYNCHRONIZING:
        _note("sync")
    elif not func.is_view and "empty" not in func.name():
        counts["ops"] += 1
    wrappers = {id(t.host if isinstance(t, OnGpu) else t): t for t in tensors}
    args, kwargs = tree_map(lambda x: x.host if isinstance(x, OnGpu) else x, (args, kwargs))
    kwargs = {**kwargs, "device": torch.device("cpu")} if target else kwargs
    graph = graphs.get_capturing_graph()
    result = graph.run_and_record(func, args, kwargs) if graph else graphs.execute(func, args, kwargs)

    def wrap(x):
        if not isinstance(x, torch.Tensor):
            return x
        if func._schema.is_mutable and id(x) in wrappers:
            if torch.Tag.inplace_view in func.tags:
                raise NotImplementedError(func)
            return wrappers[id(x)]
        return OnGpu(x) if to_gpu else x

    return tree_map(wrap, result)


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _enter():
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch._C._push_on_torch_dispatch_stack(Mode())


def _install_graphs():
    torch.cuda.CUDAGraph = graphs.CUDAGraph
    torch.cuda.Event = graphs.Event
    torch.cuda.Stream = graphs.Stream
    torch.cuda.current_stream = graphs.get_current_stream
    torch.cuda.stream = graphs.use_stream
    torch.cuda.graph_pool_handle = graphs.create_pool_handle
    torch.cuda.is_current_stream_capturing = lambda: graphs.get_capturing_graph() is not None
    torch.cuda.synchronize = lambda *_: graphs.forbid_during_capture("device synchronization")
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool", "_cuda_clearCublasWorkspaces"):
        setattr(torch._C, name, lambda *_: None)


def install(major=8, gigabytes=16):
    # With this, autograd asks CUDA for no streams.
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("mock")
    torch._C._ensureCUDADeviceGuardSet()
    stubs = {
        "_lazy_init": None,
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "get_device_capability": (major, 5),
        "is_bf16_supported": True,
        "get_device_properties": SimpleNamespace(name="mock GPU", total_memory=gigabytes * 2**30, major=major, minor=5),
        "device": contextlib.nullcontext(),
    }
    for name, value in stubs.items():
        setattr(torch.cuda, name, lambda *a, value=value, **k: value)
    _install_graphs()
    torch.cuda.empty_cache = lambda: memory.update(reserved=memory["now"])
    torch.cuda.memory_reserved = lambda *_: memory["reserved"]
    torch.cuda.get_rng_state = lambda *_: graphs.generator.get_state()
    torch.cuda.set_rng_state = lambda state, *_: graphs.generator.set_state(state)
    torch.cuda.manual_seed_all = graphs.generator.manual_seed
    torch.Tensor.pin_memory = lambda self: self
    torch.cuda.reset_peak_memory_stats = lambda *_: memory.update(peak=memory["now"])
    torch.cuda.max_memory_allocated = lambda *_: memory["peak"]
    torch.cuda.mem_get_info = lambda *_: (int(gigabytes * 2**30) - memory["now"], int(gigabytes * 2**30))
    torch.accelerator.is_available = lambda: False  # so nothing is pinned
    torch.accelerator.current_accelerator = lambda *a, **k: None
    torch.backends.cudnn.enabled = False
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    from torch.utils import _foreach_utils

    _foreach_utils._foreach_supported_types.append(OnGpu)
    real = torch.autograd._engine_run_backward

    def backward(*args, **kwargs):
        _backward.append(1)
        try:
            return real(*args, **kwargs)
        finally:
            _backward.pop()

    torch.autograd._engine_run_backward = backward
    start = threading.Thread.run
    threading.Thread.run = lambda self: (_enter(), start(self), torch._C._pop_torch_dispatch_stack(None))
    _enter()
    if find_spec("asymyolo"):  # a peer's interpreter has none
        from asymyolo.utils import devices

        devices._cuda_devices = lambda *_: 1
