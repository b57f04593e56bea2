"""Parsers for `BoxListFile`: Roboflow's CSV, CreateML's JSON, and the metadata.jsonl of Hugging Face's ImageFolder."""

import csv
import io
import json
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

from asymyolo.utils import limits
from asymyolo.utils.datasets.annotation_file import NamedBox
from asymyolo.utils.datasets.voc import CORNERS
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.files import read_text

CSV_COLUMNS = ("filename", "class", *CORNERS)


def read_csv_rows(path: Path) -> list[dict[str, str]]:
    """Return the rows that are not empty, by the header's names. A spreadsheet may have changed the delimiter."""
    text = read_text(path, limits.COCO_JSON_BYTES).lstrip()
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    header, *rows = ([cell.strip() for cell in row] for row in reader)
    if len(header) < 2 or any(any(row[len(header) :]) for row in rows):
        raise UserError(f"{path}: the first line must be a header that names every column")
    return [dict(zip_longest(header, row[: len(header)], fillvalue="")) for row in rows if any(row)]


def parse_roboflow_csv(path: Path) -> dict[str, list[NamedBox]]:
    """A row without a class and corners lists an image that has no objects."""
    boxes: dict[str, list[NamedBox]] = defaultdict(list)
    for row in read_csv_rows(path):
        image_boxes = boxes[row["filename"]]
        if any(row[column] for column in CSV_COLUMNS[1:]):
            corners = tuple(float(row[corner]) for corner in CORNERS)
            image_boxes.append(NamedBox(row["class"], corners, (row.get("width"), row.get("height"))))
    return dict(boxes)


def parse_createml(path: Path) -> dict[str, list[NamedBox]]:
    boxes: dict[str, list[NamedBox]] = defaultdict(list)
    for entry in json.loads(read_text(path, limits.COCO_JSON_BYTES)):
        image_boxes = boxes[entry["image"] if "image" in entry else entry["imagefilename"]]
        for item in entry["annotations"] if "annotations" in entry else entry["annotation"]:
            x, y, width, height = (float(item["coordinates"][key]) for key in ("x", "y", "width", "height"))
            corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            image_boxes.append(NamedBox((item["label"] or "").strip(), corners))
    return dict(boxes)


def parse_image_folder_metadata(path: Path) -> dict[str, list[NamedBox]]:
    """Boxes are COCO's: left, top, width and height."""
    boxes: dict[str, list[NamedBox]] = defaultdict(list)
    for line in filter(str.strip, read_text(path, limits.COCO_JSON_BYTES).split("\n")):
        entry = json.loads(line)
        image_boxes, objects = boxes[entry["file_name"]], entry["objects"]
        key = next((key for key in ("category", "label", "labels") if key in objects), "categories")
        for category, bbox in zip(objects[key], objects["bbox"], strict=True):
            left, top, width, height = map(float, bbox)
            is_float_index = isinstance(category, float) and category.is_integer()  # as pandas may write it
            name = "" if category is None else str(int(category) if is_float_index else category).strip()
            image_boxes.append(NamedBox(name, (left, top, left + width, top + height)))
    return dict(boxes)
