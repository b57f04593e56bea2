"""LabelMe's JSON, one file an image."""

import json
import math
from collections.abc import Iterable
from typing import Any

from asymyolo.utils import limits
from asymyolo.utils.datasets.frames import box_around, label_frame, upright_box
from asymyolo.utils.datasets.records import ERROR, ImageLabels, Vocabulary
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.files import read_text

NO_AREA = ("point", "points", "line", "linestrip")
NO_OBJECT = ("_background_", "__ignore__")  # LabelMe's own words


def _document(path: str) -> dict[str, Any]:
    """Any other JSON beside an image, such as a camera's notes, counts as having no shapes."""
    try:
        document = json.loads(read_text(path, limits.LABELME_BYTES))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: bad JSON: {error.msg}") from error
    except RecursionError as error:
        raise UserError(f"{path}: bad JSON: it is nested too deeply") from error
    if isinstance(document, list) and any(isinstance(item, dict) and "annotations" in item for item in document):
        raise UserError(
            f"{path}: CreateML's JSON is not a label file of one image; give its folder as --data, with no data YAML"
        )
    if not isinstance(document, dict) or "shapes" not in document:
        return {"shapes": []}
    shapes = document["shapes"]
    if not isinstance(shapes, list) or not all(isinstance(shape, dict) and "label" in shape for shape in shapes):
        raise UserError(f"{path}: not LabelMe's JSON, in which each of the shapes has a label")
    return document


def _name(shape: dict[str, Any]) -> str:
    return "" if shape["label"] is None else str(shape["label"]).strip()


def _is_object(shape: dict[str, Any]) -> bool:
    return shape.get("shape_type") not in NO_AREA and _name(shape) not in NO_OBJECT


def labelme_names(path: str) -> Iterable[str]:
    return [_name(shape) for shape in _document(path)["shapes"] if _is_object(shape)]


def _points(shape: dict[str, Any]) -> list[tuple[float, float]]:
    """Points whose box is the shape's. The ValueError or TypeError means that it has none."""
    points = [(float(x), float(y)) for x, y in shape.get("points", [])]
    if len(points) < 2 or not math.isfinite(sum(map(sum, points))):
        raise ValueError
    if shape.get("shape_type") == "circle":  # its middle, and a point on its edge
        (x, y), radius = points[0], math.dist(points[0], points[1])
        return [(x - radius, y - radius), (x + radius, y + radius)]
    return points


def read_labelme(path: str, vocabulary: Vocabulary, shape: tuple[int, int]) -> ImageLabels:
    """Polygons that share a label and a `group_id` are the parts of one object."""
    document, labels = _document(path), ImageLabels(path, "shape")
    frame = label_frame(document.get("imageWidth"), document.get("imageHeight"), shape, path)
    objects: dict[tuple[str, str], tuple[int, list[tuple[float, float]]]] = {}
    for number, item in enumerate(document["shapes"], start=1):
        if not _is_object(item):
            labels.report("no area", number)
            continue
        if not _name(item):
            labels.report(ERROR, number, "the shape has no label")
            continue
        is_part = item.get("group_id") is not None and item.get("shape_type") in (None, "polygon", "mask")
        group = str(item["group_id"]) if is_part else f"alone {number}"
        try:
            points = _points(item)
        except (TypeError, ValueError):
            labels.report(ERROR, number, f"points must be two or more pairs of numbers, not {item.get('points')}")
        else:
            objects.setdefault((_name(item), group), (number, []))[1].extend(points)
    for (name, _), (number, points) in objects.items():
        labels.add_named(number, name, vocabulary, upright_box(box_around(points), 0, frame))
    return labels
