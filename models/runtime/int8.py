"""Which parts of a graph stay in float when the rest becomes int8. Each runtime's own quantiser is given this."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

FLOAT_CONVOLUTIONS = 2  # the first, whose outputs have the widest range


class Step(NamedTuple):
    """One operation of any runtime's graph."""

    name: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    is_convolution: bool


def kept_in_float(steps: Sequence[Step], last_convolutions: bool) -> set[str]:
    """The first convolutions, and the decode after the last, in which pixels and scores could share no scale.

    `steps` are in the order in which they can run. `last_convolutions` is for a runtime whose int8 convolutions can
    only give int8, which is too coarse for a box's edge.
    """
    depths: dict[Hashable, int] = {}  # the most convolutions on any way to each value
    exact = set()
    for step in steps:
        depth = max((depths.get(value, 0) for value in step.inputs), default=0) + step.is_convolution
        depths |= dict.fromkeys(step.outputs, depth)
        if 0 < depth <= FLOAT_CONVOLUTIONS:
            exact.add(step.name)
    convolved: set[Hashable] = set()  # the values that a convolution is still to come after
    for step in reversed(steps):
        if not convolved.isdisjoint(step.outputs):
            convolved.update(step.inputs)
            continue
        if step.is_convolution:
            convolved.update(step.inputs)
        if not step.is_convolution or last_convolutions:
            exact.add(step.name)
    return exact
