"""Label Studio's own exports, as JSON, JSON-MIN or CSV. Coordinates are percentages of the image's sides."""

import json
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from asymyolo.utils import limits
from asymyolo.utils.datasets.annotation_file import NamedBox
from asymyolo.utils.datasets.box_lists import read_csv_rows
from asymyolo.utils.datasets.frames import box_around
from asymyolo.utils.datasets.image_lookup import walk
from asymyolo.utils.io.files import read_text
from asymyolo.utils.io.images import PICTURES

Region = dict[str, Any]


def _read_region(region: Region) -> NamedBox:
    names = region.get("rectanglelabels") or region.get("polygonlabels")
    if not names:
        return NamedBox(None)
    frame = (region["original_width"], region["original_height"])
    scale_x, scale_y = (side / 100 for side in frame)
    if "points" in region:
        points = [(x * scale_x, y * scale_y) for x, y in region["points"]]
    else:  # a rectangle, rotated clockwise about its top-left corner
        angle = math.radians(region.get("rotation") or 0)
        cos, sin = math.cos(angle), math.sin(angle)
        offsets = [(x, y) for x in (0, region["width"] * scale_x) for y in (0, region["height"] * scale_y)]
        left, top = region["x"] * scale_x, region["y"] * scale_y
        points = [(left + x * cos - y * sin, top + x * sin + y * cos) for x, y in offsets]
    return NamedBox(names[0].strip(), box_around(points), frame)


def _get_file_name(url: str, local_names: set[str]) -> str:
    parts = urlsplit(url)
    if local_paths := parse_qs(parts.query).get("d"):  # a file in local storage
        return local_paths[0]
    name = unquote(parts.path).rpartition("/")[2]
    # An upload gets a random prefix, which the user's original lacks.
    return name if name in local_names else re.sub(r"^[0-9a-f]{8}-", "", name)


def _find_image_url(fields: dict[str, Any]) -> str:
    urls = (value for value in fields.values() if isinstance(value, str) and any(map(value.lower().count, PICTURES)))
    return fields.get("image") or next(urls, None) or fields["image"]


def _collect_boxes(path: Path, tasks: Iterable[tuple[str, list[Region]]]) -> dict[str, list[NamedBox]]:
    """If an image was annotated several times, the last annotation counts."""
    local_names = set(map(os.path.basename, walk(path.parent, PICTURES)))
    return {_get_file_name(url, local_names): list(map(_read_region, regions)) for url, regions in tasks}


def _list_flat_regions(fields: dict[str, Any]) -> list[Region]:
    lists = (value for value in fields.values() if isinstance(value, list))
    return [item for items in lists for item in items if isinstance(item, dict) and "original_width" in item]


def parse_label_studio_json(path: Path) -> dict[str, list[NamedBox]]:
    """A task that has no annotation is left out: it is not known to be background."""
    tasks = []
    for task in json.loads(read_text(path, limits.COCO_JSON_BYTES)):
        if "data" not in task:  # JSON-MIN
            tasks.append((_find_image_url(task), _list_flat_regions(task)))
            continue
        for annotation in task.get("annotations", []):
            if not annotation.get("was_cancelled"):
                regions = [result | result["value"] for result in annotation["result"] if "value" in result]
                tasks.append((_find_image_url(task["data"]), regions))
    return _collect_boxes(path, tasks)


def parse_label_studio_csv(path: Path) -> dict[str, list[NamedBox]]:
    rows = (
        {key: json.loads(cell) if cell.startswith("[{") else cell for key, cell in row.items()}
        for row in read_csv_rows(path)
        if row.get("annotation_id") != ""
    )
    return _collect_boxes(path, ((_find_image_url(row), _list_flat_regions(row)) for row in rows))
