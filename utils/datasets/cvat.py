"""CVAT's own XML, "for images" or "for video": one file for many images."""

import math
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from asymyolo.utils import limits
from asymyolo.utils.datasets.annotation_file import AnnotationFile
from asymyolo.utils.datasets.frames import box_around, label_frame, upright_box
from asymyolo.utils.datasets.records import ERROR, ImageLabels, Vocabulary
from asymyolo.utils.datasets.voc import read_xml
from asymyolo.utils.errors import UserError
from asymyolo.utils.io import cache

WITH_AREA = ("box", "polygon", "ellipse", "mask")


def is_cvat(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return next(ElementTree.iterparse(file, ["start"]))[1].tag == "annotations"
    except (ParseError, ValueError, LookupError):
        return False


def _corners(shape: Element) -> tuple[float, ...]:
    """In pixels, before the turn that a box may have. The ValueError means that a value is no number."""

    def values(*names: str) -> list[float]:
        return [float(shape.get(name, "")) for name in names]

    if shape.tag == "box":
        left, top, right, bottom = values("xtl", "ytl", "xbr", "ybr")
        return box_around([(left, top), (right, bottom)])
    if shape.tag == "mask":
        left, top, width, height = values("left", "top", "width", "height")
        return left, top, left + width, top + height
    if shape.tag == "ellipse":
        (x, y, across, down), turn = values("cx", "cy", "rx", "ry"), math.radians(float(shape.get("rotation", 0)))
        cos, sin = math.cos(turn), math.sin(turn)
        across, down = math.hypot(across * cos, down * sin), math.hypot(across * sin, down * cos)
        return x - across, y - down, x + across, y + down
    pairs = (point.split(",") for point in shape.get("points", "").split(";"))
    return box_around([(float(x), float(y)) for x, y in pairs])


class _Image(NamedTuple):
    name: str
    subset: str
    width: str | None
    height: str | None
    shapes: list[tuple[str, Element]]  # each with its label


def _label(element: Element) -> str:
    return element.get("label", "").strip()


def _images(document: Element) -> list[_Image]:
    return [
        _Image(
            image.get("name", "").replace("\\", "/"),
            image.get("subset", ""),
            image.get("width"),
            image.get("height"),
            [(_label(shape), shape) for shape in image if shape.tag != "tag"],
        )
        for image in document.iterfind("image")
    ]


def _video_frames(document: Element, path: Path) -> list[_Image]:
    """The frames that a track passes through. An export has every one of them, not only the key frames."""
    if len({track.get("task_id") for track in document.iterfind("track")}) > 1:
        raise UserError(f"{path} has the tracks of several videos; export the project as 'CVAT for images'")
    shapes = defaultdict(list)
    for track in document.iterfind("track"):
        for shape in track:
            if shape.get("outside") != "1":
                shapes[shape.get("frame", "").zfill(6)].append((_label(track), shape))
    width, height = (document.findtext(f".//original_size/{side}") for side in ("width", "height"))
    return [_Image(f"frame_{frame}.png", "", width, height, shapes[frame]) for frame in sorted(shapes)]


def _parse(path: Path) -> tuple[list[_Image], list[str]]:
    """The images, and the classes that have an area."""
    document = read_xml(path, limits.CVAT_XML_BYTES)
    if document.tag != "annotations":
        raise UserError(f"{path}: not CVAT's XML, as it starts with <{document.tag}> and not <annotations>")
    images = _images(document) or _video_frames(document, path)
    declared = [
        label.findtext("name", "").strip()
        for label in document.iterfind("meta/*/labels/label")
        if label.findtext("type", "any") in ("any", "rectangle", *WITH_AREA)
    ]
    used = {name for image in images for name, shape in image.shapes if shape.tag in WITH_AREA}
    return images, list(dict.fromkeys([*declared, *sorted(used)]))


class CvatFile(AnnotationFile):
    """Its files and classes come from the cache if they can. It is then parsed only if labels are asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        files, subsets, self.names = cache.remembered([path, __file__], self._index)
        self.files, self.subsets = dict(enumerate(files)), dict(enumerate(subsets))

    @cached_property
    def _content(self) -> tuple[list[_Image], list[str]]:
        return _parse(self.path)

    def _index(self) -> list[list[str]]:
        images, names = self._content
        return [[image.name for image in images], [image.subset for image in images], names]

    def labels(self, key: int, vocabulary: Vocabulary, shape: tuple[int, int]) -> ImageLabels:
        image = self._content[0][key]
        labels = ImageLabels(f"{self.path}, image {image.name}", "shape")
        frame = label_frame(image.width, image.height, shape, labels.file)
        for number, (name, item) in enumerate(image.shapes, start=1):
            if item.tag not in WITH_AREA:
                labels.report("no area", number, f"a {item.tag} is not read as a box")
                continue
            try:
                corners, degrees = _corners(item), float(item.get("rotation", 0)) * (item.tag == "box")
            except ValueError:
                corners, degrees = (), math.nan
            if math.isfinite(sum(corners) + degrees):
                labels.add_named(number, name, vocabulary, upright_box(corners, degrees, frame))
            else:
                labels.report(ERROR, number, f"the {item.tag} needs its place as numbers with a point: {item.attrib}")
        return labels
