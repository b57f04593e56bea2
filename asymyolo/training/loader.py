"""Delivering an epoch's batches to one training process, for rendering on the host or on a CUDA device."""

import multiprocessing
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from asymyolo.flags import TrainOptions
from asymyolo.models.layout import Layout
from asymyolo.training.distributed import ProcessGroup
from asymyolo.training.input_size import sample_count
from asymyolo.training.start import Plan
from asymyolo.utils.arrays import to_numpy
from asymyolo.utils.assign import Targets
from asymyolo.utils.augmentations import Shape
from asymyolo.utils.batching.collate import PREFETCH
from asymyolo.utils.batching.device_batches import DeviceBatches, ResidentBatches, StreamedBatches
from asymyolo.utils.batching.device_pixels import ResidentPixels
from asymyolo.utils.batching.host_batches import HostBatch, HostBatches
from asymyolo.utils.batching.order import BatchData, BatchSpec, order_epoch
from asymyolo.utils.batching.resizing import BatchGeometry, plan_quads, resize_batch, sample_multi_scale_shape
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.samples import SampleSource, WholeImages, choose_stored_side
from asymyolo.utils.datasets.store import ImageStore, require_readable
from asymyolo.utils.datasets.windows import Windows
from asymyolo.utils.errors import UserError, log
from asymyolo.utils.parallel import cores, keep_freed_memory
from asymyolo.utils.step_inputs import DeviceInputs, upload_inputs
from asymyolo.utils.torch_utils import RESIDENT_TRAINING_FRACTION, get_memory_budget, images_to_tensor


class Batch(NamedTuple):
    inputs: dict[str, np.ndarray]  # for `TrainLoader.render`
    geometry: BatchGeometry
    targets: Targets


def start_worker(_: int) -> None:
    cv2.setNumThreads(0)
    keep_freed_memory()


def _get_start_method() -> str:
    return multiprocessing.get_start_method(allow_none=True) or ("fork" if sys.platform == "linux" else "spawn")


class TrainLoader(ABC):
    source: SampleSource

    def __init__(self, split: Split, options: TrainOptions, plan: Plan, layout: Layout, group: ProcessGroup) -> None:
        self.options = options
        self.plan = plan
        self.group = group
        self._split = split
        self._stride = layout.stride
        self._batch_count = -(-sample_count(split, plan.tile) // plan.batch_size)
        self._cache = {None: "auto", "val": "none"}.get(options.cache, options.cache or "")
        self._stored_side = choose_stored_side(split, plan.imgsz, plan.hyp.detail)
        self._reported_images: set[int] = set()

    def __len__(self) -> int:
        return self._batch_count

    @abstractmethod
    def _load_batches(self, specs: Sequence[BatchSpec]) -> Iterator[BatchData]: ...

    @abstractmethod
    def _render_images(self, inputs: DeviceInputs, shape: Shape) -> Tensor: ...

    def render(self, inputs: DeviceInputs, geometry: BatchGeometry) -> Tensor:
        """Return the network's input, from a batch's `inputs` on the device."""
        return resize_batch(self._render_images(inputs, geometry.rendered_shape), inputs, geometry.input_shape)

    def render_to_host(self, batch: Batch) -> np.ndarray:
        """Return the network's input as BGR bytes (B, H, W, 3)."""
        images = self.render(upload_inputs(batch.inputs, self.group.device), batch.geometry)
        return to_numpy(images.mul(255).round_().byte().flip(1).permute(0, 2, 3, 1).contiguous())

    def _open_source(self, cache: str, for_spawned: bool = False) -> SampleSource:
        if self.plan.tile:
            return Windows(self._split, self.plan.tile, self.plan.imgsz, self.options.seed, for_spawned)
        return WholeImages(ImageStore(self._split, self._stored_side, cache, for_spawned), self.plan.imgsz)

    def _limit_workers(self) -> int:
        """Return this process's share of the cores, within --workers. Under torchrun, `cores()` is 1."""
        process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        core_count = (os.cpu_count() or 1) // process_count if self.group.size > 1 else cores()
        return min(self.options.workers, max(core_count, 2), len(self))

    def _compute_image_weights(self, class_ap: list[float]) -> np.ndarray:
        """Weight each sample by its image's objects, and those by the rarity and the error of their class."""
        split = self.source.split
        classes = split.labels.classes
        by_class = (1 - np.array(class_ap)) ** 2 / np.bincount(classes, minlength=len(class_ap)).clip(1)
        return np.bincount(split.owners, by_class[classes], len(split))[self.source.images] + 1e-12

    def _select_shard(self, spec: BatchSpec) -> BatchSpec:
        offsets = np.array_split(np.arange(max(len(spec.indices), self.group.size)), self.group.size)[self.group.rank]
        indices = [spec.indices[offset % len(spec.indices)] for offset in offsets]
        return spec._replace(position=spec.position + int(offsets[0]), indices=indices)

    def _plan_resizing(self, data: BatchData, spec: BatchSpec, number: int) -> Batch:
        inputs, targets, _ = data
        shape, count = spec.shape, len(spec.indices)
        if self.options.quad:
            rng = np.random.default_rng([self.options.seed, spec.epoch, spec.position, 2])
            quads, targets = plan_quads(rng, targets, count, shape)
            inputs = {**inputs, **quads}
            shape = (2 * shape[0], 2 * shape[1])
            count = len(quads["quad_members"])
        if self.options.multi_scale:
            rng = np.random.default_rng([self.options.seed, spec.epoch, number, 3])
            scaled_shape = sample_multi_scale_shape(rng, shape, self._stride)
            targets = targets.scaled(scaled_shape[1] / shape[1], scaled_shape[0] / shape[0])
            shape = scaled_shape
        return Batch(inputs, BatchGeometry(spec.shape, shape, count), targets)

    def iterate_epoch(self, epoch: int, class_ap: list[float]) -> Iterator[Batch]:
        """Yield the batches of `epoch`. Each must be rendered before the next is requested."""
        options = self.options
        mosaic = epoch < options.epochs - int(options.epochs * self.plan.hyp.close_mosaic + 0.5)
        weights = self._compute_image_weights(class_ap) if options.image_weights else None
        rect = (self._stride, 2 * self._stride) if options.rect else None
        specs = order_epoch(self.source, options.seed, epoch, self.plan.batch_size, mosaic, rect, weights)
        specs = list(map(self._select_shard, specs))
        unreadable: set[int] = set()
        for number, data in enumerate(self._load_batches(specs)):
            unreadable |= data.unreadable.keys()
            require_readable(len(unreadable), len(self.source.split), "training images")
            for image in data.unreadable.keys() - self._reported_images:
                log.warning(f"{data.unreadable[image]}; another image takes its place for as long as that lasts")
                self._reported_images.add(image)
            yield self._plan_resizing(data, specs[number], number)


class HostLoader(TrainLoader):
    """Renders with OpenCV, in worker processes if there are cores to spare."""

    def __init__(self, split: Split, options: TrainOptions, plan: Plan, layout: Layout, group: ProcessGroup) -> None:
        super().__init__(split, options, plan, layout, group)
        worker_count = self._limit_workers()
        if group.device.type == "cpu":  # with few cores the network needs them all
            worker_count = min(worker_count, cores() // 4)
        self.source = self._open_source(self._cache, for_spawned=worker_count > 0 and _get_start_method() != "fork")
        self._batches = HostBatches(self.source, plan.hyp, options.seed)
        self._specs: list[BatchSpec] = []  # refilled each epoch, since the workers persist
        self._workers: Iterable[HostBatch | UserError] | None = None
        if worker_count:
            self._workers = DataLoader(
                self._batches,  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._specs,
                num_workers=worker_count,
                prefetch_factor=PREFETCH,
                persistent_workers=True,
                worker_init_fn=start_worker,
                multiprocessing_context=_get_start_method(),
            )

    def _load_batches(self, specs: Sequence[BatchSpec]) -> Iterator[BatchData]:
        self._specs[:] = specs
        for batch in map(self._batches.__getitem__, specs) if self._workers is None else self._workers:
            if isinstance(batch, UserError):
                raise batch
            yield BatchData({"images": batch.images.numpy()}, batch.targets, batch.unreadable)

    def _render_images(self, inputs: DeviceInputs, shape: Shape) -> Tensor:
        return images_to_tensor(inputs["images"], self.group.device)


class DeviceLoader(TrainLoader):
    """Renders on the CUDA device. The pixels stay there if they fit and caching is on, and are streamed otherwise."""

    def __init__(self, split: Split, options: TrainOptions, plan: Plan, layout: Layout, group: ProcessGroup) -> None:
        super().__init__(split, options, plan, layout, group)
        budget = get_memory_budget(group.device, RESIDENT_TRAINING_FRACTION)
        self.source = self._open_source("none")
        self._batches: DeviceBatches
        if self._cache != "none" and ResidentPixels.count_bytes(self.source) <= budget:
            self._batches = ResidentBatches(self.source, plan.hyp, options.seed, group.device)
        else:
            self.source = self.source if plan.tile else self._open_source(self._cache)
            settings = (plan.batch_size, self._limit_workers())
            self._batches = StreamedBatches(self.source, plan.hyp, options.seed, group.device, *settings)
        log.info(self._batches.describe())

    def _load_batches(self, specs: Sequence[BatchSpec]) -> Iterator[BatchData]:
        return self._batches.load_batches(specs)

    def _render_images(self, inputs: DeviceInputs, shape: Shape) -> Tensor:
        return self._batches.renderer.render(inputs, shape)


def create_loader(split: Split, options: TrainOptions, plan: Plan, layout: Layout, group: ProcessGroup) -> TrainLoader:
    loader_class = DeviceLoader if group.device.type == "cuda" else HostLoader
    return loader_class(split, options, plan, layout, group)
