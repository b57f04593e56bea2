"""The input size and the tiles of a run: what was asked for, what its weights had, or what suits its objects."""

from typing import NamedTuple

import numpy as np

from asymyolo.flags import AUTO, RecipeOptions
from asymyolo.models.runtime.runner import USUAL_SIZE
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.windows import window_slots
from asymyolo.utils.errors import log
from asymyolo.utils.general import round_up

SMALL_SHARE = 0.1  # the objects that count as the small ones
ENOUGH_PIXELS = 24  # for the side of a small one: three cells of the finest map
TOO_FEW_PIXELS = 16  # below this, the largest input is not enough and tiles pay
SMALLEST, LARGEST, STEP = 320, 1280, 32


class Advice(NamedTuple):
    imgsz: int
    small_side: float  # of the small objects at that size, in pixels
    tile: bool

    def __str__(self) -> str:
        small = f"a tenth of its objects are then under {self.small_side:.0f} px"
        text = f"--imgsz {self.imgsz} suits this data; {small}."
        return text + " That is too few, and the images have more: train with --tile." * self.tile


def advise(split: Split) -> Advice:
    """The least size at which small objects get enough pixels, but none that enlarges the typical image."""
    sides = np.sqrt(split.box_sizes(1).prod(1))  # as parts of their images' long sides
    small, native = float(np.quantile(sides, SMALL_SHARE)) if len(sides) else 1.0, float(np.median(split.shapes.max(1)))
    size = round_up(min(max(ENOUGH_PIXELS / small, SMALLEST), native, LARGEST), STEP)
    return Advice(max(size, 2 * STEP), small * size, small * size < TOO_FEW_PIXELS and native >= 1.5 * size)


def choose_input(
    options: RecipeOptions, split: Split, own_size: int | None, own_tile: int | None
) -> tuple[int, int | None]:
    """The input's side and the tile's, which may be AUTO. `own_size` and `own_tile` are the starting weights'."""
    tile = own_tile if options.tile is None else options.tile or None
    if options.imgsz != AUTO:
        return options.imgsz or own_size or USUAL_SIZE, tile
    if tile:  # at their own resolution
        return USUAL_SIZE if tile == AUTO else min(tile, LARGEST), tile
    log.info(str(advice := advise(split)))
    return advice.imgsz, None


def sample_count(split: Split, tile: int | None) -> int:
    """In an epoch."""
    return len(window_slots(split, tile)[0]) if tile else len(split)
