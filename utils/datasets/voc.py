"""Pascal VOC XML, one file an image."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from asymyolo.utils import limits
from asymyolo.utils.datasets.frames import box_around, label_frame, upright_box
from asymyolo.utils.datasets.records import ERROR, ImageLabels, Vocabulary
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.files import read_text

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_xml(path: str | Path, limit: int) -> Element:
    limits.require_within(os.path.getsize(path), limit, f"{path}: bytes")
    try:
        return ElementTree.parse(path).getroot()
    except DefusedXmlException as error:
        raise UserError(f"{path}: not plain, well-formed XML: {error}") from error
    except (ValueError, LookupError) as error:
        with open(path, "rb") as file:
            declared = file.readline(100).partition(b">")[0].decode("ascii", "replace")
        raise UserError(
            f"{path}: its encoding cannot be read ({declared}>); save it as UTF-8, and say so there"
        ) from error
    except ParseError as error:
        read_text(path, limit)  # names the encoding, if that is the cause
        raise UserError(f"{path}: not plain, well-formed XML: {error}") from error


def _document(path: str) -> Element:
    document = read_xml(path, limits.LABEL_BYTES)
    if document.tag != "annotation":
        raise UserError(f"{path}: not Pascal VOC, as it starts with <{document.tag}> and not <annotation>")
    return document


def _read_rotated_box(item: Element) -> tuple[float, ...]:
    """Return the corners and the angle in degrees of roLabelImg's robndbox."""
    x, y, width, height, radians = (
        float(item.findtext(f"robndbox/{key}", "")) for key in ("cx", "cy", "w", "h", "angle")
    )
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2, math.degrees(radians)


def voc_names(path: str) -> Iterable[str]:
    return [item.findtext("name", "").strip() for item in _document(path).iterfind("object")]


def read_voc(path: str, vocabulary: Vocabulary, shape: tuple[int, int]) -> ImageLabels:
    """Objects marked difficult become regions to ignore, as VOC's own scoring has it."""
    document = _document(path)
    width, height = label_frame(document.findtext("size/width"), document.findtext("size/height"), shape, path)
    labels = ImageLabels(path, "object")
    for number, item in enumerate(document.iterfind("object"), start=1):
        name = item.findtext("name", "").strip()
        texts = [item.findtext(f"bndbox/{corner}", "") for corner in CORNERS]
        try:
            if item.find("robndbox") is None:
                x1, y1, x2, y2 = map(float, texts)
                degrees = float(item.findtext("attributes/attribute[name='rotation']/value") or 0)
            else:
                x1, y1, x2, y2, degrees = _read_rotated_box(item)
        except ValueError:
            x1 = y1 = x2 = y2 = degrees = math.nan
        if not math.isfinite(x1 + y1 + x2 + y2 + degrees):
            labels.report(ERROR, number, f"bndbox needs {', '.join(CORNERS)} as numbers with a point, not {texts}")
        else:
            box = upright_box(box_around([(x1, y1), (x2, y2)]), degrees, (width, height))
            difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
            labels.add_named(number, name, vocabulary, box, crowd=difficult)
    return labels
