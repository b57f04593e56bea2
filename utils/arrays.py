"""The few operations that let one formula serve NumPy arrays and torch tensors, without importing torch."""

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias, TypeVar, cast

import numpy as np

from asymyolo.utils.host_kernels import product

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")  # one of the two, and the same one throughout a signature
AnyArray: TypeAlias = "np.ndarray | Tensor"


def is_tensor(x: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(x, torch.Tensor)


def namespace(x: AnyArray) -> ModuleType:
    return sys.modules["torch"] if is_tensor(x) else np


def join(parts: Sequence[Array], axis: int = -1) -> Array:
    concatenate = namespace(parts[0]).cat if is_tensor(parts[0]) else np.concatenate
    return concatenate(list(parts), axis)  # type: ignore[return-value]


def sigmoid(x: Array) -> Array:
    if isinstance(x, np.ndarray):
        return 1 / (1 + np.exp(-np.maximum(x, -80)))
    return x.sigmoid()


def mean_bins(logits: Array, bins: int) -> Array:
    """For each run of `bins` logits, the mean of 0, 1, 2, ... under their softmax, as a column."""
    values = np.arange(bins, dtype=np.float32)[:, None]
    if not isinstance(logits, np.ndarray):
        torch = namespace(logits)
        if logits.is_cuda and not torch.jit.is_tracing():  # a CUDA graph cannot capture the upload of a constant
            weights = torch.arange(bins, dtype=logits.dtype, device=logits.device)
            return (logits.reshape(-1, bins).softmax(1) * weights).sum(1, keepdim=True)
        return logits.reshape(-1, bins).softmax(1) @ constant(values, logits)
    powers = logits.clip(-80, 80).reshape(-1, bins)  # NumPy's max and sum over a short axis would take most of the time
    sums = product(np.exp(powers, out=powers), np.hstack([values, np.ones_like(values)]))
    return sums[:, :1] / sums[:, 1:]


def logit(p: Array) -> Array:
    return namespace(p).log(p / (1 - p))


def to_numpy(x: AnyArray) -> np.ndarray:
    return cast("Tensor", x).detach().cpu().numpy() if is_tensor(x) else np.asarray(x)


def to_float32(x: AnyArray) -> np.ndarray:
    """As `to_numpy`, for values of any precision. NumPy has no bfloat16."""
    return x.astype(np.float32, copy=False) if isinstance(x, np.ndarray) else to_numpy(x.float())


def like(values: np.ndarray, reference: Array) -> Array:
    """`values` in the library, and on the device, of `reference`. The data type is theirs."""
    if isinstance(reference, np.ndarray):
        return values
    return namespace(reference).from_numpy(values).to(reference.device, non_blocking=reference.is_cuda)


def constant(values: np.ndarray, reference: Array) -> Array:
    """`values` in the library, type and device of `reference`. Unlike `like`, it fixes no device in a trace."""
    if isinstance(reference, np.ndarray):
        return values
    torch = namespace(reference)
    own = torch.from_numpy(values) if torch.jit.is_tracing() else like(values, reference)  # which makes no GPU wait
    return own.type_as(reference)


def ranks_within(groups: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... along each run of equal values."""
    positions = np.arange(len(groups))
    starts = np.ones(len(groups), bool)
    starts[1:] = groups[1:] != groups[:-1]
    return positions - np.maximum.accumulate(positions * starts)


def expand_counts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts (2, 0, 1): the owners (0, 0, 2) and the positions within each (0, 1, 0)."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)
