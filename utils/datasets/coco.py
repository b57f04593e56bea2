"""COCO JSON: one file for many images."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from asymyolo.utils import limits
from asymyolo.utils.datasets.annotation_file import AnnotationFile
from asymyolo.utils.datasets.frames import label_frame, upright_box
from asymyolo.utils.datasets.records import ERROR, ImageLabels, Vocabulary
from asymyolo.utils.errors import UserError
from asymyolo.utils.io import cache
from asymyolo.utils.io.files import natural_order, read_text

# COCO numbers its 80 classes from 1 to 90, with gaps.
COCO_CATEGORY_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


class _Annotation(NamedTuple):
    """What is kept of one. Its outline, which is most of a COCO file, is let go as soon as it is parsed."""

    image: Any
    category: Any
    bbox: Any
    area: Any
    crowd: Any
    degrees: Any


def _around(polygons: Any) -> list[float] | None:
    try:
        xs, ys = ([value for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
        return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    except (TypeError, ValueError):
        return None


def _compact(entry: dict[str, Any]) -> Any:
    if "image_id" not in entry or "file_name" in entry:
        return entry
    attributes = entry.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    category, bbox, area, crowd = map(entry.get, ("category_id", "bbox", "area", "iscrowd"))
    if not bbox and isinstance(polygons := entry.get("segmentation"), list):
        bbox = _around(polygons)
    return _Annotation(entry["image_id"], category, bbox, area, crowd, degrees)


class _Content(NamedTuple):
    files: dict[Any, str]  # by image id
    categories: dict[Any, str]  # by rising id
    frames: dict[Any, tuple[Any, Any]]  # the width and height that each image is said to have
    annotations: dict[Any, list[_Annotation]]


def _match_id(identifier: Any, known: Mapping[Any, Any]) -> Any:
    """Return the key of `known` that is `identifier`, also if only one of the two is written as text."""
    if identifier in known:
        return identifier
    other_form = int(identifier) if isinstance(identifier, str) and identifier.isdecimal() else str(identifier)
    return other_form if other_form in known else identifier


def _read_categories(document: dict[str, Any]) -> dict[Any, str]:
    """Return the names by rising id, without the unused parent category that Roboflow adds."""
    used_ids = {str(annotation.category) for annotation in document.get("annotations", [])}
    parents = {entry.get("supercategory") for entry in document["categories"]}
    return {
        entry["id"]: str(entry["name"]).strip()
        for entry in sorted(document["categories"], key=lambda entry: _get_sort_key(entry["id"]))
        if not (entry.get("supercategory") == "none" and entry["name"] in parents and str(entry["id"]) not in used_ids)
    }


def _get_sort_key(identifier: Any) -> Any:
    return natural_order(identifier) if isinstance(identifier, str) else identifier


def _parse(path: Path) -> _Content:
    try:
        document = json.loads(read_text(path, limits.COCO_JSON_BYTES), object_hook=_compact)
        content = _Content(
            {image["id"]: image["file_name"].replace("\\", "/") for image in document["images"]},
            _read_categories(document),
            {image["id"]: (image.get("width"), image.get("height")) for image in document["images"]},
            defaultdict(list),
        )
        for annotation in document.get("annotations", []):
            content.annotations[_match_id(annotation.image, content.files)].append(annotation)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: bad JSON: {error.msg}") from error
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path}: not COCO JSON, with images, annotations and categories ({error!r})") from error
    if len(content.files) < len(document["images"]):
        raise UserError(f"{path}: two images have the same id")
    if strays := content.annotations.keys() - content.files.keys():
        raise UserError(f"{path}: annotations refer to image_id {strays.pop()!r}, which is not among its images")
    return content


class CocoFile(AnnotationFile):
    """Its files and categories come from the cache if they can. It is then parsed only if labels are asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.subsets = {}  # a COCO file is one split
        self.files, self.categories = map(dict, cache.remembered([path, __file__], self._index))
        self.names = list(dict.fromkeys(self.categories.values()))

    def _index(self) -> list[list[tuple[Any, str]]]:
        return [list(self._content.files.items()), list(self._content.categories.items())]

    @cached_property
    def _content(self) -> _Content:
        return _parse(self.path)

    def category_ids(self, names: Sequence[str]) -> list[int]:
        """The file's id for each class; -1 for a class that it lacks."""
        by_name = {name: key for key, name in self.categories.items()}
        return [by_name.get(name, -1) for name in names]

    def labels(self, key: Any, vocabulary: Vocabulary, shape: tuple[int, int]) -> ImageLabels:
        """One image's. Categories are matched to classes by name."""
        labels = ImageLabels(f"{self.path}, image {key}", "annotation")
        width, height = label_frame(*self._content.frames[key], shape, labels.file)
        for number, annotation in enumerate(self._content.annotations.get(key, []), start=1):
            try:
                x, y, w, h = map(float, annotation.bbox)
                area = float(annotation.area or -1) * shape[0] * shape[1] / (width * height)
                crowd, degrees = bool(int(annotation.crowd or 0)), float(annotation.degrees or 0)
            except (TypeError, ValueError):
                x = y = w = h = area = degrees = math.nan
            name = self.categories.get(_match_id(annotation.category, self.categories))
            if not math.isfinite(x + y + w + h + area + degrees) or min(w, h) < 0:
                labels.report(ERROR, number, f"bbox must be left, top, width and height, not {annotation.bbox}")
            elif name is None:
                labels.report(ERROR, number, f"category_id {annotation.category!r} is not among the file's categories")
            else:
                box = upright_box((x, y, x + w, y + h), degrees, (width, height))
                labels.add_named(number, name, vocabulary, box, crowd, area)
        return labels
