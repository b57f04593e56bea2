"""YOLO label files: a row is `class cx cy w h [score] [track id]`, or a polygon `class x y x y x y ...`."""

import math
import os
from collections.abc import Iterable

from asymyolo.utils import limits
from asymyolo.utils.datasets.records import ERROR, ImageLabels, Vocabulary
from asymyolo.utils.io.files import read_text

FAR_OUTSIDE = 0.5  # a value this far beyond 0..1 is no rounding or loose box, but another unit
_IMAGES, _LABELS = f"{os.sep}images{os.sep}", f"{os.sep}labels{os.sep}"


def label_stem(image: str) -> str:
    """YOLOv5's rule for where an image's labels are, less the suffix: the last images/ becomes labels/."""
    before, found, after = os.path.splitext(image)[0].rpartition(_IMAGES)
    return before + _LABELS + after if found else after


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _parse(fields: list[str], nc: int) -> tuple[int, list[float]]:
    """A row's class and coordinates. The ValueError says what is wrong with it."""
    try:
        label, *values = map(float, fields)
    except ValueError:
        word = next(field for field in fields if not _is_number(field))
        if "," in word or ";" in word:
            raise ValueError(
                f"'{word}' has commas or semicolons; put spaces between values and points in them"
            ) from None
        hint = "; a row starts with the class's number, not its name" if word == fields[0] else ""
        raise ValueError(f"'{word}' is not a number{hint}") from None
    if not math.isfinite(label + sum(values)):
        raise ValueError("a value is NaN or infinite")
    if len(values) < 4:
        raise ValueError(f"{len(fields)} values, but a box needs 5: class, centre x, centre y, width, height")
    if len(values) == 6 and fields[-1].isdecimal() and values[-1] > 1 + FAR_OUTSIDE:  # a score, then a track id
        values.pop()
    if len(values) % 2 and not (0 <= values.pop() <= 1 or fields[-1].isdecimal() or fields[-1] == "-1"):
        raise ValueError(f"{len(fields)} values, and the last is neither a score from 0 to 1 nor a track id")
    if not label.is_integer() or label < 0:
        raise ValueError(f"the class is {fields[0]}, but must be a whole number from 0")
    if label >= nc:
        hint = "; do the ids start from 1?" if label == nc else ""
        raise ValueError(f"class {label:.0f} is not among the {nc} names, which are numbered 0 to {nc - 1}{hint}")
    if max(values) > 1 + FAR_OUTSIDE or min(values) < -FAR_OUTSIDE:
        raise ValueError(f"{max(values, key=abs):g} looks like pixels; divide by the image's width and height")
    if len(values) == 4 and min(values[2:]) < 0:
        raise ValueError("the width or height is negative")
    return int(label), values


def _without_keypoints(fields: list[str], keypoint_values: int) -> list[str]:
    if not keypoint_values or len(fields) <= 6:
        return fields
    if len(fields) - keypoint_values not in (5, 6):
        raise ValueError(f"{len(fields)} values, but kpt_shape asks for a class, a box and {keypoint_values} more")
    return fields[:5]


def yolo_numbers(path: str) -> Iterable[str]:
    """The classes of the rows that can be read. The others are refused when the labels are."""
    return [str(row.label) for row in read_yolo(path, Vocabulary([], limits.CLASSES)).rows]


def read_yolo(path: str, vocabulary: Vocabulary, shape: tuple[int, int] | None = None) -> ImageLabels:
    """The keypoints of a pose dataset are passed over. Rows are in parts of the image, so `shape` is not needed."""
    labels = ImageLabels(path)
    for number, line in enumerate(read_text(path, limits.LABEL_BYTES).split("\n"), start=1):
        if not (fields := line.split()):
            continue
        try:
            label, values = _parse(_without_keypoints(fields, vocabulary.keypoint_values), vocabulary.nc)
        except ValueError as error:
            labels.report(ERROR, number, str(error))
            continue
        if len(values) == 4:
            x, y, width, height = values
            labels.add(number, label, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
        else:
            xs, ys = values[::2], values[1::2]
            labels.add(number, label, (min(xs), min(ys), max(xs), max(ys)), values)
    return labels
