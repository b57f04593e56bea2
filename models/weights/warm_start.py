"""Warm start: carry as much of one model into another as their differences allow, following the graph."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from asymyolo.models.config import Config, load_config
from asymyolo.models.insertion import renumbered
from asymyolo.models.weights.copying import copy_matching
from asymyolo.models.weights.head_transfer import carry_head
from asymyolo.models.weights.neck_transfer import carry_neck
from asymyolo.models.weights.row_matching import Origins, channel_origins, copies_of, match_rows, parts_of
from asymyolo.models.yolo import Model
from asymyolo.utils.errors import UserError

MIN_BACKBONE_SHARE = 0.5  # with less than this of either backbone, the weights are for another model


class WarmStart(NamedTuple):
    origins: Origins
    fresh: list[str]  # the parameters that got no weights
    share: float  # of all parameters, those that did

    def fresh_rows(self) -> list[int]:
        return sorted({int(name.split(".")[1]) for name in self.fresh})


def config_for(source: Model, cfg: str | Path | Config) -> Config:
    """A model YAML. Where it leaves its head's shape open, that is the source's, so that more weights fit."""
    config = load_config(cfg)
    return {**source.head.shape_settings(), **config} if ("anchors" in config) == ("anchors" in source.yaml) else config


def _readers(block: nn.Module, shape: tuple[int, ...]) -> set[nn.Module]:
    """The convolutions that read the block's own input."""
    probe, readers, was_training = torch.zeros(1, *shape), set(), block.training
    convolutions = [module for module in block.modules() if isinstance(module, nn.Conv2d) and module.groups == 1]
    hooks = [
        c.register_forward_pre_hook(lambda c, given: readers.add(c) if given[0] is probe else None)
        for c in convolutions
    ]
    block.eval()(probe)
    block.train(was_training)
    for hook in hooks:
        hook.remove()
    return readers


def _carry_block(
    old: nn.Module, new: nn.Module, columns: np.ndarray | None, shape: tuple[int, ...]
) -> list[nn.Parameter]:
    """`columns` has the old input channel for each new one, if they are not simply the same."""
    filled = copy_matching(old, new)
    readers = _readers(new, shape) if columns is not None else set()
    given = dict(old.named_modules())
    for name, conv in new.named_modules():
        before = given.get(name)
        if not (isinstance(conv, nn.Conv2d) and isinstance(before, nn.Conv2d) and conv.groups == before.groups == 1):
            continue
        if (conv.out_channels, conv.kernel_size) != (before.out_channels, before.kernel_size):
            continue
        if conv in readers and columns is not None:
            order = columns
        elif conv.in_channels != before.in_channels:  # it joins more or fewer inner blocks, and the first are the same
            order = np.where(np.arange(conv.in_channels) < before.in_channels, np.arange(conv.in_channels), -1)
        else:
            continue
        if 0 <= order.max() < before.in_channels:  # a channel that is new starts with no say
            conv.weight.copy_(before.weight[:, order] * torch.from_numpy(order >= 0)[:, None, None])
            filled.append(conv.get_parameter("weight"))
    return filled


def _carry_row(source: Model, target: Model, index: int, origins: Origins) -> list[nn.Parameter]:
    old_inputs, inputs = source.rows[origins[index]].inputs, target.rows[index].inputs
    columns = None
    if len(old_inputs) == len(inputs) == 1 and old_inputs[0] in source.shapes and inputs[0] in target.shapes:
        old = parts_of(source, old_inputs[0], {row: row for row in origins.values()})
        columns = channel_origins(old, parts_of(target, inputs[0], origins))
        if np.array_equal(columns, np.arange(source.shapes[old_inputs[0]][0])):
            columns = None
    filled = []
    for old_block, block in zip(copies_of(source, origins[index]), copies_of(target, index)):
        filled += _carry_block(old_block, block, columns, target.shapes.get(inputs[0], ()))
        columns = None  # the next of a stack reads this one
    return filled


def _require_fit(source: Model, target: Model, filled: set[nn.Parameter]) -> None:
    old, new = ([*model.model[: len(model.yaml["backbone"])].parameters()] for model in (source, target))
    carried = sum(p.numel() for p in new if p in filled)
    share = carried / max(min(sum(p.numel() for p in old), sum(p.numel() for p in new)), 1)
    if share < MIN_BACKBONE_SHARE:
        raise UserError(
            f"the weights barely fit this model YAML ({share:.0%} of its backbone): they are for another size or "
            "family. Use matching weights, or train with --weights ''"
        )


@torch.no_grad()
def warm_start(source: Model, target: Model) -> WarmStart:
    """Fill `target` from `source`. A row that is written as it was there also takes its `overrides`."""
    origins = match_rows(source, target)
    filled = {p for index in origins for p in _carry_row(source, target, index, origins)}
    _require_fit(source, target, filled)
    filled.update(carry_neck(source, target), carry_head(source, target))
    unchanged = {old: new for new, old in origins.items() if source.rows[old][1:] == target.rows[new][1:]}
    if source.yaml.get("activation") == target.yaml.get("activation"):
        target.add_overrides(renumbered(source.yaml.get("overrides", {}), unchanged))

    trained = {name: p for name, p in target.named_parameters() if p.requires_grad}
    fresh = [name for name, p in trained.items() if p not in filled]
    share = 1 - sum(trained[name].numel() for name in fresh) / sum(p.numel() for p in trained.values())
    return WarmStart(origins, fresh, share)
