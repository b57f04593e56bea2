"""Fitting images to the network's input. Training augmentation is in utils/batching."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

GREY = 114
Shape = tuple[int, int]  # height, width


def resize(image: np.ndarray, shape: Sequence[int], interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    return (
        image
        if image.shape[:2] == tuple(shape)
        else cv2.resize(image, (shape[1], shape[0]), interpolation=interpolation)
    )


def pad_centred(image: np.ndarray, shape: Sequence[int], color: Sequence[int] = (GREY,) * 3) -> np.ndarray:
    """Pad to (height, width) evenly, with an odd pixel at the bottom or right."""
    rows, columns = shape[0] - image.shape[0], shape[1] - image.shape[1]
    top, left = rows // 2, columns // 2
    return cv2.copyMakeBorder(image, top, rows - top, left, columns - left, cv2.BORDER_CONSTANT, value=color)


def _fitted(shape: Sequence[int], frame: Sequence[int], most: float = math.inf) -> tuple[float, list[int]]:
    """The gain, up to `most`, at which an image fills a frame, and its height and width then."""
    gain = min(frame[0] / shape[0], frame[1] / shape[1], most)
    return gain, [max(1, round(side * gain)) for side in shape[:2]]


def letterbox_shape(shape: Sequence[int], frame: Sequence[int], stride: int) -> list[int]:
    """That of what `letterbox` makes of an image by default."""
    return [inner + (outer - inner) % stride for outer, inner in zip(frame, _fitted(shape, frame)[1])]


def letterbox(
    im: np.ndarray,
    new_shape: int | Sequence[int] = (640, 640),
    color: Sequence[int] = (GREY,) * 3,
    auto: bool = True,
    scaleFill: bool = False,
    scaleup: bool = True,
    stride: int = 32,
) -> tuple[np.ndarray, tuple[float, float], tuple[float, float]]:
    """Fit an image into `new_shape`, keeping its proportions. Returns it, its (x, y) gain and its (x, y) padding.

    With `auto` it is padded only to the next multiple of `stride`; otherwise `scaleFill` stretches it instead.
    """
    frame = (new_shape, new_shape) if isinstance(new_shape, int) else (new_shape[0], new_shape[1])
    original = im.shape[:2]
    if scaleFill and not auto:
        return resize(im, frame), (frame[1] / original[1], frame[0] / original[0]), (0.0, 0.0)
    gain, fitted = _fitted(original, frame, math.inf if scaleup else 1.0)
    spare = [(outer - inner) % int(stride) if auto else outer - inner for outer, inner in zip(frame, fitted)]
    boxed = pad_centred(resize(im, fitted), [inner + extra for inner, extra in zip(fitted, spare)], color)
    return boxed, (gain, gain), (spare[1] / 2, spare[0] / 2)
