"""Dynamic loss scaling for float16. Unlike torch's GradScaler it is independent of torch's optimizer classes."""

from typing import Any

import torch
from torch import Tensor

INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000  # consecutive finite steps, after which the scale doubles


class LossScaler:
    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.enabled = enabled
        self.scale = torch.full((), INITIAL_SCALE if enabled else 1.0, device=device)
        self.finite_steps = torch.zeros((), device=device)

    def update(self, is_finite: Tensor) -> None:
        if self.enabled:
            self.finite_steps.add_(1).mul_(is_finite)
            should_grow = self.finite_steps >= GROWTH_INTERVAL
            self.scale.mul_(torch.where(is_finite, 1.0 + should_grow, 0.5))
            self.finite_steps.masked_fill_(should_grow, 0)

    def disable(self) -> None:
        self.enabled = False
        self.scale.fill_(1)

    def get_state(self) -> dict[str, Any]:
        """Return the state under GradScaler's keys."""
        if not self.enabled:
            return {}
        constants = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": GROWTH_INTERVAL}
        return {"scale": self.scale.item(), "_growth_tracker": int(self.finite_steps), **constants}

    def load_state(self, stored: dict[str, Any]) -> None:
        if self.enabled and stored:
            self.scale.fill_(stored["scale"])
            self.finite_steps.fill_(stored["_growth_tracker"])
