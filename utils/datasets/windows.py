"""Windows of large images at their own resolution, for `train.py --tile`.

Each image is decoded once, and kept on disk as small compressed blocks. A window then costs only the blocks under it.
"""

import math

import cv2
import numpy as np
from tqdm import tqdm

from asymyolo.utils.augmentations import resize
from asymyolo.utils.datasets.buffers import DiskBuffer
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.samples import Sample, SampleSource
from asymyolo.utils.datasets.store import fitted_shapes
from asymyolo.utils.general import box_area
from asymyolo.utils.io.images import ImageError, read_image
from asymyolo.utils.parallel import cores, ordered_map

BLOCK = 256
ON_AN_OBJECT = 0.75  # of an image's windows; the others fall anywhere, and so show its background
LEAST_VISIBLE = 0.2  # of an object that a window cuts, for it to keep its label
IMAGES_AT_ONCE = 2
_QUALITY = [cv2.IMWRITE_JPEG_QUALITY, 97, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]


def window_slots(split: Split, tile: int) -> tuple[np.ndarray, np.ndarray]:
    """An epoch's samples: the image of each, and whether it shows that image whole.

    An image gets as many windows as would cover it, but no more than two for each object. One with an object of over
    half a tile is also seen whole, as it will be in detection.
    """
    objects = split.objects()
    covering = np.ceil(np.maximum(split.shapes / tile, 1).prod(1)).astype(np.int64)
    counts = np.minimum(covering, np.maximum(2 * np.diff(split.starts), 1))
    large = np.unique(split.owners[(objects.boxes[:, 2:] - objects.boxes[:, :2]).max(1) > tile / 2])
    large = large[split.shapes[large].max(1) > tile]
    images = np.r_[np.repeat(np.arange(len(split)), counts), large]
    return images, np.arange(len(images)) >= counts.sum()


class Windows(SampleSource):
    """Samples that each show `tile` pixels of an image, at a position that changes from epoch to epoch.

    Raster i is image i, downscaled if `tile` is larger than the input's `side`. The further rasters are the overviews
    of the images that are also seen whole.
    """

    cached = False

    def __init__(self, split: Split, tile: int, side: int, seed: int, for_spawned: bool = False) -> None:
        self.split = split
        self.side = side
        self.stored_side = min(tile, side)
        self.seed = seed
        self.reader_count = min(cores(), IMAGES_AT_ONCE) - 1
        self.images, is_whole = window_slots(split, tile)
        self._raster_images = np.r_[np.arange(len(split)), self.images[is_whole]]
        self._sample_rasters = np.r_[self.images[~is_whole], len(split) + np.arange(is_whole.sum())]

        gains = self.stored_side / split.shapes.max(1, keepdims=True).clip(max=tile)
        scaled_shapes = np.rint(split.shapes * gains).astype(np.int64).clip(min=1)
        overview_shapes = fitted_shapes(split.shapes[self.images[is_whole]], self.stored_side)
        self.raster_shapes = np.concatenate([scaled_shapes, overview_shapes])
        self.shapes = fitted_shapes(self.raster_shapes[self._sample_rasters].clip(max=self.stored_side), side)

        self._epoch = -1
        self._epoch_samples: dict[int, Sample] = {}  # mosaics request each one several times
        self._buffer = DiskBuffer(0, for_spawned)
        self._block_bounds: dict[int, np.ndarray] = {}  # by readable raster, its blocks' offsets in the buffer
        self._store_blocks()

    def _store_blocks(self) -> None:
        size = 0
        encoded = ordered_map(self._encode_rasters, range(len(self.split)), self.reader_count)
        for rasters in tqdm(encoded, "Cutting images", len(self.split), leave=False, delay=1, disable=None):
            for raster, blocks in rasters.items():
                self._block_bounds[raster] = size + np.cumsum([0, *map(len, blocks)])
                self._buffer.put(size, np.concatenate(blocks))
                size = int(self._block_bounds[raster][-1])

    def _scale_to_raster(self, pixels: np.ndarray, raster: int) -> np.ndarray:
        shape = self.raster_shapes[raster].tolist()
        return resize(pixels, shape, cv2.INTER_AREA if max(pixels.shape) > max(shape) else cv2.INTER_LINEAR)

    def _encode_rasters(self, image: int) -> dict[int, list[np.ndarray]]:
        """Return the JPEG blocks of each raster of `image`, row by row."""
        try:
            pixels = read_image(self.split.paths[image])
        except ImageError:  # `read_crop` retries, and raises
            return {}
        encoded = {}
        for raster in np.flatnonzero(self._raster_images == image).tolist():
            scaled = self._scale_to_raster(pixels, raster)
            encoded[raster] = [
                cv2.imencode(".jpg", scaled[top : top + BLOCK, left : left + BLOCK], _QUALITY)[1].ravel()
                for top in range(0, scaled.shape[0], BLOCK)
                for left in range(0, scaled.shape[1], BLOCK)
            ]
        return encoded

    def _decode_block(self, raster: int, block: int) -> np.ndarray:
        start, end = self._block_bounds[raster][block : block + 2]
        return cv2.imdecode(self._buffer.view()[start:end], cv2.IMREAD_COLOR)

    def read_crop(self, raster: int, corner: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        left, top = corner
        width, height = size
        if raster not in self._block_bounds:
            pixels = self._scale_to_raster(read_image(self.split.paths[self._raster_images[raster]]), raster)
            return pixels[top : top + height, left : left + width]
        blocks_per_row = math.ceil(self.raster_shapes[raster, 1] / BLOCK)
        rows = range(top // BLOCK, (top + height - 1) // BLOCK + 1)
        columns = range(left // BLOCK, (left + width - 1) // BLOCK + 1)
        joined = cv2.vconcat(
            [cv2.hconcat([self._decode_block(raster, y * blocks_per_row + x) for x in columns]) for y in rows]
        )
        return joined[top % BLOCK :, left % BLOCK :][:height, :width]

    def get_sample(self, index: int, epoch: int) -> Sample:
        if epoch != self._epoch:
            self._epoch_samples = {}
            self._epoch = epoch
        if index not in self._epoch_samples:
            self._epoch_samples[index] = self._sample_window(index, epoch)
        return self._epoch_samples[index]

    def _sample_window(self, index: int, epoch: int) -> Sample:
        image, raster = int(self.images[index]), int(self._sample_rasters[index])
        labels = self.split.labels[self.split.starts[image] : self.split.starts[image + 1]].without_crowds()
        raster_size = self.raster_shapes[raster, ::-1]
        boxes = labels.boxes * np.tile(raster_size, 2)
        size = raster_size.clip(max=self.stored_side)
        corner = _sample_corner(np.random.default_rng([self.seed, epoch, index, 5]), boxes, size, raster_size - size)
        clipped = (boxes - np.tile(corner, 2)).clip(0, np.tile(size, 2))
        visible = box_area(clipped) >= LEAST_VISIBLE * np.minimum(box_area(boxes), size.prod())
        left, top = corner.tolist()
        width, height = size.tolist()
        return Sample(image, raster, (left, top), (width, height), labels.classes[visible], clipped[visible], {})


def _sample_corner(rng: np.random.Generator, boxes: np.ndarray, size: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """Return a window's (x, y). It is drawn past the image's edges and clipped, so that the edges are seen too."""
    low, high = -size / 4, limit + size / 4
    if len(boxes) and rng.random() < ON_AN_OBJECT:
        box = boxes[rng.integers(len(boxes))]
        low, high = np.sort([box[2:] - size, box[:2]], axis=0)  # it contains the box, or lies inside a larger one
    return rng.uniform(low, high).clip(0, limit).astype(np.int64)
