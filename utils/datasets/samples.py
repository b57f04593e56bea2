"""The samples of a training split. Each is a crop of a *raster*: an image at the scale at which it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.store import AUTO_CACHE_BYTES, ImageStore, fitted_shapes
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.images import ImageError
from asymyolo.utils.parallel import cores

MAX_UNREADABLE_IMAGES = 200  # encountered in one batch


class Sample(NamedTuple):
    """A crop and its objects, without the pixels. Coordinates are in raster pixels, and labels are crop-relative."""

    image: int  # index in the split
    raster: int
    corner: tuple[int, int]  # left, top
    size: tuple[int, int]  # width, height
    classes: np.ndarray  # (n,)
    boxes: np.ndarray  # (n, 4) corners
    polygons: Mapping[int, np.ndarray]  # (points, 2) by object index, for the objects that have one

    @property
    def crop(self) -> tuple[int, tuple[int, int]]:
        """A key that identifies the pixels."""
        return self.raster, self.corner


class SampleSource(ABC):
    split: Split
    side: int  # of the network's input
    stored_side: int  # the long side of a sample, in raster pixels
    images: np.ndarray  # (samples,) index in the split of each sample's image
    shapes: np.ndarray  # (samples, 2) height and width at the input's scale
    raster_shapes: np.ndarray  # (rasters, 2) height and width
    cached: bool  # whether `read_crop` needs no decoding
    reader_count: int  # the threads that may call `read_raster` at once

    def __len__(self) -> int:
        return len(self.images)

    @abstractmethod
    def get_sample(self, index: int, epoch: int) -> Sample: ...

    @abstractmethod
    def read_crop(self, raster: int, corner: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        """Return the BGR pixels of a region of `raster`, or raise ImageError."""

    def read_sample(self, sample: Sample) -> np.ndarray:
        return self.read_crop(sample.raster, sample.corner, sample.size)

    def read_raster(self, raster: int) -> np.ndarray:
        height, width = self.raster_shapes[raster].tolist()
        return self.read_crop(raster, (0, 0), (width, height))

    def load_readable(
        self, index: int, epoch: int, seed: int, load_pixels: Callable[[Sample], object], unreadable: dict[int, str]
    ) -> Sample:
        """Return sample `index` after calling `load_pixels` on it.

        If that raises ImageError, the error is added to `unreadable` by image index, and a substitute is returned.
        """
        substitutes = None
        while len(unreadable) < min(len(self.split), MAX_UNREADABLE_IMAGES):
            if (image := int(self.images[index])) not in unreadable:
                sample = self.get_sample(index, epoch)
                try:
                    load_pixels(sample)
                except ImageError as error:
                    unreadable[image] = str(error)
                else:
                    return sample
            substitutes = substitutes or np.random.default_rng([seed, index, 4])
            index = int(substitutes.integers(len(self)))
        raise UserError(f"the training images cannot be read, such as {next(iter(unreadable.values()))}")


def choose_stored_side(split: Split, side: int, detail: float) -> int:
    """Return `detail` times the input's `side`, limited by the median image size and by the automatic cache's size."""
    affordable = side * (0.99 * AUTO_CACHE_BYTES / (3 * fitted_shapes(split.shapes, side).prod(1).sum())) ** 0.5
    return max(side, int(min(side * detail, np.median(split.shapes.max(1)), affordable)))


class WholeImages(SampleSource):
    """Each image of `store` is one sample."""

    def __init__(self, store: ImageStore, side: int | None = None) -> None:
        """`side` is the input's, if the store keeps larger images."""
        self.store = store
        self.split = store.split
        self.side = side or store.side
        self.stored_side = store.side
        self.cached = store.cached
        self.reader_count = cores()
        self.images = np.arange(len(self.split))
        self.shapes = fitted_shapes(self.split.shapes, self.side)
        self.raster_shapes = store.shapes
        self._sizes = [(width, height) for height, width in store.shapes.tolist()]

        labels = self.split.labels
        image_indices = self.split.owners[~labels.crowd]
        self._label_starts = np.searchsorted(image_indices, np.arange(len(self.split) + 1)).tolist()
        self._classes = labels.classes[~labels.crowd]
        self._boxes = labels.boxes[~labels.crowd] * store.shapes[image_indices][:, [1, 0, 1, 0]]
        images_with_crowds = set(self.split.owners[labels.crowd].tolist())
        self._polygons = {image: rows for image, rows in self.split.outlines.items() if image not in images_with_crowds}

    def get_sample(self, index: int, epoch: int) -> Sample:
        rows = slice(self._label_starts[index], self._label_starts[index + 1])
        size = self._sizes[index]
        polygons = {
            row: np.array(points).reshape(-1, 2).clip(0, 1) * size
            for row, points in self._polygons.get(index, {}).items()
        }
        return Sample(index, index, (0, 0), size, self._classes[rows], self._boxes[rows], polygons)

    def read_crop(self, raster: int, corner: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        return self.store[raster]
