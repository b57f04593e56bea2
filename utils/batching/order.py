"""Which samples form each batch of an epoch, and which ones a mosaic may add."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asymyolo.utils.assign import Targets
from asymyolo.utils.augmentations import Shape
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.samples import SampleSource
from asymyolo.utils.general import round_up

MAX_PARTNER_WEIGHT = 5  # of an image with a rare class


class BatchSpec(NamedTuple):
    epoch: int
    position: int  # of the first sample in the epoch's order
    indices: Sequence[int]  # of the samples
    shape: Shape
    mosaic: bool


class BatchData(NamedTuple):
    inputs: dict[str, np.ndarray]  # the rendered images, or the device renderer's inputs
    targets: Targets
    unreadable: dict[int, str]  # the error of each image that was substituted


def order_epoch(
    source: SampleSource,
    seed: int,
    epoch: int,
    batch_size: int,
    mosaic: bool = True,
    rect: tuple[int, int] | None = None,
    weights: np.ndarray | None = None,
) -> list[BatchSpec]:
    """List an epoch's batches. With `rect`, a model's (stride, minimum side), samples are sorted by aspect ratio."""
    count = len(source)
    rng = np.random.default_rng([seed, epoch])
    if rect:
        order = np.argsort(source.shapes[:, 0] / source.shapes[:, 1], kind="stable")
    else:
        order = rng.permutation(count) if weights is None else rng.choice(count, count, p=weights / weights.sum())
    specs = []
    position = 0
    # Batch sizes differ by at most one: a last batch of one or two images would disturb BatchNorm before validation.
    for indices in np.array_split(order, -(-count // batch_size)):
        height = width = source.side
        if rect:
            height, width = (max(round_up(side, rect[0]), rect[1]) for side in source.shapes[indices].max(0))
        specs.append(BatchSpec(epoch, position, indices.tolist(), (height, width), mosaic and not rect))
        position += len(indices)
    return specs


def count_partner_repeats(split: Split, balance: float) -> np.ndarray:
    """Return each image's integer weight as a mosaic's other tile: its rarest class's rarity to the power `balance`."""
    classes = split.labels.classes
    weights = np.ones(len(split))
    if not (balance and len(classes)):
        return weights.astype(np.int64)
    counts = np.bincount(classes)
    np.maximum.at(weights, split.owners, (counts.max() / counts[classes]) ** balance)
    return np.rint(4 * weights.clip(max=MAX_PARTNER_WEIGHT)).astype(np.int64)


def list_mosaic_partners(source: SampleSource, balance: float) -> np.ndarray:
    """List the sample indices from which a mosaic draws its other tiles, each repeated by its weight."""
    return np.repeat(np.arange(len(source)), count_partner_repeats(source.split, balance)[source.images])
