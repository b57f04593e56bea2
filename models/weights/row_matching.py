"""Which row of one model has the job of which row of another, whatever was inserted, removed or replaced."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import nn

from asymyolo.models.common import Concat
from asymyolo.models.yolo import Model

Origins = dict[int, int]  # for rows of the target, the row of the source


def copies_of(model: Model, index: int) -> list[nn.Module]:
    """A row's block, or each of them if the row stacks several."""
    layer = model.model[index]
    return list(layer) if type(layer) is nn.Sequential else [layer]


class _Description(NamedTuple):
    name: str
    args: tuple[object, ...]  # as written, with the width multiple
    size: tuple[int, ...] | None  # of its output, without the channels
    weights: frozenset[tuple[str, tuple[int, ...]]]  # names and shapes

    @classmethod
    def of(cls, model: Model, index: int) -> "_Description":
        row, shape = model.rows[index], model.shapes.get(index)
        weights = [(name, tuple(p.shape)) for name, p in copies_of(model, index)[0].named_parameters()]
        kernels = [(name, sides) for name, sides in weights if len(sides) > 1]
        args = (model.yaml["width_multiple"], repr(row.args))
        return cls(row.name, args, shape and shape[1:], frozenset(kernels or weights))


def _likeness(old: _Description, new: _Description) -> float:
    """Mostly, how many weights fit. Blocks of one shape do different jobs at different strides, unless one moved."""
    written_alike = (old.name, old.args) == (new.name, new.args)
    if not (old.size == new.size or written_alike):
        return 0
    fitting = float(sum(math.prod(shape) for _, shape in old.weights & new.weights))
    if old.name == new.name and old.size == new.size:  # kernels that only read more or fewer channels fit in part
        but_for_inputs = {(name, shape[0], shape[2:]) for name, shape in old.weights - new.weights}
        others = [shape for name, shape in new.weights - old.weights if (name, shape[0], shape[2:]) in but_for_inputs]
        fitting += sum(map(math.prod, others)) / 4
    return fitting * (1 if old.size == new.size else 0.5) * (1.5 if written_alike else 1)


def match_rows(source: Model, target: Model) -> Origins:
    """The pairs of rows with weights, in the order of both, that are most alike in all. The heads are left out."""
    old, new = ([_Description.of(model, index) for index in range(len(model.rows) - 1)] for model in (source, target))
    best = np.zeros((len(old) + 1, len(new) + 1))  # for the rows from each pair on
    likeness = np.array([[_likeness(a, b) for b in new] for a in old]).reshape(len(old), len(new))
    for i in reversed(range(len(old))):
        best[i, :-1] = np.maximum(best[i + 1, :-1], likeness[i] + best[i + 1, 1:])
        best[i] = np.maximum.accumulate(best[i, ::-1])[::-1]
    origins, i, j = {}, 0, 0
    while i < len(old) and j < len(new):  # of equal choices the first, since a new block follows the one it joins
        if likeness[i, j] and best[i, j] == likeness[i, j] + best[i + 1, j + 1]:
            origins[j] = i
            i, j = i + 1, j + 1
        elif best[i, j] == best[i, j + 1]:
            j += 1
        else:
            i += 1
    return origins


class Part(NamedTuple):
    """Some adjacent channels of a row's output."""

    origin: int | None  # the source's row that they come from, if they have one
    width: int


def parts_of(model: Model, index: int, origins: Mapping[int, int]) -> list[Part]:
    """A row's output, traced back through joins and through any unmatched row that keeps its width."""
    width = model.shapes[index][0]
    if index == -1 or index in origins:
        return [Part(origins.get(index, -1), width)]
    inputs = model.rows[index].inputs
    passes_on = isinstance(model.model[index], Concat) or len(inputs) == 1
    if passes_on and sum(model.shapes.get(at, [0])[0] for at in inputs) == width:
        return [part for at in inputs for part in parts_of(model, at, origins)]
    return [Part(None, width)]


def channel_origins(old: list[Part], new: list[Part]) -> np.ndarray:
    """For each new channel, the old one that it is; or -1. Parts go by their origin, or else by their width."""
    starts = np.cumsum([0, *(part.width for part in old)])
    paired: dict[int, int] = {}
    for by_origin in (True, False):
        for at, part in enumerate(new):
            for candidate, other in enumerate(old):
                fits = other == part and part.origin is not None if by_origin else other.width == part.width
                if fits and at not in paired and candidate not in paired.values():
                    paired[at] = candidate
    columns = [
        starts[paired[at]] + np.arange(part.width) if at in paired else np.full(part.width, -1)
        for at, part in enumerate(new)
    ]
    return np.concatenate(columns)


def expected_outputs(source: Model, target: Model, origins: Origins) -> Origins:
    """For rows of the target, the row of the source whose output the pretrained rows that read them expect."""
    expected = dict(origins)
    last_old, last_new = len(source.rows) - 1, len(target.rows) - 1
    for index in reversed(range(last_new + 1)):
        origin = last_old if index == last_new else expected.get(index)
        if origin is None or origin < 0:
            continue
        row, shape = target.rows[index], target.shapes.get(index)
        has_its_job = (
            index == last_new
            or index in origins
            or (row.name == source.rows[origin].name and not has_weights(target, index))
        )
        if has_its_job:
            old_inputs = list(source.rows[origin].inputs)
            for at in row.inputs:
                alike = [old for old in old_inputs if source.shapes.get(old, ()) == target.shapes.get(at)]
                if alike:
                    old_inputs.remove(chosen := origins[at] if origins.get(at) in alike else alike[0])
                    expected.setdefault(at, chosen)
        elif origin not in origins.values() and has_weights(source, origin) and len(row.inputs) == 1:
            expected.setdefault(row.inputs[0], source.rows[origin].inputs[0])  # it replaces that row
        elif len(row.inputs) == 1 and target.shapes.get(row.inputs[0], ()) == shape:
            expected.setdefault(row.inputs[0], origin)  # it was inserted
    return {at: old for at, old in expected.items() if at >= 0 and source.shapes.get(old, ()) == target.shapes.get(at)}


def has_weights(model: Model, index: int) -> bool:
    return any(True for _ in model.model[index].parameters())
