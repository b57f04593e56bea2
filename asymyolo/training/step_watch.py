"""Noticing steps that gave NaN, without making a GPU's host wait for each step to know."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from asymyolo.utils.errors import UserError, log

MOST_SKIPPED_STEPS = 20  # in a row
SCALE_HALVINGS = 16  # float16's loss scale may skip this many while it settles
UNREAD_STEPS = 500  # at most, on a GPU; they are also read when an epoch ends


class StepWatch:
    """A step that fails is skipped by the optimiser in any case. This decides what else follows from it."""

    def __init__(self, term_names: Sequence[str], skipped: int = 0) -> None:
        self.names, self.skipped = term_names, skipped  # in a row
        self.proven = False  # whether a step has been seen to work
        self._unread: list[tuple[Tensor, Tensor]] = []

    def note(self, terms: Tensor, stepped: Tensor) -> None:
        self._unread.append((terms, stepped))

    def is_due(self, in_float16: bool) -> bool:
        """float16 does not work at all on some cards, so until it has, each step is read at once."""
        return not self._unread[-1][0].is_cuda or (in_float16 and not self.proven) or len(self._unread) >= UNREAD_STEPS

    def read(self, epoch: int, in_float16: bool) -> bool:
        """Returns whether float16 has failed. Gradients overflow while its scale settles, but a loss should not."""
        if not self._unread:
            return False
        terms, flags = (torch.stack(column) for column in zip(*self._unread))
        steps = torch.cat([terms, flags[:, None]], dim=1).cpu().numpy()
        self._unread = []
        for step in steps:
            self.skipped, self.proven = (0, True) if step[-1] else (self.skipped + 1, self.proven)
            culprits = [name for name, term in zip(self.names, step) if self.skipped and not math.isfinite(term)]
            if in_float16 and (culprits or self.skipped > SCALE_HALVINGS):
                return True
            cause = f"the {' and '.join(culprits)} loss" if culprits else "the gradient"
            if self.skipped >= MOST_SKIPPED_STEPS:
                raise UserError(
                    f"{cause} was NaN or infinite {MOST_SKIPPED_STEPS} steps in a row in epoch {epoch}; lower lr0 or "
                    "the loss gains. Saved weights are intact"
                )
            if culprits:
                log.warning(f"{cause} was NaN or infinite; the step is skipped")
        return False
