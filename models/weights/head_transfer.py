"""Carrying one head into another: which class is which, and which kind of head takes what from which."""

from collections.abc import Sequence

from torch import nn

from asymyolo.models.common import Detect
from asymyolo.models.tower_head import TowerDetect
from asymyolo.models.weights.anchor_head_transfer import carry_anchor_head
from asymyolo.models.weights.tower_head_transfer import carry_tower_head
from asymyolo.models.yolo import Model
from asymyolo.utils.datasets.class_lists import plain_name


def match_classes(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """The old number of each new class that has one."""
    by_number = {label: label for label in range(len(new))}
    if list(old) == list(new) or len(old) == len(new) == 1:
        return by_number
    known = {plain_name(name): label for label, name in enumerate(old)}
    by_name = {label: known[plain_name(name)] for label, name in enumerate(new) if plain_name(name) in known}
    if by_name:
        return by_name
    all_renamed = len(old) == len(new)
    return by_number if all_renamed else {}


def carry_head(source: Model, target: Model) -> list[nn.Parameter]:
    """Fill what can be filled of the target's head, and return those parameters."""
    classes = match_classes(list(source.names.values()), list(target.names.values()))
    if isinstance(source.head, Detect) and isinstance(target.head, Detect):
        return carry_anchor_head(source.head, target.head, classes)
    if isinstance(source.head, TowerDetect) and isinstance(target.head, TowerDetect):
        return carry_tower_head(source.head, target.head, classes)
    return []
