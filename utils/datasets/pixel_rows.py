"""Text formats with one file per image and one object per row, in pixels: KITTI, VisDrone and DOTA."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from asymyolo.utils import limits
from asymyolo.utils.datasets.frames import box_around, upright_box
from asymyolo.utils.datasets.records import ERROR, ImageLabels, Vocabulary
from asymyolo.utils.io.files import read_text

_NUMBER = r"[-+]?[\d.]+(?:e[-+]?\d+)?"
_DOTA_HEADERS = ("imagesource:", "gsd:")


class PixelRow(NamedTuple):
    label: str | int | None  # a class name, a class index, or None for a region that is no object
    corners: tuple[float, ...]
    is_difficult: bool = False


def _parse_kitti_row(line: str) -> PixelRow:
    name, _, _, _, *values = line.split()
    return PixelRow(None if name == "DontCare" else name, tuple(map(float, values[:4])))


def _parse_visdrone_row(line: str) -> PixelRow:
    """Categories count from 1. A score of 0 marks an ignored region, or the category "others"."""
    left, top, width, height, score, category = map(int, line.split(",")[:6])
    return PixelRow(category - 1 if score and category else None, (left, top, left + width, top + height))


def _parse_dota_row(line: str) -> PixelRow:
    fields = line.split()
    values = list(map(float, fields[:8]))
    return PixelRow(fields[8], box_around(list(zip(values[::2], values[1::2]))), fields[9:] not in ([], ["0"]))


class PixelRowReader(NamedTuple):
    pattern: str  # of a whole row
    columns: str  # for error messages
    parse_row: Callable[[str], PixelRow]

    def matches(self, line: str) -> bool:
        return re.fullmatch(self.pattern, line) is not None

    def _iterate_rows(self, path: str) -> Iterator[tuple[int, PixelRow | None]]:
        """Yield each line's number with its row, or with None if it is malformed."""
        for number, line in enumerate(map(str.strip, read_text(path, limits.LABEL_BYTES).split("\n")), start=1):
            if line and not line.startswith(_DOTA_HEADERS):
                try:
                    yield number, self.parse_row(line) if self.matches(line) else None
                except ValueError:
                    yield number, None

    def list_classes(self, path: str) -> list[str]:
        return [str(row.label) for _, row in self._iterate_rows(path) if row and row.label is not None]

    def read(self, path: str, vocabulary: Vocabulary, shape: tuple[int, int]) -> ImageLabels:
        labels = ImageLabels(path)
        for number, row in self._iterate_rows(path):
            if row is None or not math.isfinite(sum(row.corners)):
                labels.report(ERROR, number, f"expected {self.columns}")
            elif row.label is None:
                labels.report("no area", number)
            elif isinstance(row.label, str):
                box = upright_box(row.corners, 0, shape[::-1])
                labels.add_named(number, row.label, vocabulary, box, crowd=row.is_difficult)
            elif row.label < vocabulary.nc:
                labels.add(number, row.label, upright_box(row.corners, 0, shape[::-1]))
            else:
                labels.report(ERROR, number, f"category {row.label + 1} exceeds the {vocabulary.nc} names")
        return labels


KITTI = PixelRowReader(rf"[^\d\s]\S*(\s+{_NUMBER}){{14,15}}", "KITTI's class name and 14 numbers", _parse_kitti_row)
VISDRONE = PixelRowReader(r"-?\d+(,\s*-?\d+){7},?", "VisDrone's 8 integers with commas", _parse_visdrone_row)
DOTA = PixelRowReader(
    rf"imagesource:.*|({_NUMBER}\s+){{8}}[^\d\s]\S*(\s+\d)?", "DOTA's 8 coordinates and a class", _parse_dota_row
)
