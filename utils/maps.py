"""Prediction maps, and the flat table through which assignment, loss and decoding see them.

Shape letters: B images, M maps, N cells over all maps, A anchors in a block, V values a cell.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, NamedTuple

import numpy as np

from asymyolo.utils.arrays import Array, constant, join

Sizes = tuple[tuple[int, int], ...]  # (height, width) of each map


@dataclass(frozen=True)
class PredictionMap:
    """A grid of predictions that share an anchor."""

    level: int
    stride: float
    anchor: tuple[float, float]  # pixels
    offset: tuple[float, float] = (0.0, 0.0)  # cells; a pooled cell lies between its two sources
    family: int = 0  # index in general.FAMILIES
    scale_xy: float = 1.0  # Darknet's grid sensitivity


class Cells(NamedTuple, Generic[Array]):
    """Some rows of the table: what a box coder needs to know of each cell."""

    rows: Array  # (..., 6)

    @property
    def corner(self) -> Array:
        """The top-left corner in cells, offset included."""
        return self.rows[..., 0:2]

    @property
    def stride(self) -> Array:
        return self.rows[..., 2:3]

    @property
    def anchor(self) -> Array:
        return self.rows[..., 3:5]

    @property
    def scale_xy(self) -> Array:
        return self.rows[..., 5:6]


def origin_cell(m: PredictionMap) -> np.ndarray:
    """The table row of a map's top-left cell."""
    return np.array([*m.offset, m.stride, *m.anchor, m.scale_xy], np.float32)


def cell_rows(maps: Sequence[PredictionMap], ones: Sequence[Array]) -> Array:
    """The (N, 6) rows of all cells, from an (H, W, 1) array of ones for each map. It can be traced for any size."""
    step_x, step_y = (constant(step, ones[0]) for step in np.eye(2, 6, dtype=np.float32))
    grids = [
        (plane.cumsum(0) - 1) * step_y + (plane.cumsum(1) - 1) * step_x + constant(origin_cell(m), plane)
        for m, plane in zip(maps, ones)
    ]
    return join([grid.reshape(-1, 6) for grid in grids], 0)


class Table:
    """Every cell of every map for one input shape, in output order: map, y, x."""

    def __init__(self, maps: tuple[PredictionMap, ...], sizes: Sizes) -> None:
        self.maps = maps
        self.extent = np.array(sizes)[:, ::-1]  # (M, 2) width and height in cells
        counts = self.extent.prod(1)
        self.start = np.cumsum(counts) - counts  # (M,)
        self.origins = Cells(np.stack([origin_cell(m) for m in maps]))  # (M, 6)
        self.rows = cell_rows(maps, [np.ones((*size, 1), np.float32) for size in sizes])
        self.level = np.repeat([m.level for m in maps], counts)  # (N,)
        self.family = np.repeat([m.family for m in maps], counts)

    def index(self, map_index: np.ndarray, cell: np.ndarray) -> np.ndarray:
        """The rows of integer cells (x, y) on the given maps."""
        return self.start[map_index] + cell[..., 1] * self.extent[:, 0][map_index] + cell[..., 0]


@lru_cache(maxsize=32)
def table_for(maps: tuple[PredictionMap, ...], sizes: Sizes) -> Table:
    return Table(maps, sizes)


def as_grids(block: Array, values: int) -> Array:
    """View a head's block (B, A * V, H, W) as YOLOv5's training output (B, A, H, W, V)."""
    batch, channels, height, width = block.shape
    split = block.reshape(batch, channels // values, values, height, width)
    return split.transpose(0, 1, 3, 4, 2) if isinstance(split, np.ndarray) else split.permute(0, 1, 3, 4, 2)


def sizes_of(grids: Sequence[Array]) -> Sizes:
    return tuple((int(grid.shape[2]), int(grid.shape[3])) for grid in grids for _ in range(int(grid.shape[1])))


def flatten(grids: Sequence[Array]) -> Array:
    """(B, N, V), in the order of the table."""
    return join([grid.reshape(grid.shape[0], -1, grid.shape[-1]) for grid in grids], 1)
