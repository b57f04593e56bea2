"""Carrying the last layer of a head with anchors into another, with other anchors, pooling, box coding or classes."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from asymyolo.models.coders import CODERS
from asymyolo.models.common import Detect
from asymyolo.models.weights.box_conversion import box_conversion
from asymyolo.utils.maps import PredictionMap


def _match_anchors(old: list[PredictionMap], new: list[PredictionMap]) -> list[int]:
    """For each new map of a level, the old map to start from."""
    if [m.anchor for m in old] == [m.anchor for m in new]:
        return list(range(len(new)))
    distance = np.square(np.log([m.anchor for m in new])[:, None] - np.log([m.anchor for m in old])).sum(2)
    return distance.argmin(1).tolist()


def _rows(head: Detect, level: int) -> Tensor:
    """A level's weights with the bias as a last column: (anchors, values, inputs + 1)."""
    weight, bias = head.m[level].parameters()
    return torch.cat([weight.flatten(1), bias[:, None]], dim=1).view(head.na, head.no, -1)


def carry_anchor_head(source: Detect, target: Detect, classes: Mapping[int, int]) -> list[nn.Parameter]:
    """Fill the levels of `target` that `source` has at the same stride and width. Returns what is now pretrained.

    `classes` gives the old number of each new class that has one.
    """
    old, new = source.layout, target.layout
    if 1 in (old.nc, new.nc) and old.nc != new.nc:  # a lone class is not trained, so its row is of no use beside others
        classes = {}
    same_classes = old.nc == new.nc and all(classes.get(label) == label for label in range(new.nc))
    if old.maps == new.maps and old.coder is new.coder and same_classes:
        target.pools.load_state_dict(source.pools.state_dict(), strict=False)
    carried = list(target.pools.parameters())  # those that were not copied start as the average
    for level in range(new.levels):
        new_maps = [m for m in new.maps if m.level == level]
        old_maps = [m for m in old.maps if m.stride == new_maps[0].stride]
        rows = _rows(target, level)
        if not old_maps or (given := _rows(source, old_maps[0].level)).shape[2] != rows.shape[2]:
            continue
        bias_only = torch.eye(rows.shape[2])[-1:]  # a row whose output is always 1
        for index, origin in enumerate(_match_anchors(old_maps, new_maps)):
            box, presence, scores = given[origin].split([old.coder.size, 1, old.nc])
            conversion = box_conversion(old_maps[origin], CODERS[source.coder], new_maps[index], CODERS[target.coder])
            rows[index, : new.coder.size] = torch.tensor(conversion.T).float() @ torch.cat([box, bias_only])
            rows[index, new.coder.size] = presence[0]
            rows[index, [new.first_class + label for label in classes]] = scores[list(classes.values())]
        weight, bias = target.m[level].parameters()
        weight.copy_(rows[..., :-1].reshape(weight.shape))
        bias.copy_(rows[..., -1].flatten())
        carried += [weight, bias]
    return carried
