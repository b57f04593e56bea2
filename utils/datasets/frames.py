"""From a label file's pixel coordinates to upright boxes in parts of the image."""

import math
from collections.abc import Sequence
from typing import Any

from asymyolo.utils.errors import UserError


def label_frame(width: Any, height: Any, shape: Sequence[int], where: str) -> tuple[float, float]:
    """The (width, height) that a file states, so that labels survive a resize; the image's own if it states none."""
    try:
        stated = float(width or 0), float(height or 0)
    except (TypeError, ValueError) as error:
        raise UserError(f"{where}: the image size is '{width}' by '{height}', but must be numbers") from error
    if not min(stated) > 0:
        return shape[1], shape[0]
    if stated[0] != stated[1] and stated == tuple(shape):
        raise UserError(
            f"{where}: labelled at {stated[0]:g}x{stated[1]:g}, but upright the image is {shape[1]}x{shape[0]}; "
            "was it labelled without its EXIF rotation?"
        )
    return stated


def box_around(points: Sequence[tuple[float, float]]) -> tuple[float, ...]:
    xs, ys = zip(*points)
    return min(xs), min(ys), max(xs), max(ys)


def upright_box(corners: Sequence[float], degrees: float, frame: Sequence[float]) -> tuple[float, ...]:
    """The box around one that is turned about its middle, as CVAT stores it, in parts of a (width, height) frame."""
    left, top, right, bottom = corners
    if degrees % 180:
        cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
        width, height = right - left, bottom - top
        wider, taller = (width * cos + height * sin - width) / 2, (width * sin + height * cos - height) / 2
        left, top, right, bottom = left - wider, top - taller, right + wider, bottom + taller
    return left / frame[0], top / frame[1], right / frame[0], bottom / frame[1]
