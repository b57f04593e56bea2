"""Carrying a head of towers into another, with other families, a keypoint, or other classes."""

from collections.abc import Mapping

from torch import Tensor, nn

from asymyolo.models.tower_head import TowerDetect
from asymyolo.models.weights.copying import copy_matching


def _by_family(layer: nn.Conv2d, families: int) -> list[Tensor]:
    """Views of its weight and bias as (families, outputs of each, inputs)."""
    return [values.view(families, len(values) // families, -1) for values in layer.parameters()]


def _carry_classes(old: Tensor, new: Tensor, classes: Mapping[int, int]) -> None:
    """A class that is new starts as the mean of the old ones, which knows an object from the background."""
    new[:] = old.mean(0)
    new[list(classes)] = old[list(classes.values())]


def carry_tower_head(source: TowerDetect, target: TowerDetect, classes: Mapping[int, int]) -> list[nn.Parameter]:
    """Fill the levels of `target` that `source` has at the same stride. Returns what is now pretrained.

    `classes` gives the old number of each new class that has one. A family that the source lacks takes its first.
    """
    origins = [source.families.index(name) if name in source.families else 0 for name in target.families or ["square"]]
    carried = list(target.pools.parameters())  # they start as the average
    alike = (source.layout.maps, source.layout.values) == (target.layout.maps, target.layout.values)
    if alike and all(classes.get(label) == label for label in range(target.nc)):
        target.pools.load_state_dict(source.pools.state_dict(), strict=False)
    for level, stride in enumerate(target.stride.tolist()):
        if stride not in source.stride.tolist():
            continue
        old_level = source.stride.tolist().index(stride)
        for name in ("cv2", "cv3"):
            for stage in (0, 1):
                old_stage = source.get_submodule(f"{name}.{old_level}.{stage}")
                carried += copy_matching(old_stage, target.get_submodule(f"{name}.{level}.{stage}"))
        (old_box, old_classes), (box, class_layer) = source.last_layers(old_level), target.last_layers(level)
        if old_box.in_channels == box.in_channels and source.layout.bins == target.layout.bins:
            shared = min(source.box_size, target.box_size)  # a keypoint that is new stays at zero
            for old, new in zip(_by_family(old_box, source.per_level), _by_family(box, target.per_level)):
                new[:, :shared] = old[origins, :shared]
            carried += box.parameters()
        if old_classes.in_channels == class_layer.in_channels:
            for old, new in zip(_by_family(old_classes, source.per_level), _by_family(class_layer, target.per_level)):
                for family, origin in enumerate(origins):
                    _carry_classes(old[origin], new[family], classes)
            carried += class_layer.parameters()
    return carried
