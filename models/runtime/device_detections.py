"""From a head's outputs to detections without leaving their device. Only the detections are copied to the host."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asymyolo.models.layout import Layout
from asymyolo.utils.arrays import like, to_numpy
from asymyolo.utils.detections import Detections
from asymyolo.utils.device_nms import Effort, best_candidates, efforts, pick, suppress_batch
from asymyolo.utils.general import MAX_CANDIDATES, NMS, xywh2xyxy
from asymyolo.utils.maps import Cells, Table, flatten
from asymyolo.utils.step_inputs import upload_inputs

SCORE, CLASS, FAMILY, KEYPOINT = range(4, 8)  # the columns that follow a box


class FirstAttempt(NamedTuple):
    candidates: Tensor  # (B, candidates, columns) by descending score; those below the threshold have a score of -1
    packed: Tensor  # the result of `_suppress` under the smallest budget
    checksum: Tensor  # the sum of the head's outputs, which is finite only if they all are


class DevicePostprocessor:
    """Decoding and NMS for one input shape. `start` has fixed shapes, so a CUDA graph can capture it."""

    def __init__(self, layout: Layout, table: Table, nms: NMS, device: torch.device) -> None:
        self.layout = layout
        self.nms = nms
        self._four_pass = nms.four_pass and bool(table.family.any())
        thresholds = np.broadcast_to(np.array(nms.class_conf or nms.conf, np.float32), layout.nc).copy()
        if nms.classes is not None:
            thresholds[~np.isin(np.arange(layout.nc), nms.classes)] = np.inf
        constants = {"thresholds": thresholds, "cells": table.rows, "families": table.family}
        self._constants = upload_inputs(constants, device)

    def _compute_scores(self, raw: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return (B, candidates) scores, -1 below the threshold; and their classes, unless NMS is multi-label."""
        layout, thresholds = self.layout, self._constants["thresholds"]
        scores = raw[..., layout.first_class :].float().sigmoid()
        if layout.objectness:
            scores *= raw[..., layout.coder.size, None].float().sigmoid()
        if self.nms.multi_label:
            return scores.where(scores > thresholds, -1).flatten(1), None
        scores, classes = scores.max(dim=2)
        return scores.where(scores > thresholds[classes], -1), classes

    def _rank_candidates(self, raw: Tensor) -> Tensor:
        layout = self.layout
        all_scores, cell_classes = self._compute_scores(raw)
        scores, indices = best_candidates(all_scores, MAX_CANDIDATES)
        if cell_classes is None:
            cells, classes = indices // layout.nc, indices % layout.nc
        else:
            cells, classes = indices, pick(cell_classes, indices)
        values = raw[..., : layout.coder.size].float()
        geometry = Cells(self._constants["cells"][None])
        columns = [pick(xywh2xyxy(layout.coder.decode(values, geometry)), cells)]
        columns += [column[..., None] for column in (scores, classes, self._constants["families"][cells])]
        columns += [pick(layout.coder.keypoints(values, geometry), cells)] if layout.has_keypoints else []
        return torch.cat(columns, dim=2)

    def _suppress(self, candidates: Tensor, checksum: Tensor, effort: Effort) -> Tensor:
        """Return (B, max_det, columns + 4), so that one copy downloads it.

        The further columns are: whether the row is a detection, whether the image's result is exact, the image's
        number of candidates, and `checksum`.
        """
        passes = candidates[..., SCORE] >= 0
        best = candidates[:, : effort.candidates]
        candidate_counts = passes.sum(1)
        families = best[..., FAMILY] if self._four_pass else None
        kept, valid, is_exact = suppress_batch(
            best[..., :SCORE],
            best[..., CLASS],
            families,
            passes[:, : effort.candidates],
            candidate_counts > effort.candidates,
            self.nms,
            effort,
        )
        per_image = (is_exact, candidate_counts, checksum.expand(len(valid)))
        columns = (values[:, None, None].expand(*valid.shape, 1) for values in per_image)
        return torch.cat([pick(best, kept), valid[..., None], *columns], dim=2)

    def start(self, head_outputs: Sequence[Tensor]) -> FirstAttempt:
        raw = flatten(self.layout.grids(head_outputs))
        candidates = self._rank_candidates(raw)
        checksum = raw.sum(dtype=torch.float32)
        return FirstAttempt(candidates, self._suppress(candidates, checksum, efforts(self.nms)[0]), checksum)

    def finish(self, attempt: FirstAttempt) -> tuple[list[Detections], bool]:
        """Return each image's detections in the input's pixels, and whether the head's outputs were finite.

        Images whose result is not yet exact are suppressed again under larger budgets.
        """
        candidates, packed, checksum = attempt
        larger_efforts = iter(efforts(self.nms)[1:])
        detections: dict[int, Detections] = {}
        pending = np.arange(len(candidates))
        while True:
            downloaded = to_numpy(packed)
            for image, rows in zip(pending.tolist(), downloaded):
                kept = rows[rows[:, -4] > 0, :-4]
                keypoints = kept[:, KEYPOINT:] if self.layout.has_keypoints else None
                detections[image] = replace(Detections.from_rows(kept), keypoints=keypoints)
            is_exact, candidate_counts, checksums = downloaded[:, 0, -3:].T
            inexact = np.flatnonzero(is_exact == 0)
            if not len(inexact) or (effort := next(larger_efforts, None)) is None:
                return list(detections.values()), bool(np.isfinite(checksums[0]))
            pending = pending[inexact]
            candidates = candidates[like(inexact, candidates), : int(candidate_counts[inexact].max())]
            packed = self._suppress(candidates, checksum, effort)


@torch.inference_mode()
def device_detections(layout: Layout, head_outputs: Sequence[Tensor], nms: NMS) -> tuple[list[Detections], bool]:
    """Run `DevicePostprocessor` eagerly."""
    postprocessor = DevicePostprocessor(layout, layout.table(layout.grids(head_outputs)), nms, head_outputs[0].device)
    return postprocessor.finish(postprocessor.start(head_outputs))
