"""Boxes, labels and keypoints on images."""

import colorsys
import math
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache

import cv2
import numpy as np

from asymyolo.utils.augmentations import resize
from asymyolo.utils.detections import Detections
from asymyolo.utils.pictures.fonts import legible

CELL_SIDE, CAPTION_HEIGHT = 400, 18  # on a contact sheet
_FONT_LOCK = threading.Lock()


def class_colour(label: int) -> tuple[int, int, int]:
    """BGR. Steps of the golden angle keep neighbouring classes far apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb((0.58 + label * 0.381966) % 1, 0.85, 0.78 + 0.17 * (label % 2))
    return round(255 * blue), round(255 * green), round(255 * red)


def _text_mask(text: str, height: int) -> np.ndarray:
    if text.isascii():  # OpenCV's own font needs no font search, and so no slow import
        font, weight = cv2.FONT_HERSHEY_SIMPLEX, max(1, height // 14)
        scale = height / 36
        mask = np.zeros((height, cv2.getTextSize(text, font, scale, weight)[0][0] + 4), np.uint8)
        return cv2.putText(mask, text, (2, round(0.77 * height)), font, scale, 255, weight, cv2.LINE_AA)
    from PIL import Image, ImageDraw, ImageFont

    shown, path = legible(text)
    face = ImageFont.truetype(path, round(0.8 * height))
    canvas = Image.new("L", (math.ceil(face.getlength(shown)) + 4, height))
    ImageDraw.Draw(canvas).text((2, round(0.78 * height)), shown, 255, face, anchor="ls")
    return np.asarray(canvas)


@lru_cache(maxsize=2048)
def _tag(text: str, label: int, height: int) -> np.ndarray:
    """Text on its class's colour."""
    colour = class_colour(label)
    ink = 0 if np.dot(colour, (0.114, 0.587, 0.299)) > 150 else 255
    with _FONT_LOCK:
        cover = _text_mask(" ".join(text[:80].split()), height)[..., None] / 255
    return (cover * ink + (1 - cover) * colour).astype(np.uint8)


def draw_detections(
    image: np.ndarray,
    found: Detections,
    names: Mapping[int, str] | Sequence[str],
    thickness: int = 3,
    labels: bool = True,
    scores: bool = True,
    keypoints: bool = False,
) -> np.ndarray:
    """Draw on a BGR image in place, the best on top."""
    height, width = image.shape[:2]
    for (corners, score, label), number in zip(found[::-1], found.known_ids()[::-1]):
        left, top, right, bottom = map(round, corners)
        cv2.rectangle(image, (left, top), (right, bottom), class_colour(label), thickness)
        if labels:
            parts = [*[f"#{number}"] * (number is not None), names[label], *[f"{score:.2f}"] * scores]
            tag = np.hstack([_tag(part, label, 7 * thickness + 7) for part in parts])[:height, :width]
            y = min(top - len(tag) if top >= len(tag) else max(top, 0), height - len(tag))
            x = min(max(left - thickness // 2, 0), width - tag.shape[1])
            image[y : y + len(tag), x : x + tag.shape[1]] = tag
    if keypoints and found.keypoints is not None:
        for (corners, _, label), point in zip(found, found.keypoints.tolist()):
            _draw_keypoint(image, corners, point, class_colour(label), thickness)
    return image


def _draw_keypoint(
    image: np.ndarray, corners: Sequence[float], point: Sequence[float], colour: Sequence[int], thickness: int
) -> None:
    """The keypoint, and the two vectors whose angle the loss compares."""
    left, top, right, bottom, x, y = map(round, (*corners, *point))
    for start, end in (((x, y), (left, top)), ((right, bottom), (x, y))):
        tip = min(0.4, 5 * thickness / max(math.dist(start, end), 1))
        cv2.arrowedLine(image, start, end, colour, max(1, thickness - 1), cv2.LINE_AA, tipLength=tip)
    cv2.circle(image, (x, y), thickness + 1, (255, 255, 255), cv2.FILLED, cv2.LINE_AA)


def crop(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """A box's part of the image, with YOLOv5's margin: 2% and 10 pixels."""
    margin = (box[2:] - box[:2]) * 0.01 + 5
    left, top, right, bottom = np.r_[box[:2] - margin, box[2:] + margin].clip(0).astype(int)
    return image[top:bottom, left:right]


def thumbnail(
    image: np.ndarray, found: Detections, names: Mapping[int, str] | Sequence[str], side: int, scores: bool = False
) -> np.ndarray:
    """A copy with its long side at `side` and its boxes drawn. Crowded images get no text, which would hide them."""
    gain = side / max(image.shape[:2])
    small = resize(image, [max(1, round(edge * gain)) for edge in image.shape[:2]]).copy()
    return draw_detections(small, found.scaled(gain), names, 1, len(found) <= 40, scores)


def _write(sheet: np.ndarray, text: str, left: int, top: int, width: int) -> None:
    """Black on white. Text that is too long loses its start, since file names differ at their end."""
    with _FONT_LOCK:
        mask = _text_mask(" ".join(text[-120:].split()), CAPTION_HEIGHT)[:, -width:]
    sheet[top : top + CAPTION_HEIGHT, left : left + mask.shape[1]] = 255 - mask[..., None]


def contact_sheet(
    pictures: Sequence[tuple[np.ndarray, Detections]],
    names: Mapping[int, str] | Sequence[str],
    captions: Sequence[str] = (),
    title: str = "",
    scores: bool = False,
) -> np.ndarray:
    """Up to 16 images with their boxes, in a grid."""
    cells = [thumbnail(image, found, names, CELL_SIDE, scores) for image, found in pictures[:16]]
    across, heading, caption = (
        math.ceil(math.sqrt(len(cells))),
        CAPTION_HEIGHT * bool(title),
        CAPTION_HEIGHT * bool(captions),
    )
    height, width = max(len(cell) for cell in cells) + caption + 4, CELL_SIDE + 4
    sheet = np.full((heading + math.ceil(len(cells) / across) * height, across * width, 3), 255, np.uint8)
    if title:
        _write(sheet, title, 0, 0, sheet.shape[1])
    for index, cell in enumerate(cells):
        top, left = heading + index // across * height + 2, index % across * width + 2
        if captions:
            _write(sheet, captions[index], left, top, CELL_SIDE)
        sheet[top + caption : top + caption + cell.shape[0], left : left + cell.shape[1]] = cell
    return sheet
