"""The exponential moving average of the weights."""

import copy
import math

import torch
from torch import Tensor, nn

from asymyolo.models.yolo import Model

MAX_WINDOW_FRACTION = 0.4  # of the steps so far


def _list_float_tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


class ModelEMA:
    """Averages the weights and the BatchNorm statistics into `model`, which is what is validated and saved."""

    def __init__(self, model: Model, warmup_steps: float, min_window_steps: float = 0) -> None:
        """The decay warms up as `0.9999 * (1 - exp(-step / warmup_steps))`.

        The averaging window is at least `min(min_window_steps, 0.4 * step)` steps.
        """
        self.warmup_steps = warmup_steps
        self.min_window_steps = min_window_steps
        self.update_count = 0
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.averages = _list_float_tensors(self.model)
        self.sources = _list_float_tensors(model)
        pairs = zip(model.buffers(), self.model.buffers())
        self._statistics = [(source, mean) for source, mean in pairs if source.is_floating_point() and source.ndim == 1]

    def advance_schedule(self) -> float:
        """Count one more update, and return the weight that the current values have in it."""
        self.update_count += 1
        decay = 0.9999 * (1 - math.exp(-self.update_count / max(self.warmup_steps, 1e-9)))
        window = max(min(self.min_window_steps, MAX_WINDOW_FRACTION * self.update_count), 1)
        return min(1 - decay, 1 / window)

    def update(self, weight: Tensor) -> None:
        if not weight.is_cuda:
            torch._foreach_lerp_(self.averages, self.sources, weight.item())
            return
        differences = torch._foreach_sub(self.sources, self.averages)  # the fused lerp takes no scalar tensor
        torch._foreach_mul_(differences, weight)
        torch._foreach_add_(self.averages, differences)

    def repair_statistics(self) -> None:
        """Replace the non-finite BatchNorm statistics that a failed forward pass leaves with their averages."""
        if self._statistics:
            sources, means = map(list, zip(*self._statistics))
            joined = torch.cat(sources)
            repaired = torch.where(joined.isfinite(), joined, torch.cat(means))
            torch._foreach_copy_(sources, repaired.split([len(source) for source in sources]))

    def is_finite(self) -> bool:
        return bool(torch.stack(torch._foreach_norm(self.averages + self.sources, math.inf)).isfinite().all())
