"""A split's images at the size at which they are used, decoded once where that is affordable."""

import contextlib

import cv2
import numpy as np
from tqdm import tqdm

from asymyolo.utils.augmentations import GREY, resize
from asymyolo.utils.datasets.buffers import DiskBuffer, MemoryBuffer
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.images import ImageError, read_image
from asymyolo.utils.limits import GIB
from asymyolo.utils.parallel import cores, ordered_map

AUTO_CACHE_BYTES = 2 * GIB  # a split that is no larger when decoded is kept in memory without being asked

MOST_UNREADABLE = 0.1  # of the images that passed the scan; more is no stray bad file, but a disk that has gone


def require_readable(failed: int, total: int, what: str) -> None:
    if failed >= total or failed > max(MOST_UNREADABLE * total, 1):
        raise UserError(f"{failed:,} of the {total:,} {what} cannot be read; has their disk or folder gone?")


def fitted_shapes(shapes: np.ndarray, side: int) -> np.ndarray:
    """Heights and widths with the longer at `side`, and the other rounded up."""
    return np.ceil(shapes * (side / shapes.max(1, keepdims=True))).astype(np.int64).clip(max=side)


class ImageStore:
    """Images with their long side at `side`. Asking for one that cannot be read raises ImageError, each time anew."""

    def __init__(self, split: Split, side: int, cache: str = "none", for_spawned: bool = False) -> None:
        """`cache` is ram, disk, auto or none. With `for_spawned`, processes that are not forked can share it too."""
        self.split, self.side = split, side
        self.shapes = fitted_shapes(split.shapes, side)
        first_use: dict[str, int] = {}
        self._slots = [first_use.setdefault(path, index) for index, path in enumerate(split.paths)]  # repeats share one
        sizes = self.shapes.prod(1) * 3 * (np.arange(len(split)) == self._slots)
        self._starts, total = np.cumsum(sizes) - sizes, int(sizes.sum())
        self.cached = cache in ("ram", "disk") or (cache == "auto" and total <= AUTO_CACHE_BYTES)
        self._held: set[int] = set()  # the slots that are filled
        if self.cached:
            self._buffer = (DiskBuffer if cache == "disk" else MemoryBuffer)(total, for_spawned)
            self._fill(list(first_use.values()))

    def _fill(self, slots: list[int]) -> None:
        def attempt(index: int) -> np.ndarray | None:
            with contextlib.suppress(ImageError):  # whoever asks for it tries again, and is told
                return self._decode(index)
            return None

        images = tqdm(
            ordered_map(attempt, slots, cores()), "Caching images", len(slots), leave=False, delay=1, disable=None
        )
        for image, slot in zip(images, slots):
            if image is not None:
                self._buffer.put(int(self._starts[slot]), image)
                self._held.add(slot)

    def _decode(self, index: int) -> np.ndarray:
        image = read_image(self.split.paths[index], at_least=2 * self.side)
        return resize(
            image, self.shapes[index].tolist(), cv2.INTER_AREA if max(image.shape) > self.side else cv2.INTER_LINEAR
        )

    def gain(self, index: int) -> float:
        """From an image's own pixels to those that it has here."""
        return float(self.shapes[index].max() / self.split.shapes[index].max())

    def __getitem__(self, index: int) -> np.ndarray:
        if (slot := self._slots[index]) not in self._held:
            return self._decode(index)
        (height, width), start = self.shapes[slot], self._starts[slot]
        return self._buffer.view()[start : start + height * width * 3].reshape(height, width, 3)

    def or_blank(self, index: int) -> np.ndarray:
        """For pictures, which should not fail for one image."""
        try:
            return self[index]
        except ImageError:
            return np.full((*self.shapes[index], 3), GREY, np.uint8)
