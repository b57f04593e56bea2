"""Task-aligned assignment (TOOD, Feng et al., 2021): an object's positives are the cells that predict it best.

`list_candidates` needs only the labels and runs on the host. `select_positives` ranks the candidates by the
predictions, on their device, with fixed shapes and no host-device synchronization.

A *claim* is an object offered to one family of maps. Shape letters: K candidates, P positives.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asymyolo.utils.arrays import ranks_within
from asymyolo.utils.assign import Targets, cells_inside
from asymyolo.utils.box_losses import complete_iou
from asymyolo.utils.general import FAMILIES, shape_family
from asymyolo.utils.maps import Table
from asymyolo.utils.step_inputs import DeviceInputs, HostInputs, VariableLength, spread_padding

TOP_K = 10  # positives per claim
SCORE_POWER, OVERLAP_POWER = 0.5, 6
TINY = 1e-9


class AlignedPositives(NamedTuple):
    target: Tensor  # (P,) index of the object
    slot: Tensor  # (P,) image * cells + row
    quality: Tensor  # (P,) class target and box weight; 0 for padding and for a cell assigned to another object
    valid: Tensor  # (P,) False for padding


def list_candidates(table: Table, targets: Targets) -> HostInputs:
    """List the cells inside each object, on the square family and the family of its shape, or else on all maps."""
    families = np.array([m.family for m in table.maps])
    offered = (families == 0) | (families == shape_family(targets.boxes[:, 2:])[:, None])
    target, maps = np.nonzero(offered | ~offered.any(1, keepdims=True))
    claim = target * len(FAMILIES) + families[maps]
    by_claim = np.argsort(claim, kind="stable")
    target, maps, claim = target[by_claim], maps[by_claim], claim[by_claim]
    strides = sorted({m.stride for m in table.maps})
    grown = np.hstack([targets.boxes[:, :2], np.maximum(targets.boxes[:, 2:], strides[min(1, len(strides) - 1)])])
    pair, cells = cells_inside(table, grown[target], maps)
    slots = (targets.images[target] * len(table.rows))[pair] + table.index(maps[pair], cells)
    claims = claim[pair]
    # Sorted by claim and then by alignment, each claim's top k lie at indices that depend only on the counts.
    top_indices = np.flatnonzero(ranks_within(claims) < TOP_K)
    return {
        "target_boxes": VariableLength(targets.boxes),
        "target_classes": VariableLength(targets.classes),
        "candidate_slots": VariableLength(slots),
        "candidate_claims": VariableLength(claims),
        "candidate_valid": VariableLength(np.ones(len(slots), bool)),
        "top_indices": VariableLength(top_indices),
        "top_valid": VariableLength(np.ones(len(top_indices), bool)),
    }


def _broadcast_group_max(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Return, for each of the non-negative `values`, the maximum of its group."""
    return values.new_zeros(group_count).scatter_reduce_(0, groups, values, "amax")[groups]


@torch.no_grad()
def select_positives(candidates: DeviceInputs, boxes: Tensor, logits: Tensor) -> AlignedPositives:
    """Select the top candidates by the predicted `boxes` (B * cells, 4) and class `logits` (B * cells, classes)."""
    slot, claim = candidates["candidate_slots"], candidates["candidate_claims"]
    target = claim // len(FAMILIES)
    overlap = complete_iou(boxes[slot], candidates["target_boxes"][target]).nan_to_num().clamp(min=0)
    score = logits[slot, candidates["target_classes"][target]].sigmoid()
    alignment = score**SCORE_POWER * overlap**OVERLAP_POWER

    claim_count = len(candidates["target_boxes"]) * len(FAMILIES)
    by_alignment = alignment.argsort(descending=True, stable=True)
    sort_keys = claim.where(candidates["candidate_valid"], claim_count).int()  # padding sorts last
    kept = by_alignment[sort_keys[by_alignment].argsort(stable=True)[candidates["top_indices"]]]
    valid = candidates["top_valid"]
    slot = spread_padding(slot[kept], valid, len(boxes))
    claim = spread_padding(claim[kept], valid, claim_count)
    overlap, alignment = overlap[kept].where(valid, 0), alignment[kept].where(valid, 0)

    # A contested cell goes to the object that it overlaps most, and on a tie to the last one.
    number = torch.arange(1, len(kept) + 1, device=boxes.device, dtype=overlap.dtype) * valid
    leading = number * (overlap == _broadcast_group_max(overlap, slot, len(boxes)))
    won = number == _broadcast_group_max(leading, slot, len(boxes))
    overlap, alignment = overlap * won, alignment * won

    max_overlap, max_alignment = (_broadcast_group_max(values, claim, claim_count) for values in (overlap, alignment))
    return AlignedPositives(target[kept], slot, alignment * (max_overlap / (max_alignment + TINY)), valid)
