"""Fitting anchors to a dataset's boxes. An anchor that belongs to a shape family stays in it."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from asymyolo.utils.assign import size_mismatch
from asymyolo.utils.general import FAMILIES, SQUARE_RATIO, shape_family

GOOD_COVERAGE = 0.98
MOST_BOXES = 10_000
MUTATIONS = 1000
STRETCHES = (1, 1.25, 1.6, 2, 2.4, 3.2, 4)
_EDGE = np.log(SQUARE_RATIO)
_LOG_ASPECT = np.array([(-0.95 * _EDGE, 0.95 * _EDGE), (1.05 * _EDGE, np.inf), (-np.inf, -1.05 * _EDGE)])  # by family


def coverage(sizes: np.ndarray, anchors: np.ndarray, anchor_t: float) -> float:
    """The share of boxes that match at least one anchor."""
    return float((size_mismatch(sizes, anchors.reshape(-1, 2)).min(1) < anchor_t).mean())


def stretch_anchors(sizes: np.ndarray, anchors: np.ndarray, anchor_t: float) -> np.ndarray | None:
    """The least change that gives good coverage by only shrinking the first level's anchors and growing the last's.

    Anchors are (levels, per_level, 2). Each level keeps objects of the size that pretrained weights expect there.
    """
    for shrink, grow in sorted(product(STRETCHES, repeat=2), key=math.prod):
        trial = anchors.copy()
        trial[0] /= shrink
        trial[-1] *= grow
        if coverage(sizes, trial, anchor_t) > GOOD_COVERAGE:
            return trial
    return None


def _clusters(sizes: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Log sizes of `count` typical boxes, smallest first."""
    from scipy.cluster.vq import kmeans

    logs = np.log(np.resize(sizes, (max(len(sizes), 4 * count), 2)))
    centres = kmeans(logs + random.normal(0, 0.05, logs.shape), count, iter=5, seed=random)[0]
    centres = np.resize(centres, (count, 2))  # k-means drops a cluster that empties
    return centres[np.argsort(centres.sum(1))]


def _keep_families(logs: np.ndarray, families: Sequence[int]) -> np.ndarray:
    """Order each column by area, and bring each anchor's aspect back into its family's range."""
    if not families:
        flat = logs.reshape(-1, 2)
        return flat[np.argsort(flat.sum(1))].reshape(logs.shape)
    scale = logs.mean(2)
    aspect = np.clip(logs[..., 0] - logs[..., 1], *_LOG_ASPECT[list(families)].T)
    kept = np.stack([scale + aspect / 2, scale - aspect / 2], axis=2)
    return np.take_along_axis(kept, np.argsort(scale, axis=0)[..., None], axis=0)


def fit_anchors(
    sizes: np.ndarray, levels: int, per_level: int, family_names: Sequence[str], anchor_t: float, seed: int = 0
) -> np.ndarray:
    """Anchors (levels, per_level, 2) for box sizes in pixels: k-means, then mutations that improve the match."""
    random = np.random.default_rng(seed)
    sizes = random.permutation(sizes[sizes.max(1) >= min(2, sizes.max())])[:MOST_BOXES]
    families = [FAMILIES.index(name) for name in family_names]
    if families:
        members = [sizes[shape_family(sizes) == family] for family in families]
        best = np.stack([_clusters(own if len(own) >= levels else sizes, levels, random) for own in members], axis=1)
    else:
        best = _clusters(sizes, levels * per_level, random).reshape(levels, per_level, 2)
    widths, heights = np.log(sizes, dtype=np.float32).T[:, None]

    def fitness(logs: np.ndarray) -> float:
        anchor_widths, anchor_heights = logs.reshape(-1, 2).astype(np.float32).T[..., None]
        match = np.exp(-np.maximum(abs(widths - anchor_widths), abs(heights - anchor_heights)).min(0))
        return float((match * (match > 1 / anchor_t)).mean())

    best = _keep_families(best, families)
    score = fitness(best)
    for _ in range(MUTATIONS):
        trial = _keep_families(best + random.normal(0, 0.1 * random.random(), best.shape), families)
        if (trial_score := fitness(trial)) > score:
            best, score = trial, trial_score
    return np.exp(best)
