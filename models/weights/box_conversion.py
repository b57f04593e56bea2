"""The linear map that best turns one prediction map's raw box values into another's.

The coders are not linear in each other, so it is fitted: on simulated boxes of the kind that the old map finds, to
bring the new map's edges as near as possible to the old one's.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from asymyolo.models.coders import AnchorCoder
from asymyolo.utils.general import xywh2xyxy
from asymyolo.utils.maps import Cells, PredictionMap, origin_cell

SIZE_SPREAD = 0.45  # of the log size, around its anchor, of the boxes that a map is sure of
CENTRE_SPREAD = 0.35  # of their centres, in cells
SAMPLES = 600
FARTHEST_ANCHOR = 2.5
LARGEST_RAW_VALUE = 4  # a sigmoid is flat beyond this, so no trained map gives more
SMALL_ERROR = 0.03  # of a box's side; larger errors count linearly and not squared, as they do in IoU


def _typical_boxes(old: PredictionMap, new: PredictionMap) -> np.ndarray:
    """Boxes of about the old anchor's size, around the middle of the new map's first cell."""
    random = np.random.default_rng(0)
    old_cell, new_cell = Cells(origin_cell(old)), Cells(origin_cell(new))
    centres = (new_cell.corner + 0.5 + random.normal(0, CENTRE_SPREAD, (SAMPLES, 2))) * new.stride
    sizes = old_cell.anchor * np.exp(random.normal(0, SIZE_SPREAD, (SAMPLES, 2)))
    return np.hstack([centres, sizes])


def _old_values(boxes: np.ndarray, coder: AnchorCoder, old: PredictionMap, new: PredictionMap) -> np.ndarray:
    """What the old weights would give for these boxes, once they pass through the new map's pooling.

    A newly pooled cell, half a cell further on, is the mean of the old cell and of its next neighbour.
    """
    to_neighbour = 2 * np.subtract(new.offset, old.offset)
    neighbour = replace(old, offset=tuple(old.offset + to_neighbour))
    own, next_door = (coder.encode(boxes, Cells(origin_cell(m).astype(np.float64))) for m in (old, neighbour))
    return (own + next_door) / 2


def _free_entries(inputs: int, outputs: int) -> np.ndarray:
    """(inputs + 1, outputs): which entries of the matrix may differ from zero.

    Every coder's values alternate between the x and y axes, and one axis says nothing of the other.
    """
    same_axis = np.arange(inputs)[:, None] % 2 == np.arange(outputs) % 2
    constant_term = np.ones((1, outputs), bool)
    return np.vstack([same_axis, constant_term])


def _fit(given: np.ndarray, boxes: np.ndarray, coder: AnchorCoder, cell: Cells[np.ndarray]) -> np.ndarray:
    """The matrix under which `given`, whose last column is 1, decodes most nearly to `boxes`."""
    from scipy.optimize import least_squares

    free = _free_entries(given.shape[1] - 1, coder.size)

    def matrix(entries: np.ndarray) -> np.ndarray:
        whole = np.zeros(free.shape)
        whole[free] = entries
        return whole

    def edge_errors(entries: np.ndarray) -> np.ndarray:
        drawn = coder.decode(given @ matrix(entries), cell)
        errors = ((xywh2xyxy(drawn) - xywh2xyxy(boxes)) / np.tile(boxes[:, 2:], 2)).ravel()
        return errors / (1 + np.square(errors / SMALL_ERROR)) ** 0.25

    with np.errstate(all="ignore"):
        wanted = coder.encode(boxes, cell)
    reachable = np.isfinite(wanted).all(1)
    first_guess = np.linalg.lstsq(given[reachable], wanted[reachable])[0]  # the best fit of the raw values
    return matrix(least_squares(edge_errors, first_guess[free], method="lm", ftol=1e-3).x)


@lru_cache(maxsize=64)
def box_conversion(
    old: PredictionMap, old_coder: AnchorCoder, new: PredictionMap, new_coder: AnchorCoder
) -> np.ndarray:
    """A matrix (old values + 1, new values). Its last row is the constant term."""
    if np.abs(np.log(np.divide(old.anchor, new.anchor))).max() > np.log(FARTHEST_ANCHOR):
        old = replace(old, anchor=new.anchor)  # the old boxes are of no use here; keep only how they vary
    if old_coder is new_coder and (old.anchor, old.offset, old.scale_xy) == (new.anchor, new.offset, new.scale_xy):
        return np.eye(old_coder.size + 1, old_coder.size)
    boxes = _typical_boxes(old, new)
    with np.errstate(all="ignore"):  # some boxes are out of the old coder's reach
        given = _old_values(boxes, old_coder, old, new)
    usable = np.isfinite(given).all(1) & (abs(given) < LARGEST_RAW_VALUE).all(1)
    return _fit(np.c_[given, np.ones(SAMPLES)][usable], boxes[usable], new_coder, Cells(origin_cell(new)))
