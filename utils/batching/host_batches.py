"""Batches that are rendered on the host."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from asymyolo.utils.assign import Targets
from asymyolo.utils.batching.collate import SharedMemoryCollator
from asymyolo.utils.batching.host_renderer import render_on_host
from asymyolo.utils.batching.order import BatchSpec, list_mosaic_partners
from asymyolo.utils.batching.plan import plan_augmentation
from asymyolo.utils.datasets.samples import Sample, SampleSource
from asymyolo.utils.errors import UserError
from asymyolo.utils.hyps import Hyp

MIN_PARTNER_COUNT = 8  # a smaller batch is too uniform to supply its own mosaics


class HostBatch(NamedTuple):
    images: Tensor  # (B, H, W, 3) BGR bytes; those from a loader process are valid until the next batch is requested
    targets: Targets
    unreadable: dict[int, str]  # the error of each image that was substituted


class HostBatches:
    """A torch dataset whose keys are batch specs."""

    def __init__(self, source: SampleSource, hyp: Hyp, seed: int) -> None:
        self.source = source
        self.hyp = hyp
        self.seed = seed
        self._partners = list_mosaic_partners(source, hyp.balance)
        self._collate = SharedMemoryCollator()

    def __getitem__(self, spec: BatchSpec) -> HostBatch | UserError:
        """A UserError is returned, since torch would wrap a raised one in a traceback."""
        try:
            return self.render_batch(spec)
        except UserError as error:
            return error

    def render_batch(self, spec: BatchSpec) -> HostBatch:
        unreadable: dict[int, str] = {}
        pixels: dict[object, np.ndarray] = {}

        def load_pixels(sample: Sample) -> None:
            if sample.crop not in pixels:
                pixels[sample.crop] = self.source.read_sample(sample)

        def load_sample(index: int) -> Sample:
            return self.source.load_readable(index, spec.epoch, self.seed, load_pixels, unreadable)

        # Without a cache, a mosaic's other tiles come from its own batch: one decode per sample, and not four.
        uses_own_batch = not self.source.cached and len(spec.indices) >= MIN_PARTNER_COUNT
        partners = np.array(spec.indices) if uses_own_batch else self._partners
        plan, targets = plan_augmentation(spec, self.source, self.hyp, self.seed, partners, load_sample)
        images = render_on_host(plan, [pixels[tile.crop] for tile in plan.tiles])
        return HostBatch(self._collate(images), targets, unreadable)
