"""The tables of label formats. A new format is a reader and a row here."""

import contextlib
import os
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from asymyolo.utils import limits
from asymyolo.utils.datasets import box_lists, label_studio
from asymyolo.utils.datasets.annotation_file import AnnotationFile, BoxListFile, contains_all
from asymyolo.utils.datasets.coco import CocoFile
from asymyolo.utils.datasets.cvat import CvatFile, is_cvat
from asymyolo.utils.datasets.labelme import labelme_names, read_labelme
from asymyolo.utils.datasets.pixel_rows import DOTA, KITTI, VISDRONE
from asymyolo.utils.datasets.records import ImageLabels, Vocabulary
from asymyolo.utils.datasets.voc import read_voc, voc_names
from asymyolo.utils.datasets.yolo import read_yolo, yolo_numbers
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.files import read_lines

SNIFFED_FILE_COUNT = 20  # of a directory


class FileFormat(NamedTuple):
    """A format with one file for each image."""

    name: str  # as a data YAML has it
    title: str
    suffix: str
    read: Callable[[str, Vocabulary, tuple[int, int]], ImageLabels]  # is given the image's height and width
    classes: Callable[[str], Iterable[str]]  # the names in a file, or the indices
    has_class_indices: bool = False
    matches_line: Callable[[str], bool] | None = None  # None for the default format of its suffix


class AnnotationFormat(NamedTuple):
    """A format with one file for many images."""

    title: str
    suffix: str
    matches: Callable[[str], bool]  # without parsing, so the file may yet be refused
    open: Callable[[Path], AnnotationFile]


def _match_markers(*markers: str) -> Callable[[str], bool]:
    return lambda path: contains_all(path, *(marker.encode() for marker in markers))


YOLO = FileFormat("yolo", "YOLO", ".txt", read_yolo, yolo_numbers, has_class_indices=True)
FILE_FORMATS = (
    YOLO,
    FileFormat("voc", "Pascal VOC", ".xml", read_voc, voc_names),
    FileFormat("labelme", "LabelMe", ".json", read_labelme, labelme_names),
    FileFormat("kitti", "KITTI", ".txt", KITTI.read, KITTI.list_classes, False, KITTI.matches),
    FileFormat("visdrone", "VisDrone", ".txt", VISDRONE.read, VISDRONE.list_classes, True, VISDRONE.matches),
    FileFormat("dota", "DOTA", ".txt", DOTA.read, DOTA.list_classes, False, DOTA.matches),
)
ANNOTATION_FORMATS = (  # the first of each suffix is its default
    AnnotationFormat("COCO", ".json", _match_markers('"file_name"', '"categories"'), CocoFile),
    AnnotationFormat("CVAT's XML", ".xml", is_cvat, CvatFile),
    *(
        AnnotationFormat(title, suffix, _match_markers(*markers), partial(BoxListFile, parse))
        for title, suffix, markers, parse in (
            ("Roboflow CSV", ".csv", box_lists.CSV_COLUMNS, box_lists.parse_roboflow_csv),
            ("Label Studio CSV", ".csv", ['labels""', "original_width"], label_studio.parse_label_studio_csv),
            ("Label Studio JSON", ".json", ['labels"', '"original_width"'], label_studio.parse_label_studio_json),
            ("CreateML", ".json", ['"coordinates"', '"label"', '"image'], box_lists.parse_createml),
            ("ImageFolder", ".jsonl", ['"file_name"', '"bbox"'], box_lists.parse_image_folder_metadata),
        )
    ),
)
_DEFAULT_BY_SUFFIX = {row.suffix: row for row in FILE_FORMATS if row.matches_line is None}
LABEL_SUFFIXES = tuple(_DEFAULT_BY_SUFFIX)
ANNOTATION_SUFFIXES = tuple(dict.fromkeys(row.suffix for row in ANNOTATION_FORMATS))


@cache
def _sniff_text_format(directory: str) -> FileFormat:
    """Return the format of most of the first rows of some text files in `directory`."""
    with os.scandir(directory) as entries:
        paths = list(
            islice((entry.path for entry in entries if entry.name.lower().endswith(".txt")), SNIFFED_FILE_COUNT)
        )
    lines = []
    for path in paths:
        with contextlib.suppress(UserError, OSError):  # it is reported when its labels are read
            lines += read_lines(path, limits.LABEL_BYTES)[:1]
    matching = (row for row in FILE_FORMATS if row.matches_line and 2 * sum(map(row.matches_line, lines)) > len(lines))
    return next(matching, YOLO)


def clear_format_cache() -> None:
    """Call this before a dataset is read: its directories may have changed since this process last saw them."""
    _sniff_text_format.cache_clear()


def file_format(path: str) -> FileFormat:
    suffix = path[path.rfind(".") :].lower()
    if suffix == YOLO.suffix:
        with contextlib.suppress(OSError):
            return _sniff_text_format(os.path.dirname(path))
    return _DEFAULT_BY_SUFFIX[suffix]


def detect_annotation_format(path: str | Path) -> AnnotationFormat | None:
    rows = (row for row in ANNOTATION_FORMATS if str(path).lower().endswith(row.suffix))
    return next((row for row in rows if row.matches(str(path))), None)


def get_annotation_format(path: Path) -> AnnotationFormat:
    """For a file that the user named. If it matches no format, the default's reader says what is wrong with it."""
    defaults = (row for row in ANNOTATION_FORMATS if row.suffix == path.suffix.lower())
    return detect_annotation_format(path) or next(defaults, ANNOTATION_FORMATS[0])


def open_annotation_file(path: Path) -> AnnotationFile:
    return get_annotation_format(path).open(path)
