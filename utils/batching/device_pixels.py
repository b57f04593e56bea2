"""Training pixels in device memory: every raster if they fit, or else a pool of the most recent samples."""

import contextlib
from abc import ABC, abstractmethod

import cv2
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from asymyolo.utils.datasets.samples import Sample, SampleSource
from asymyolo.utils.io.images import ImageError
from asymyolo.utils.parallel import ordered_map

PIXEL_BYTES = 4
POOL_BYTES = 512 * 2**20


def pack_pixels(image: np.ndarray) -> Tensor:
    """Convert a BGR image to a flat int32 tensor of RGBA pixels, so that one element is one pixel."""
    return torch.from_numpy(cv2.cvtColor(image, cv2.COLOR_BGR2RGBA).view(np.int32).ravel())


class DevicePixels(ABC):
    """A flat buffer of packed pixels. Both ends have a margin, since the renderer reads rows of `row_length`."""

    def __init__(self, source: SampleSource, pixel_count: int, device: torch.device) -> None:
        self.source = source
        self.row_length = source.stored_side + 1
        self.buffer = torch.zeros(pixel_count + 2 * self.row_length, dtype=torch.int32, device=device)

    @abstractmethod
    def locate_sample(self, sample: Sample) -> tuple[int, int]:
        """Return the index in `buffer` of the top-left pixel of a loaded `sample`, and its row stride."""


class ResidentPixels(DevicePixels):
    """Every raster of `source`, uploaded once."""

    def __init__(self, source: SampleSource, device: torch.device) -> None:
        counts = source.raster_shapes.prod(1)
        super().__init__(source, int(counts.sum()), device)
        self._offsets = (self.row_length + counts.cumsum() - counts).tolist()
        self._widths = source.raster_shapes[:, 1].tolist()
        self._uploaded: set[int] = set()
        rasters = ordered_map(self._try_read, range(len(counts)), source.reader_count)
        for raster, pixels in enumerate(
            tqdm(rasters, "Caching images", len(counts), leave=False, delay=1, disable=None)
        ):
            if pixels is not None:
                self._upload(raster, pixels)

    @staticmethod
    def count_bytes(source: SampleSource) -> int:
        return PIXEL_BYTES * int(source.raster_shapes.prod(1).sum())

    def _try_read(self, raster: int) -> Tensor | None:
        with contextlib.suppress(ImageError):  # `load_sample` retries, and raises
            return pack_pixels(self.source.read_raster(raster))
        return None

    def _upload(self, raster: int, pixels: Tensor) -> None:
        self.buffer.narrow(0, self._offsets[raster], len(pixels)).copy_(pixels)
        self._uploaded.add(raster)

    def load_sample(self, sample: Sample) -> None:
        """Retry the sample's raster if it was unreadable before. Raises ImageError."""
        if sample.raster not in self._uploaded:
            self._upload(sample.raster, pack_pixels(self.source.read_raster(sample.raster)))

    def locate_sample(self, sample: Sample) -> tuple[int, int]:
        left, top = sample.corner
        stride = self._widths[sample.raster]
        return self._offsets[sample.raster] + top * stride + left, stride


class PixelPool(DevicePixels):
    """A ring buffer of samples. Its capacity does not depend on the device, so neither do the mosaics."""

    def __init__(self, source: SampleSource, batch_size: int, device: torch.device) -> None:
        self._slot_size = source.stored_side**2
        self.capacity = min(max(POOL_BYTES // (PIXEL_BYTES * self._slot_size), batch_size), len(source))
        super().__init__(source, self.capacity * self._slot_size, device)
        self.samples: list[Sample] = []  # by slot
        self._offsets: dict[tuple[int, tuple[int, int]], int] = {}  # by crop, of its most recent copy
        self._added_count = 0

    def clear(self) -> None:
        self.samples.clear()
        self._offsets.clear()
        self._added_count = 0

    def add_sample(self, sample: Sample, pixels: Tensor) -> int:
        """Upload the packed `pixels` of `sample` over the oldest sample, and return its index in `samples`."""
        slot = self._added_count % self.capacity
        self._added_count += 1
        self.samples[slot : slot + 1] = [sample]
        self._offsets[sample.crop] = offset = self.row_length + slot * self._slot_size
        self.buffer.narrow(0, offset, len(pixels)).copy_(pixels, non_blocking=True)
        return slot

    def locate_sample(self, sample: Sample) -> tuple[int, int]:
        return self._offsets[sample.crop], sample.size[0]
