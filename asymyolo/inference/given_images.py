"""Images as a program has them, for the API."""

import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from asymyolo.utils import limits
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.files import safe_name
from asymyolo.utils.io.images import decode_image, from_pillow, is_deep, read_image
from asymyolo.utils.io.pixel_depth import to_bytes
from asymyolo.utils.secrets import is_url, note_secrets, redact


def _from_array(array: np.ndarray) -> np.ndarray:
    """RGB, RGBA or grey values, with channels first or last, as BGR bytes."""
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or not array.size or (array.ndim == 3 and array.shape[2] > 4):
        raise UserError(f"an array of shape {array.shape} is not an image; pass several images as a list")
    limits.require_within(array.shape[0] * array.shape[1], limits.IMAGE_PIXELS, "image: pixels")
    array = np.atleast_3d(to_bytes(array[..., :3] if array.ndim == 3 else array))
    grey = array.shape[2] < 3
    return cv2.cvtColor(array[..., :1] if grey else array[..., :3], cv2.COLOR_GRAY2BGR if grey else cv2.COLOR_RGB2BGR)


def given_image(item: Any, index: int) -> tuple[np.ndarray, str]:
    """An input as BGR bytes, and a file name for it."""
    if isinstance(item, str):
        note_secrets(item)
    if is_url(item):
        from asymyolo.utils.io.downloads import download

        with tempfile.TemporaryDirectory() as folder:
            path = download(item, Path(folder, safe_name(Path(redact(item)).name)), limits.IMAGE_BYTES)
            return given_image(path, index)
    if isinstance(item, str | Path):
        return read_image(Path(item).expanduser()), Path(item).with_suffix(".jpg").name
    if isinstance(item, Image.Image):
        limits.require_within(item.width * item.height, limits.IMAGE_PIXELS, "image: pixels")
        file = getattr(item, "filename", "")
        # Pillow would cut a deep colour image to 8 bits, so one that it has not read yet is read as its file is.
        unread = file and getattr(item, "tile", None) and is_deep(item) and item.tell() == 0
        return read_image(file) if unread else from_pillow(item), Path(file or f"image{index}").with_suffix(".jpg").name
    if isinstance(item, np.ndarray):
        return _from_array(item), f"image{index}.jpg"
    if isinstance(item, bytes | bytearray | memoryview) or hasattr(item, "read"):
        content = item.read(limits.IMAGE_BYTES + 1) if hasattr(item, "read") else item
        if not isinstance(content, str):
            return decode_image(bytes(content)), f"image{index}.jpg"
    raise UserError(f"expected a path, URL, PIL image, RGB array, bytes or binary file, not {type(item).__name__}")
