"""The detection losses: box, objectness, class, distribution and angle, computed once over the table of all maps.

A loss has two halves. `assign` runs on the host and needs only the labels. `compute` runs on the device with fixed
shapes, so that a CUDA graph can capture it; zero rows that pad its inputs contribute nothing.

Shape letters: B images, N cells, V values a cell, T objects, P positives.
"""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from asymyolo.utils.arrays import to_numpy
from asymyolo.utils.assign import ASSIGNERS, Positives, Targets
from asymyolo.utils.box_losses import EPS, box_loss_named, complete_iou
from asymyolo.utils.general import iou, xywh2xyxy
from asymyolo.utils.hyps import Hyp, load_hyp
from asymyolo.utils.maps import Cells, Table, flatten
from asymyolo.utils.step_inputs import Constant, DeviceInputs, HostInputs, VariableLength, spread_padding, upload_inputs
from asymyolo.utils.task_aligned import list_candidates, select_positives

if TYPE_CHECKING:
    from asymyolo.models.coders import AnchorCoder, DistanceCoder
    from asymyolo.models.layout import Layout

FOCAL_ALPHA = 0.25
ALIGNED_BOX_GAIN = 150  # a head with no objectness takes YOLOv5's box gain of 0.05 as 7.5
IGNORE_MASK_CHUNK_SIZE = 128  # objects compared with all cells at a time, which bounds the memory


def corner_cosine(keypoints: Tensor, boxes: Tensor) -> Tensor:
    """The cosine between the vectors keypoint -> top-left corner and bottom-right corner -> keypoint."""
    to_top_left, from_bottom_right = boxes[:, :2] - keypoints, keypoints - boxes[:, 2:]
    lengths = (to_top_left.square().sum(1) + EPS).sqrt() * (from_bottom_right.square().sum(1) + EPS).sqrt()
    return (to_top_left * from_bottom_right).sum(1) / lengths


def angle_loss(keypoints: Tensor, predicted: Tensor, true: Tensor, scale: float = 1.0) -> Tensor:
    """KR-AL-YOLO's angle loss for each positive, from corner boxes.

    Labels have no keypoint, so the true angle is taken at the predicted one, moved into the true box.
    """
    anchored = torch.clamp(keypoints.detach(), true[:, :2], true[:, 2:])
    return (scale * (corner_cosine(anchored, true) - corner_cosine(keypoints, predicted))).square()


def cross_entropy(logits: Tensor, wanted: Tensor, positive_weight: float, gamma: float) -> Tensor:
    """Binary cross-entropy for each element; focal (Lin et al., 2017) when gamma > 0."""
    weight = None if positive_weight == 1 else logits.new_full((), positive_weight)
    loss = functional.binary_cross_entropy_with_logits(logits, wanted, pos_weight=weight, reduction="none")
    if gamma > 0:
        p = logits.sigmoid()
        wrong = torch.lerp(p, 1 - p, wanted).clamp(min=EPS)
        loss = loss * wrong**gamma * (1 - FOCAL_ALPHA + wanted * (2 * FOCAL_ALPHA - 1))
    return loss


def distribution_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Distribution focal loss (Li et al., 2020) for each positive, from (P, 4, bins) and the true (P, 4).

    It is the cross-entropy with the two bins around the true distance, each weighted by its nearness.
    """
    bins = torch.arange(logits.shape[2], device=logits.device)
    nearness = (1 - (distances.clamp(0, len(bins) - 1.01)[..., None] - bins).abs()).clamp(min=0)
    return -(nearness * logits.log_softmax(2)).sum(2).mean(1)


def level_balance(levels: int) -> np.ndarray:
    """YOLOv5's objectness weight for each level, finest first."""
    return np.array([4, 1, 0.4] if levels == 3 else [4, 1, 0.25, 0.06, *[0.02] * levels][:levels])


@functools.lru_cache(maxsize=32)
def _compute_cell_weights(table: Table) -> np.ndarray:
    """Return (N,) objectness weights that average within each level, and balance the levels."""
    level_count = table.maps[-1].level + 1
    level_weights = level_balance(level_count) / np.bincount(table.level, minlength=level_count).clip(1)
    return level_weights.astype(np.float32)[table.level]


def _detach_padding(values: Tensor, valid: Tensor) -> Tensor:
    """Block the gradient of the rows of `values` (P, V) that are not `valid`, even if it is NaN."""
    return values.where(valid[:, None], values.detach())


def _sum_weighted(losses: Tensor, weights: Tensor, valid: Tensor) -> Tensor:
    return (weights * losses).where(valid, 0).sum()


class DetectionLoss(ABC):
    """The named loss terms of a batch. A head names its subclass in `Head.loss_class`."""

    base_names: ClassVar[tuple[str, ...]]

    def __init__(self, layout: "Layout", hyp: Hyp) -> None:
        """The gains in `hyp` are used unscaled."""
        self.layout = layout
        self.hyp = hyp
        self.names = (*self.base_names, "angle") if layout.angle_loss else self.base_names
        self._box_loss = box_loss_named(layout.box_loss)
        self._box_loss_takes_mask = "valid" in inspect.signature(self._box_loss).parameters

    @classmethod
    @abstractmethod
    def from_nominal_gains(cls, layout: "Layout", hyp: Hyp, imgsz: int) -> Self:
        """Create the loss from gains that are stated for YOLOv5's head at 3 levels, 80 classes and 640 px."""

    @classmethod
    def from_model_gains(cls, layout: "Layout", hyp: Hyp) -> Self:
        """Create the loss from `model.hyp`, whose gains a YOLOv5 training script has scaled for YOLOv5's head."""
        return cls(layout, hyp)

    @abstractmethod
    def _assign(self, table: Table, targets: Targets) -> HostInputs: ...

    @abstractmethod
    def compute(self, grids: Sequence[Tensor], assignment: DeviceInputs) -> dict[str, Tensor]:
        """Return the terms in the order of `names`. `assignment` is the result of `assign`, possibly padded."""

    def assign(self, table: Table, targets: Targets) -> HostInputs:
        """Return everything that `compute` needs to know about the labels and the cells."""
        return self._assign(table, targets[targets.boxes[:, 2:].min(1) > 0])

    def __call__(self, grids: Sequence[Tensor], targets: Targets) -> dict[str, Tensor]:
        return self.compute(grids, upload_inputs(self.assign(self.layout.table(grids), targets), grids[0].device))

    def _compute_box_losses(self, predicted: Tensor, true: Tensor, valid: Tensor) -> Tensor:
        mask = {"valid": valid} if self._box_loss_takes_mask else {}
        return self._box_loss(predicted, true, **mask)

    def _create_class_targets(self, logits: Tensor, classes: Tensor) -> Tensor:
        margin = self.hyp.label_smoothing / 2
        return torch.full_like(logits, margin).scatter_(1, classes[:, None], 1 - margin)


class AnchorLoss(DetectionLoss):
    """For heads with anchors and objectness. Each term is a mean within a level, summed over the levels."""

    base_names = ("box", "obj", "cls")

    @classmethod
    def from_nominal_gains(cls, layout: "Layout", hyp: Hyp, imgsz: int) -> Self:
        per_level = 3 / layout.levels
        scaled = replace(
            hyp,
            box=hyp.box * per_level,
            cls=hyp.cls * layout.nc / 80 * per_level,
            obj=hyp.obj * (imgsz / 640) ** 2 * per_level,
        )
        return cls(layout, scaled)

    def find_positives(self, table: Table, targets: Targets) -> Positives:
        """Apply the layout's assigner, and drop the cells from which its coder cannot represent the box."""
        positives = ASSIGNERS[self.layout.assigner](table, targets.images, targets.boxes, self.hyp.anchor_t)
        # In column-major order, NumPy's inner loops run over the positives and not over two coordinates.
        boxes = np.asfortranarray(targets.boxes.take(positives.target, 0))
        cells = Cells(np.asfortranarray(table.rows.take(positives.row, 0)))
        reachable = cast("AnchorCoder", self.layout.coder).reaches(boxes, cells)
        return Positives(*(column[reachable] for column in positives))

    def _assign(self, table: Table, targets: Targets) -> HostInputs:
        positives = self.find_positives(table, targets)
        level = table.level[positives.row]
        level_fractions = positives.weight / np.bincount(level, positives.weight)[level]
        return {
            "cells": Constant(table.rows),
            "cell_weights": Constant(_compute_cell_weights(table)),
            "target_images": VariableLength(targets.images),
            "target_boxes": VariableLength(targets.boxes),
            "target_classes": VariableLength(targets.classes),
            "positive_targets": VariableLength(positives.target),
            "positive_rows": VariableLength(positives.row),
            "positive_weights": VariableLength(positives.weight.astype(np.float32)),
            "positive_fractions": VariableLength(level_fractions.astype(np.float32)),
        }

    def compute(self, grids: Sequence[Tensor], assignment: DeviceInputs) -> dict[str, Tensor]:
        layout, hyp, coder = self.layout, self.hyp, self.layout.coder
        raw = flatten(grids).float()
        target, row = assignment["positive_targets"], assignment["positive_rows"]
        weight, fraction = assignment["positive_weights"], assignment["positive_fractions"]
        valid = weight > 0
        slots = spread_padding(assignment["target_images"][target] * raw.shape[1] + row, valid, raw[..., 0].numel())
        values = _detach_padding(raw.flatten(0, 1).index_select(0, slots), valid)  # (P, V)
        cells = Cells(assignment["cells"][row])
        true = assignment["target_boxes"][target]

        boxes = coder.decode(values, cells)
        objectness = (complete_iou(boxes.detach(), true).clamp(min=0) * weight).where(valid, 0)
        class_losses = self._compute_class_losses(values[:, layout.first_class :], assignment["target_classes"][target])
        terms = {
            "box": hyp.box * _sum_weighted(self._compute_box_losses(boxes, true, valid), fraction, valid),
            "obj": hyp.obj * self._compute_objectness_loss(raw, assignment, slots, objectness, valid),
            "cls": hyp.cls * _sum_weighted(class_losses, fraction, valid),
        }
        if layout.angle_loss:
            angles = angle_loss(coder.keypoints(values, cells), xywh2xyxy(boxes), xywh2xyxy(true), hyp.angle)
            terms["angle"] = _sum_weighted(angles, fraction, valid) / layout.levels
        return terms

    def _compute_objectness_loss(
        self, raw: Tensor, assignment: DeviceInputs, slots: Tensor, objectness: Tensor, valid: Tensor
    ) -> Tensor:
        logits = raw[..., self.layout.coder.size]  # (B, N)

        def scatter_to_cells(values: Tensor) -> Tensor:
            return logits.new_zeros(logits.numel()).scatter_reduce_(0, slots, values, "amax").view_as(logits)

        loss = cross_entropy(logits, scatter_to_cells(objectness), self.hyp.obj_pw, self.hyp.fl_gamma)
        if self.layout.ignore_iou < 1:
            is_positive = scatter_to_cells(valid.float()) > 0
            loss = loss * (is_positive | ~self._compute_ignore_mask(raw, assignment))
        return (loss.mean(0) * assignment["cell_weights"]).sum()

    @torch.no_grad()
    def _compute_ignore_mask(self, raw: Tensor, assignment: DeviceInputs) -> Tensor:
        """Return (B, N): the predictions whose IoU with an object is above `ignore_iou`."""
        boxes = xywh2xyxy(self.layout.coder.decode(raw, Cells(assignment["cells"])))
        match_counts = raw.new_zeros(raw.shape[:2])
        for images, true in zip(
            assignment["target_images"].split(IGNORE_MASK_CHUNK_SIZE),
            xywh2xyxy(assignment["target_boxes"]).split(IGNORE_MASK_CHUNK_SIZE),
        ):
            matches = iou(boxes.index_select(0, images), true[:, None]) > self.layout.ignore_iou
            match_counts.index_add_(0, images, matches.float())
        return match_counts > 0

    def _compute_class_losses(self, logits: Tensor, classes: Tensor) -> Tensor:
        if self.layout.nc == 1:
            return logits.new_zeros(len(logits))
        targets = self._create_class_targets(logits, classes)
        return cross_entropy(logits, targets, self.hyp.cls_pw, self.hyp.fl_gamma).mean(1)


class TaskAlignedLoss(DetectionLoss):
    """For anchor-free heads. Positives are weighted by their quality, and each term is divided by the total quality."""

    base_names = ("box", "cls", "dfl")

    @classmethod
    def from_nominal_gains(cls, layout: "Layout", hyp: Hyp, imgsz: int) -> Self:
        return cls.from_model_gains(layout, hyp)

    @classmethod
    def from_model_gains(cls, layout: "Layout", hyp: Hyp) -> Self:
        # No box gain for YOLOv5's head is above 1, so a larger one is stated for an anchor-free head already.
        box = hyp.box if hyp.box > 1 else hyp.box * ALIGNED_BOX_GAIN
        return cls(layout, replace(hyp, box=box, angle=hyp.angle * math.sqrt(ALIGNED_BOX_GAIN / 3)))

    def _assign(self, table: Table, targets: Targets) -> HostInputs:
        return {"cells": Constant(table.rows), **list_candidates(table, targets)}

    def compute(self, grids: Sequence[Tensor], assignment: DeviceInputs) -> dict[str, Tensor]:
        hyp, coder = self.hyp, cast("DistanceCoder", self.layout.coder)
        raw, rows = flatten(grids).float(), assignment["cells"]
        logits = raw[..., coder.size :].flatten(0, 1)
        target, slots, quality, valid = select_positives(
            assignment, coder.decode(raw.detach(), Cells(rows)).flatten(0, 1), logits
        )
        total = quality.sum().clamp(min=1)
        fraction = quality / total
        values = _detach_padding(raw.flatten(0, 1).index_select(0, slots), valid)
        cells = Cells(rows[slots % len(rows)])
        true = assignment["target_boxes"][target]
        boxes, points = coder.decode(values, cells), coder.keypoints(values, cells)

        scores = self._create_class_targets(values[:, coder.size :], assignment["target_classes"][target])
        class_targets = torch.zeros_like(logits).index_add_(0, slots, scores * quality[:, None])
        corners = xywh2xyxy(true)
        distances = (torch.cat([points - corners[:, :2], corners[:, 2:] - points], dim=1) / cells.stride).detach()
        if coder.bins > 1:
            edge_losses = distribution_loss(values[:, : 4 * coder.bins].unflatten(1, (4, coder.bins)), distances)
        else:  # the L1 error of the distances, in normalized coordinates
            height, width = self.layout.input_shape(grids)
            errors = (coder.distances(values) - distances).abs() * cells.stride
            edge_losses = (errors[:, 0::2] / width + errors[:, 1::2] / height).sum(1) / 4
        terms = {
            "box": hyp.box * _sum_weighted(self._compute_box_losses(boxes, true, valid), fraction, valid),
            "cls": hyp.cls * cross_entropy(logits, class_targets, hyp.cls_pw, hyp.fl_gamma).sum() / total,
            "dfl": hyp.dfl * _sum_weighted(edge_losses, fraction, valid),
        }
        if self.layout.angle_loss:
            terms["angle"] = _sum_weighted(angle_loss(points, xywh2xyxy(boxes), corners, hyp.angle), fraction, valid)
        return terms


class ComputeLoss:
    """YOLOv5's interface to the loss. Gains come from `model.hyp`; for YOLOv5's head, as they stand."""

    def __init__(self, model: Any, autobalance: bool = False) -> None:
        if autobalance:
            raise ValueError("autobalance is not supported; levels keep YOLOv5's fixed weights")
        self.model = getattr(model, "module", model)
        self.hyp = load_hyp().updated(getattr(model, "hyp", None) or getattr(self.model, "hyp", None) or {})

    def __call__(self, p: Sequence[Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
        """Training output and (T, 6) normalised targets to (the total times B, the detached terms)."""
        layout = self.model.layout
        height, width = layout.input_shape(p)
        rows = to_numpy(targets).reshape(-1, 6)
        pixels = Targets(rows[:, 0].astype(np.int64), rows[:, 1].astype(np.int64), rows[:, 2:]).scaled(width, height)
        loss = self.model.head.loss_class.from_model_gains(layout, self.hyp)
        terms = torch.stack(list(loss(p, pixels).values()))
        return terms.sum(0, keepdim=True) * len(p[0]), terms.detach()
