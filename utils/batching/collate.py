"""Stacking a batch's images in memory that the training process can read."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

PREFETCH = 2  # the batches that a loader process prepares in advance


class SharedMemoryCollator:
    """A loader process rotates through its shared-memory buffers, since a new one costs a page fault every 4 KB.

    It has PREFETCH + 1 buffers, so the batch that is being trained on is never overwritten.
    """

    def __init__(self) -> None:
        self._buffers: deque[Tensor] = deque()

    def __call__(self, images: Sequence[np.ndarray]) -> Tensor:
        if get_worker_info() is None:
            return torch.from_numpy(np.stack(images))
        shape = len(images), *images[0].shape
        size = math.prod(shape)
        buffer = self._buffers.popleft() if len(self._buffers) > PREFETCH else None
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=torch.uint8).share_memory_()
        self._buffers.append(buffer)
        stacked = buffer[:size].view(shape)
        np.stack(images, out=stacked.numpy())
        return stacked
