"""NMS for a whole batch on its device, with the answers that `NMS` gives on the host.

The host must not wait for the device, so no array's size and no loop's length may depend on a value. Work is
therefore done to a fixed *effort*, and a flag that travels with the results says for which images that was not enough.
Those few are done again with more. Shape letters: B images, K candidates, C classes, S survivors.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from asymyolo.utils.general import FAMILIES, MAX_CANDIDATES, NMS, box_area

PAIRS_AT_ONCE = 1 << 24  # which bounds the memory
BLOCK = 1024  # candidates that are settled against each other at once


class Effort(NamedTuple):
    candidates: int  # the best of each image
    first_survivors: int  # of the first pass, where there are four
    chain: int  # the longest row of boxes in a block, each overlapping the next, that can be settled


def efforts(nms: NMS) -> list[Effort]:
    """The first is usually enough, and the last always is."""
    usual = 8 * nms.max_det if nms.multi_label else 512
    return [
        Effort(min(usual, MAX_CANDIDATES), 4 * nms.max_det, 16),
        Effort(MAX_CANDIDATES, 16 * nms.max_det, 48),
        Effort(MAX_CANDIDATES, MAX_CANDIDATES, BLOCK),
    ]


def pick(values: Tensor, positions: Tensor) -> Tensor:
    """(B, K) or (B, K, columns) at positions (B, S)."""
    return values.gather(1, positions if values.ndim == 2 else positions[..., None].expand(-1, -1, values.shape[2]))


def _rows(boxes: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Four corners, the group, and an allowance. Two boxes overlap too much if they share more than both theirs."""
    allowance = box_area(boxes).clamp(min=0) * (threshold / (1 + threshold))
    return torch.cat([boxes, groups[..., None], allowance[..., None]], dim=2)


def _beats(first: Tensor, second: Tensor) -> Tensor:
    """(B, first, second): which pairs of rows share a group and overlap too much."""
    a, b = first[:, :, None], second[:, None]
    sides = torch.minimum(a[..., 2:4], b[..., 2:4]).sub_(torch.maximum(a[..., :2], b[..., :2])).clamp_(min=0)
    return (sides[..., 0] * sides[..., 1] > a[..., 5] + b[..., 5]) & (a[..., 4] == b[..., 4])


def _survivors(rows: Tensor, real: Tensor, most: int, chain: int) -> tuple[Tensor, Tensor, Tensor]:
    """The positions (B, S) of the first `most` that no earlier survivor beats, which are real, and if it is sure.

    Within a block, "kept unless beaten by one that is kept" is repeated until it no longer changes anything.
    """
    count = rows.shape[1]
    rows = functional.pad(rows, (0, 0, 0, 1), value=-1)  # an empty place in `kept` names this row, of no group
    positions = torch.arange(count, device=rows.device)
    kept, changes = positions[:0].expand(len(rows), -1), []
    for start in range(0, count, BLOCK):
        own = slice(start, min(start + BLOCK, count))
        block, free = rows[:, own], real[:, own]
        if start:
            free = free & ~_beats(pick(rows, kept), block).any(1)
        if kept.shape[1] == most:
            free = free & (kept[:, -1:] == count)  # or the list is full already
        beats = _beats(block, block).triu_(1).float()
        before = keep = allowed = free[:, None].float()
        for _ in range(min(chain, block.shape[1])):
            before, keep = keep, torch.baddbmm(allowed, keep, beats, alpha=-1).clamp_(min=0)
        changes.append(keep != before)
        kept = torch.cat([kept, torch.where(keep[:, 0] > 0, positions[own], count)], dim=1).sort().values[:, :most]
    return kept.clamp(max=count - 1), kept < count, ~torch.cat(changes, dim=2).any(2)[:, 0]


def _in_parts(rows: Tensor, real: Tensor, most: int, chain: int) -> list[Tensor]:
    side = min(rows.shape[1], BLOCK)
    images = max(PAIRS_AT_ONCE // (side * max(side, min(most, rows.shape[1]))), 1)
    parts = [_survivors(*part, most, chain) for part in zip(rows.split(images), real.split(images))]
    return [torch.cat(column) for column in zip(*parts)] if len(parts) > 1 else list(parts[0])


def best_candidates(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest of scores (B, N) and their places. Equal ones keep their order, as they do on the host."""
    values, places = scores.topk(min(count, scores.shape[1]), sorted=False)
    places, order = places.sort(dim=1)
    values, order = pick(values, order).sort(dim=1, descending=True, stable=True)
    return values, pick(places, order)


def suppress_batch(
    boxes: Tensor, classes: Tensor, families: Tensor | None, real: Tensor, more: Tensor, nms: NMS, effort: Effort
) -> tuple[Tensor, Tensor, Tensor]:
    """The policy of `suppress`, for (B, K) candidates in falling order of score. `more` (B,) says that others follow.

    Returns the positions (B, S) of the detections, which of those are real, and for which images they are certain.
    """
    groups = torch.zeros_like(classes) if nms.agnostic else classes
    rows = _rows(boxes, groups, nms.iou)
    if families is None:
        kept, real, sure = _in_parts(rows, real, nms.max_det, effort.chain)
    else:
        apart = _rows(boxes, groups * len(FAMILIES) + families, nms.iou)
        first, real, sure = _in_parts(apart, real, effort.first_survivors, effort.chain)
        more = more | real[:, -1] if first.shape[1] < boxes.shape[1] else more
        second, real, also_sure = _in_parts(pick(rows, first), real, nms.max_det, effort.chain)
        kept, sure = pick(first, second), sure & also_sure
    # A box's fate depends only on better boxes, so those that follow do not matter once the list is full.
    return kept, real, sure & (~more | (real.sum(1) == nms.max_det))
