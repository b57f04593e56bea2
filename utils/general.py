"""Box geometry and non-maximum suppression, for NumPy arrays and torch tensors alike.

Shape letters: B images, N predictions an image, K candidates, C classes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from asymyolo.utils.arrays import AnyArray, Array, join, like, namespace, to_float32, to_numpy
from asymyolo.utils.detections import Detections, joined_keypoints
from asymyolo.utils.errors import log
from asymyolo.utils.host_kernels import greedy_nms

MAX_CANDIDATES = 30_000  # NMS is bounded by this count, never by the clock
SPARE = 1.1  # NMS takes this much more than the candidates that it expects to need
FAMILIES = ("square", "wide", "tall")
SQUARE_RATIO = 1.2


def _with_rest(x: Array, first: Array, second: Array) -> Array:
    return join([first, second, x[..., 4:]]) if x.shape[-1] > 4 else join([first, second])


def xywh2xyxy(x: Array) -> Array:
    """Centre and size to corners. Columns after the fourth are kept."""
    half = x[..., 2:4] / 2
    return _with_rest(x, x[..., :2] - half, x[..., :2] + half)


def xyxy2xywh(x: Array) -> Array:
    """Corners to centre and size. Columns after the fourth are kept."""
    low, high = x[..., :2], x[..., 2:4]
    return _with_rest(x, (low + high) / 2, high - low)


def box_area(boxes: Array) -> Array:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: Array, b: Array) -> Array:
    """The shared area of corner boxes, broadcast against each other."""
    xp = namespace(a)
    sides = (xp.minimum(a[..., 2:4], b[..., 2:4]) - xp.maximum(a[..., :2], b[..., :2])).clip(min=0)
    return sides[..., 0] * sides[..., 1]


def iou(a: Array, b: Array) -> Array:
    """Intersection over union of corner boxes, broadcast against each other."""
    shared = intersection(a, b)
    return shared / (box_area(a) + box_area(b) - shared).clip(min=1e-9)


def shape_family(sizes: np.ndarray) -> np.ndarray:
    """The index in FAMILIES of each (width, height)."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = sizes[..., 0] / sizes[..., 1]
    return (ratio > SQUARE_RATIO) + 2 * (ratio < 1 / SQUARE_RATIO)


def clip_boxes(boxes: Array, shape: Sequence[int]) -> Array:
    """Clip corner boxes, in place, to an image of (height, width)."""
    for first, side in ((0, shape[1]), (1, shape[0])):
        boxes[..., first:4:2] = boxes[..., first:4:2].clip(0, side)
    return boxes


class Placement(NamedTuple):
    """Where an image lies in a network input: input = original * gain + pad, each as (x, y)."""

    gain: tuple[float, float]
    pad: tuple[float, float]

    @classmethod
    def centred(cls, original: Sequence[int], canvas: Sequence[int], gain: float | None = None) -> "Placement":
        """The placement that YOLOv5 assumes for a letterboxed image. Both shapes are (height, width)."""
        gain = gain or min(canvas[0] / original[0], canvas[1] / original[1])
        return cls((gain, gain), ((canvas[1] - original[1] * gain) / 2, (canvas[0] - original[0] * gain) / 2))

    def to_input(self, points: np.ndarray) -> np.ndarray:
        """Map columns x, y, x, y, ... of the original to the input."""
        pairs = points.shape[-1] // 2
        return points * np.tile(self.gain, pairs) + np.tile(self.pad, pairs)

    def detections_to_original(self, found: Detections, shape: Sequence[int]) -> Detections:
        """Move detections from the input's frame to that of the image, whose (height, width) is `shape`."""
        keypoints = None if found.keypoints is None else self.to_original(found.keypoints)
        return replace(found, boxes=clip_boxes(self.to_original(found.boxes), shape), keypoints=keypoints)

    def to_original(self, points: Array) -> Array:
        pairs = points.shape[-1] // 2
        gain, pad = (like(np.array(pair * pairs, np.float32), points) for pair in self)
        return (points - pad) / gain


def scale_boxes(img1_shape: Sequence[int], boxes: Array, img0_shape: Sequence[int], ratio_pad: Any = None) -> Array:
    """Map corner boxes, in place, from a letterboxed input back to the original image."""
    if ratio_pad is None:
        placement = Placement.centred(img0_shape, img1_shape)
    else:
        placement = Placement((ratio_pad[0][0],) * 2, tuple(ratio_pad[1]))
    boxes[..., :4] = placement.to_original(boxes[..., :4])
    return clip_boxes(boxes, img0_shape)


def round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def check_img_size(imgsz: Any, s: int = 32, floor: int = 0) -> Any:
    """Round a size, or a list of sizes, up to a multiple of the stride `s` and to at least `floor`."""
    if not isinstance(imgsz, int):
        return [check_img_size(int(side), s, floor) for side in imgsz]
    rounded = max(round_up(imgsz, int(s)), floor)
    if rounded != imgsz:
        log.warning(f"image size {imgsz} does not suit a stride of {int(s)}; using {rounded}")
    return rounded


# A kernel takes corner boxes in falling order of score, a group for each, and the IoU threshold. It returns the
# rising positions of the boxes that no kept box of their own group overlaps by more than the threshold.
Kernel = Callable[[Array, Array, float], Array]


def suppress(
    boxes: Array, classes: Array, families: Array | None, threshold: float, kernel: Kernel[Array]
) -> tuple[Array, Array]:
    """The NMS policy of every runtime, for boxes in falling order of score. Returns the positions of those to keep,
    and of those that could still suppress a box that came after them all.

    With `families` it is the four-pass NMS of the asymmetric head: within each of the three shape families (which
    one call does, as they are separate groups), then once more on the union of what is left.
    """
    if families is None:
        kept = kernel(boxes, classes, threshold)
        return kept, kept
    survivors = kernel(boxes, classes * len(FAMILIES) + families, threshold)
    return survivors[kernel(boxes[survivors], classes[survivors], threshold)], survivors


def best_first(scores: np.ndarray) -> np.ndarray:
    """The stable order of scores that are not negative. Their bits rise with them, and integers sort much sooner."""
    keys = -scores.astype(np.float32, copy=False).view(np.int32).astype(np.int64) << 32 | np.arange(len(scores))
    return np.sort(keys) & 0xFFFFFFFF


class Candidates(NamedTuple):
    """One image's decoded predictions that passed the objectness threshold."""

    boxes: np.ndarray  # (K, 4) corners
    scores: np.ndarray  # (K, C) objectness times class
    families: np.ndarray  # (K,)
    keypoints: np.ndarray | None = None  # (K, 2)

    @classmethod
    def from_rows(cls, rows: np.ndarray, conf: float, families: np.ndarray | None = None) -> "Candidates":
        """From YOLOv5's decoded output for one image, (N, 5 + C)."""
        passed = np.flatnonzero(rows[:, 4] > conf)
        rows = rows[passed].astype(np.float32)
        kinds = np.zeros(len(rows), np.int64) if families is None else families[passed]
        return cls(xywh2xyxy(rows[:, :4]), rows[:, 5:] * rows[:, 4:5], kinds)

    @classmethod
    def from_detections(cls, found: Detections, nc: int) -> "Candidates":
        """From boxes that each have one class already: labels, or finished detections."""
        scores = np.zeros((len(found), nc), np.float32)
        scores[np.arange(len(found)), found.classes] = found.scores
        return cls(found.boxes.astype(np.float32), scores, np.zeros(len(found), np.int64))

    @classmethod
    def merge(cls, parts: Sequence["Candidates"]) -> "Candidates":
        if len(parts) == 1:
            return parts[0]
        boxes, scores, families, keypoints = zip(*parts)
        return cls(np.concatenate(boxes), np.concatenate(scores), np.concatenate(families), joined_keypoints(keypoints))

    def select(self, chosen: np.ndarray) -> "Candidates":
        keypoints = None if self.keypoints is None else self.keypoints[chosen]
        return Candidates(self.boxes[chosen], self.scores[chosen], self.families[chosen], keypoints)


@dataclass(frozen=True)
class NMS:
    """The settings of non-maximum suppression."""

    conf: float = 0.25  # the least of any class
    iou: float = 0.45
    max_det: int = 300
    classes: Sequence[int] | None = None
    agnostic: bool = False
    multi_label: bool = False
    four_pass: bool = True  # a head with one family needs only one pass either way
    class_conf: Sequence[float] | None = None  # each class's own, if they differ

    def with_conf(self, thresholds: np.ndarray) -> "NMS":
        """With one threshold for all classes, or one for each."""
        each = tuple(thresholds.tolist()) if len(thresholds) > 1 else None
        return replace(self, conf=float(thresholds.min()), class_conf=each)

    def passes(self, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return scores > (self.conf if self.class_conf is None else np.array(self.class_conf, scores.dtype)[classes])

    def __call__(self, found: Candidates) -> Detections:
        rows, classes, scores = self._ranked(found.scores)
        families = found.families[rows]
        split = self.four_pass and families.any()
        groups = np.zeros_like(classes) if self.agnostic else classes
        # A box's fate depends only on better boxes, so they are taken a part at a time, until max_det is filled.
        standing, taken, count = np.arange(0), 0, 4 * self.max_det * (len(FAMILIES) if split else 1)
        while True:
            own, taken = np.concatenate([standing, np.arange(taken, min(count, len(rows)))]), count
            outcome = suppress(
                found.boxes[rows[own]], groups[own], families[own] if split else None, self.iou, greedy_nms
            )
            keep, standing = (own[positions] for positions in outcome)
            if len(keep) >= self.max_det or taken >= len(rows):
                break
            count = math.ceil(count * SPARE * self.max_det / len(keep))
        keep = keep[: self.max_det]
        keypoints = None if found.keypoints is None else found.keypoints[rows[keep]]
        return Detections(found.boxes[rows[keep]], scores[keep], classes[keep], keypoints)

    def _ranked(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self.multi_label:
            rows, classes = np.divmod(np.flatnonzero(scores > self.conf), scores.shape[1])
        else:
            rows, classes = np.arange(len(scores)), scores.argmax(1)
        values = scores[rows, classes]
        wanted = self.passes(values, classes)
        if self.classes is not None:
            wanted &= np.isin(classes, self.classes)
        order = np.flatnonzero(wanted)
        order = order[best_first(values[order])[:MAX_CANDIDATES]]
        return rows[order], classes[order], values[order]


def non_max_suppression(
    prediction: Any,
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Sequence[int] | None = None,
    agnostic: bool = False,
    multi_label: bool = False,
    labels: Sequence[AnyArray] = (),
    max_det: int = 300,
    nm: int = 0,
    families: "AnyArray | None" = None,
) -> list[Any]:
    """YOLOv5's interface to NMS: decoded output (B, N, 5 + C) to one (n, 6) array an image.

    `families` gives each of the N rows its shape family and turns on the four passes. The tensor that one of our
    models returns has them as its attribute `families`, which is the default. A copy of that tensor does not.
    """
    if nm:
        raise ValueError(f"nm={nm}: masks are not supported, only detection")
    output = prediction[0] if isinstance(prediction, list | tuple) else prediction
    nms = NMS(conf_thres, iou_thres, max_det, classes, agnostic, multi_label)
    families = getattr(output, "families", None) if families is None else families
    kinds = None if families is None else to_numpy(families)
    results = []
    for index, rows in enumerate(to_float32(output)):
        parts = [Candidates.from_rows(rows, conf_thres, kinds)]
        if len(labels):
            given = to_numpy(labels[index]).reshape(-1, 5)
            certain = Detections.certain(given[:, 0], xywh2xyxy(given[:, 1:]))
            parts.append(Candidates.from_detections(certain, rows.shape[1] - 5))
        results.append(like(nms(Candidates.merge(parts)).to_rows(), output))
    return results
