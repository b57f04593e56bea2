"""Batches that are rendered on a CUDA device. The host only plans them and, for a large dataset, decodes images."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from asymyolo.utils.batching.device_pixels import DevicePixels, PixelPool, ResidentPixels, pack_pixels
from asymyolo.utils.batching.device_renderer import DeviceRenderer
from asymyolo.utils.batching.order import BatchData, BatchSpec, count_partner_repeats, list_mosaic_partners
from asymyolo.utils.batching.plan import plan_augmentation
from asymyolo.utils.datasets.samples import Sample, SampleSource
from asymyolo.utils.hyps import Hyp
from asymyolo.utils.parallel import ordered_map


class DeviceBatches(ABC):
    def __init__(self, pixels: DevicePixels, hyp: Hyp, seed: int) -> None:
        self.source = pixels.source
        self.hyp = hyp
        self.seed = seed
        self.renderer = DeviceRenderer(pixels, hyp)

    @abstractmethod
    def load_batches(self, specs: Sequence[BatchSpec]) -> Iterator[BatchData]:
        """Yield the inputs of `renderer` for each of an epoch's `specs`."""

    @abstractmethod
    def describe(self) -> str:
        """Return a log line that says where the pixels are."""


class ResidentBatches(DeviceBatches):
    def __init__(self, source: SampleSource, hyp: Hyp, seed: int, device: torch.device) -> None:
        self._pixels = ResidentPixels(source, device)
        super().__init__(self._pixels, hyp, seed)
        self._partners = list_mosaic_partners(source, hyp.balance)

    def describe(self) -> str:
        return f"The training images stay in GPU memory ({self._pixels.buffer.nbytes / 2**20:,.0f} MiB)"

    def load_batches(self, specs: Sequence[BatchSpec]) -> Iterator[BatchData]:
        loaded: dict[int, Sample] = {}  # a mosaic requests each sample about four times an epoch
        unreadable: dict[int, str] = {}

        def load_sample(index: int) -> Sample:
            if index not in loaded:
                loaded[index] = self.source.load_readable(
                    index, specs[0].epoch, self.seed, self._pixels.load_sample, unreadable
                )
            return loaded[index]

        for spec in specs:
            unreadable = {}
            plan, targets = plan_augmentation(spec, self.source, self.hyp, self.seed, self._partners, load_sample)
            yield BatchData(self.renderer.encode_plan(plan), targets, unreadable)


class StreamedBatches(DeviceBatches):
    """Threads decode each sample once per epoch into a pool on the device, from which mosaics draw their other tiles.

    The pool starts each epoch empty, so that a resumed run has the same mosaics.
    """

    def __init__(
        self, source: SampleSource, hyp: Hyp, seed: int, device: torch.device, batch_size: int, thread_count: int
    ) -> None:
        self._pool = PixelPool(source, batch_size, device)
        super().__init__(self._pool, hyp, seed)
        self._device = device
        self._batch_size = batch_size
        self._thread_count = thread_count
        self._image_repeats = count_partner_repeats(source.split, hyp.balance)

    def describe(self) -> str:
        return f"The training images stream through a pool of {self._pool.capacity:,} in GPU memory"

    def _decode_sample(self, epoch: int, index: int) -> tuple[Sample, Tensor, dict[int, str]]:
        unreadable: dict[int, str] = {}
        decoded: list[np.ndarray] = []
        sample = self.source.load_readable(
            index, epoch, self.seed, lambda sample: decoded.append(self.source.read_sample(sample)), unreadable
        )
        with torch.cuda.device(self._device):  # a new thread would create a context on GPU 0
            return sample, pack_pixels(decoded[0]).pin_memory(), unreadable

    def load_batches(self, specs: Sequence[BatchSpec]) -> Iterator[BatchData]:
        pool = self._pool
        pool.clear()
        slot_repeats = np.zeros(pool.capacity, np.int64)
        indices = (index for spec in specs for index in spec.indices)
        decode = partial(self._decode_sample, specs[0].epoch)
        decoded = ordered_map(decode, indices, self._thread_count, prefetch=2 * self._batch_size)
        for spec in specs:
            slots = []
            unreadable: dict[int, str] = {}
            for sample, pixels, errors in islice(decoded, len(spec.indices)):
                slots.append(pool.add_sample(sample, pixels))
                slot_repeats[slots[-1]] = self._image_repeats[sample.image]
                unreadable |= errors
            partners = np.repeat(np.arange(pool.capacity), slot_repeats)
            plan, targets = plan_augmentation(
                spec._replace(indices=slots), self.source, self.hyp, self.seed, partners, pool.samples.__getitem__
            )
            yield BatchData(self.renderer.encode_plan(plan), targets, unreadable)
