"""Is one model better than another? docs/compare.md gives the reasoning.

A model's figures are an array (runs, 1 + blocks): each run's figure on all images, then with each block left out.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

ALPHA, POWER = 0.05, 0.8
MOST_BLOCKS = 40
MIN_DEGREES_OF_FREEDOM = 2  # with fewer, a 95% interval spans more than four standard errors on each side


class Difference(NamedTuple):
    value: float
    low: float
    high: float
    detectable: float  # a true difference of this size is found with probability POWER
    covers_seeds: bool
    needs_more_seeds: bool = False  # the interval is wide because the spread between runs is barely known

    @property
    def verdict(self) -> str:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "cannot tell"


def image_blocks(images: int) -> np.ndarray:
    """Each image's block. Neighbours stay together, as files that sort together are often frames of one scene."""
    return np.arange(images) * min(MOST_BLOCKS, images) // images


def _jackknife(left_out: np.ndarray) -> np.ndarray:
    """The variance of a figure over validation sets, from its values (..., blocks) with each block left out."""
    return (left_out.shape[-1] - 1) * left_out.var(-1)


def _detectable(df: float, alpha: float) -> float:
    """In estimated standard errors, which from few runs fall short of the true one more often than not."""
    critical = stats.t.isf(alpha / 2, df)
    shift = optimize.brentq(lambda shift: special.nctdtr(df, shift, critical) - (1 - POWER), 0, 2 * critical + 2)
    return float(shift / np.sqrt(special.chdtri(df, 0.5) / df))


def difference(baseline: np.ndarray, other: np.ndarray, comparisons: int = 1) -> Difference | None:
    """`other` less `baseline`, with an interval that holds for `comparisons` at once. None if the data cannot say."""
    if not (np.isfinite(baseline).all() and np.isfinite(other).all()) or baseline.shape[1] < 3:
        return None
    gap = other.mean(0) - baseline.mean(0)
    repeated = [runs for runs in (baseline, other) if len(runs) > 1]
    parts, counted_twice = [], 0.0
    for runs in repeated:
        share = 1 / len(runs) + (len(repeated) == 1)  # a lone run is taken to vary as the other model's do
        parts.append((runs[:, 0].var(ddof=1) * share, len(runs) - 1))
        # A run's luck on particular images is in the spread of the runs, and again in the jackknife.
        counted_twice += _jackknife((runs - runs.mean(0))[:, 1:]).sum() / (len(runs) - 1) * share
    parts.append((max(float(_jackknife(gap[1:])) - counted_twice, 0.0), len(gap) - 2))
    value, variance = float(gap[0]), sum(part for part, _ in parts)
    if variance < 1e-24:
        return Difference(value, value, value, 0.0, bool(repeated))
    df = variance**2 / sum(part**2 / freedom for part, freedom in parts)  # Welch and Satterthwaite
    error, alpha = float(np.sqrt(variance)), ALPHA / comparisons
    margin = float(stats.t.isf(alpha / 2, df)) * error
    return Difference(
        value,
        max(value - margin, -1.0),
        min(value + margin, 1.0),
        min(_detectable(df, alpha) * error, 1.0),
        bool(repeated),
        needs_more_seeds=bool(repeated) and df < MIN_DEGREES_OF_FREEDOM and abs(value) <= margin,
    )
