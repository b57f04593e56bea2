"""The names that a model YAML's rows can use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

C = TypeVar("C", bound=type)
Channels = Literal["none", "in", "in_out"]


@dataclass(frozen=True)
class Block:
    build: Any
    channels: Channels
    repeats: bool


BLOCKS: dict[str, Block] = {}


def register(channels: Channels = "in_out", repeats: bool = False, name: str | None = None) -> Callable[[C], C]:
    """Make a module class available to model YAMLs, under its own name unless `name` is given.

    `channels` says what the constructor gets before the row's args:
        "in_out"  the input channels; the row's first arg is the output channels, scaled by width_multiple
        "in"      the input channels
        "none"    nothing
    A row with several inputs gives a list of input channels. With `repeats`, the row's repeat count follows the
    channels; otherwise the block is stacked that many times.
    """

    def add(cls: C) -> C:
        BLOCKS[name or cls.__name__] = Block(cls, channels, repeats)
        return cls

    return add
