"""The named arrays that the host prepares for a device computation with fixed shapes."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

CAPACITY_HEADROOM = 1.6  # batches of 16 mosaics have up to about 1.4 times their mean number of objects
MIN_CAPACITY = 64
ALIGNMENT_BYTES = 64


class VariableLength(NamedTuple):
    """An array whose first dimension varies between batches. A CUDA graph receives it with zero rows appended."""

    rows: np.ndarray


class Constant(NamedTuple):
    """An array that is the same for all batches of one shape. A CUDA graph uploads it once."""

    rows: np.ndarray


HostInput: TypeAlias = np.ndarray | VariableLength | Constant
HostInputs: TypeAlias = Mapping[str, HostInput]
DeviceInputs: TypeAlias = Mapping[str, Tensor]


def get_array(value: HostInput) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else value.rows


def upload_inputs(inputs: HostInputs, device: torch.device) -> DeviceInputs:
    """Copy `inputs` to `device` without padding and without host-device synchronization."""
    non_blocking = device.type == "cuda"
    return {
        name: torch.from_numpy(get_array(value)).to(device, non_blocking=non_blocking) for name, value in inputs.items()
    }


def spread_padding(indices: Tensor, valid: Tensor, size: int) -> Tensor:
    """Give the rows that are not `valid` distinct indices below `size`. Atomic updates of one index would serialize."""
    return indices.where(valid, torch.arange(len(indices), device=indices.device) % size)


class _Field(NamedTuple):
    span: slice  # in bytes
    shape: tuple[int, ...]
    dtype: np.dtype


class StaticInputs:
    """Device tensors at fixed addresses, as a CUDA graph needs them. One copy from pinned memory fills them all."""

    def __init__(self, inputs: HostInputs, device: torch.device, previous: "StaticInputs | None" = None) -> None:
        """A variable-length array gets CAPACITY_HEADROOM times its length, and at least its `previous` capacity."""
        self._fields: dict[str, _Field] = {}
        constants = {name: value for name, value in inputs.items() if isinstance(value, Constant)}
        size = 0
        for name, value in inputs.items():
            if name in constants:
                continue
            array = get_array(value)
            shape = array.shape
            if isinstance(value, VariableLength):
                previous_capacity = previous._fields[name].shape[0] if previous else MIN_CAPACITY
                shape = (max(math.ceil(len(array) * CAPACITY_HEADROOM), previous_capacity), *shape[1:])
            byte_count = math.prod(shape) * array.itemsize
            self._fields[name] = _Field(slice(size, size + byte_count), shape, array.dtype)
            size += math.ceil(byte_count / ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        self._buffer = torch.zeros(size, dtype=torch.uint8, device=device)
        self.tensors: DeviceInputs = {
            name: self._buffer[field.span].view(getattr(torch, field.dtype.name)).view(field.shape)
            for name, field in self._fields.items()
        } | dict(upload_inputs(constants, device))

    def has_capacity_for(self, inputs: HostInputs) -> bool:
        return all(
            len(value.rows) <= self._fields[name].shape[0]
            for name, value in inputs.items()
            if isinstance(value, VariableLength)
        )

    def load(self, inputs: HostInputs) -> None:
        # torch's pinned allocator reuses the memory only after the copy has completed.
        staging = torch.empty(len(self._buffer), dtype=torch.uint8, pin_memory=True)
        staged_bytes = staging.numpy()
        for name, field in self._fields.items():
            staged, value = staged_bytes[field.span].view(field.dtype).reshape(field.shape), inputs[name]
            if isinstance(value, VariableLength):
                staged[: len(value.rows)] = value.rows
                staged[len(value.rows) :] = 0
            else:
                staged[...] = get_array(value)
        self._buffer.copy_(staging, non_blocking=True)
