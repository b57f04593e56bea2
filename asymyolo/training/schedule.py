"""The schedule of the learning rate, the momentum and the gradient accumulation."""

import math
from typing import NamedTuple

from asymyolo.utils.hyps import Hyp


class StepSettings(NamedTuple):
    learning_rates: list[float]  # of biases, weights and normalization scales, as in results.csv's x/lr columns
    momentum: float  # for SGD
    accumulation: int  # batches per optimizer step


def count_accumulated_batches(hyp: Hyp, batch_size: int) -> int:
    """Return the batches per optimizer step after the warm-up."""
    return max(round(hyp.nominal_batch / batch_size), 1)


class Schedule(NamedTuple):
    """Depends only on the epoch and the batch number, so it has no state to resume."""

    hyp: Hyp
    batch_size: int
    epoch_count: int
    batch_count: int  # per epoch
    cosine: bool

    def get_settings(self, epoch: int, batch_number: int) -> StepSettings:
        hyp = self.hyp
        progress = (epoch + hyp.smooth_schedule * batch_number / self.batch_count) / self.epoch_count
        remaining = (1 + math.cos(math.pi * progress)) / 2 if self.cosine else 1 - progress
        rate = hyp.lr0 * (hyp.lrf + remaining * (1 - hyp.lrf))
        warmup_steps = max(round(hyp.warmup_epochs * self.batch_count), hyp.warmup_steps, 1)
        warmup_progress = min((epoch * self.batch_count + batch_number) / warmup_steps, 1)
        return StepSettings(
            [initial + (rate - initial) * warmup_progress for initial in (hyp.warmup_bias_lr, 0, 0)],
            hyp.warmup_momentum + (hyp.momentum - hyp.warmup_momentum) * warmup_progress,
            round(1 + (count_accumulated_batches(hyp, self.batch_size) - 1) * warmup_progress),
        )
