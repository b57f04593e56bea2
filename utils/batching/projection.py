"""Projecting boxes and polygons through 3x3 matrices, for a whole batch at once."""

from collections.abc import Sequence

import numpy as np

MIN_DEPTH = 1e-3  # of a point under perspective, which would otherwise flip beyond the horizon


def create_translations(offsets: np.ndarray) -> np.ndarray:
    """Return the matrices (..., 3, 3) that translate by `offsets` (..., 2)."""
    matrices = np.zeros((*offsets.shape[:-1], 3, 3))
    matrices[...] = np.eye(3)
    matrices[..., :2, 2] = offsets
    return matrices


def project_points(x: np.ndarray, y: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Project the coordinates `x` and `y` (..., n) through `matrices` (n, 3, 3). Return (2, ..., n)."""
    new_x, new_y, depth = (x * row[0] + y * row[1] + row[2] for row in matrices.transpose(1, 2, 0))
    return np.stack([new_x, new_y]) / np.maximum(depth, MIN_DEPTH)


def project_boxes(boxes: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Return the corner boxes (n, 4) that enclose the projections of `boxes`."""
    corners = project_points(boxes.T[[0, 2, 2, 0]], boxes.T[[1, 1, 3, 3]], matrices)
    return np.concatenate([corners.min(1), corners.max(1)]).T


def project_polygons(polygons: Sequence[np.ndarray], matrices: np.ndarray) -> list[np.ndarray]:
    """Project each of `polygons` (points, 2) through its matrix."""
    counts = np.array([len(polygon) for polygon in polygons])
    x, y = np.concatenate(polygons).T
    return np.split(project_points(x, y, matrices.repeat(counts, 0)).T, counts.cumsum()[:-1])


def compute_visible_boxes(polygons: Sequence[np.ndarray], width: int, height: int) -> np.ndarray:
    """Return the corner boxes (n, 4) around the part of each polygon that is inside the frame; zeros if none is."""
    counts = np.array([len(polygon) for polygon in polygons])
    first_indices = counts.cumsum() - counts
    starts = np.concatenate(polygons).T.copy()  # (2, edges)
    next_indices = np.arange(1, counts.sum() + 1)
    next_indices[first_indices + counts - 1] = first_indices
    steps = starts[:, next_indices] - starts
    steps[steps == 0] = 1e-12
    frame = np.array([[width], [height]])

    # Each edge is clipped to the interval of its parameter, within [0, 1], that lies inside the frame on both axes.
    at_zero, at_limit = -starts / steps, (frame - starts) / steps
    entry = np.minimum(at_zero, at_limit).max(0).clip(min=0)
    exit_ = np.maximum(at_zero, at_limit).min(0).clip(max=1)
    ends = starts + np.stack([entry, exit_])[:, None] * steps
    low = np.minimum.reduceat(np.where(entry <= exit_, ends.min(0), np.inf), first_indices, axis=1)
    high = np.maximum.reduceat(np.where(entry <= exit_, ends.max(0), -np.inf), first_indices, axis=1)

    # A frame corner is inside a polygon if a horizontal ray from it crosses an odd number of edges.
    for y, parameter in ((0, at_zero[1]), (height, at_limit[1])):
        crosses = (starts[1] > y) != (starts[1, next_indices] > y)
        crossing_x = starts[0] + parameter * steps[0]
        for x in (0, width):
            inside = np.logical_xor.reduceat(crosses & (crossing_x > x), first_indices)
            low[:, inside] = np.minimum(low[:, inside], [[x], [y]])
            high[:, inside] = np.maximum(high[:, inside], [[x], [y]])
    return np.where(np.isfinite(low[0]), np.concatenate([low, high]), 0).T
