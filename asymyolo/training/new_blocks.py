"""Bringing new blocks into a pretrained network without wrecking it, whatever they are.

Before training, a block with new weights is taught to give what the pretrained rows after it expect. One that was
inserted is then also faded in: over the first steps its output takes over from its input. Neither leaves a trace in
the network, and only the model that is being stepped is faded, so every checkpoint is exactly the YAML's.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from asymyolo.models.weights.row_matching import expected_outputs, has_weights
from asymyolo.models.weights.warm_start import WarmStart
from asymyolo.models.yolo import Model

TEACHING_STEPS, TEACHING_BATCH, TEACHING_RATE = 200, 8, 0.01
NEAR_ENOUGH = 0.15  # of the expected output; a gate that was taught any further would be stuck wide open
FADE_SHARE, LONGEST_FADE = 0.3, 300  # of a run's steps


def _teach(block: nn.Module, fresh: list[str], inputs: Tensor, wanted: Tensor, device: torch.device) -> None:
    """`fresh` names the block's parameters that may change."""
    block.to(device).eval()
    for name in fresh:  # a pretrained batch norm keeps its statistics
        block.get_submodule(name.rpartition(".")[0]).training = True
    optimiser = torch.optim.Adam([block.get_parameter(name) for name in fresh], TEACHING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, TEACHING_STEPS)
    tolerated = NEAR_ENOUGH**2 * float(wanted.square().mean())
    for _ in range(TEACHING_STEPS):
        chosen = torch.randperm(len(inputs))[:TEACHING_BATCH]
        error = nn.functional.mse_loss(block(inputs[chosen].to(device)), wanted[chosen].to(device))
        if error < tolerated or not error.requires_grad:
            break
        error.backward()
        optimiser.step()
        block.zero_grad()
        schedule.step()
    block.cpu().eval()


@torch.no_grad()
def _output(model: Model, row: int, images: Tensor) -> Tensor:
    return torch.cat([model.row_outputs(part, [row])[row] for part in images.split(TEACHING_BATCH)])


def changes_nothing(model: Model, index: int) -> bool:
    """Whether a row hands on its input as it is, as nn.Identity does."""
    layer, (first, *others) = model.model[index], model.rows[index].inputs
    if others or first not in model.shapes or has_weights(model, index):
        return False
    probe = torch.linspace(-3, 3, torch.Size(model.shapes[first]).numel()).view(1, *model.shapes[first])
    with torch.random.fork_rng([]):
        output = layer(probe.clone())
    return isinstance(output, Tensor) and torch.equal(output, probe)


def prepare_new_blocks(
    source: Model, model: Model, start: WarmStart, images: Callable[[], Tensor], device: torch.device
) -> list[int]:
    """Teach the rows that have new weights. Returns the rows to fade in."""
    expected, faded = expected_outputs(source, model, start.origins), []
    for index, origin in sorted(expected.items()):
        block, (first, *others) = model.model[index], model.rows[index].inputs
        if others or first not in model.shapes:
            continue
        if index not in start.origins and expected.get(first) == origin and not changes_nothing(model, index):
            faded.append(index)
        names = [name for name, _ in block.named_parameters() if f"model.{index}.{name}" in start.fresh]
        if names:
            inputs, wanted = _output(model.eval(), first, images()), _output(source, origin, images())
            _teach(block, names, inputs, wanted, device)
    model.train()
    return faded


class FadeIn:
    """Blends the outputs of `layers` with their inputs, during the first steps of a run of `step_count`."""

    def __init__(self, model: Model, layers: Sequence[int], step_count: int) -> None:
        self.weight: Tensor | None = None  # of the outputs in the next forward pass; None stands for 1
        self._fade_steps = max(min(FADE_SHARE * step_count, LONGEST_FADE), 1) if layers else 1
        for layer in layers:
            model.model[layer].register_forward_hook(self._blend)

    def get_weight(self, step_index: int) -> float:
        return min((step_index + 1) / self._fade_steps, 1)

    def _blend(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output if self.weight is None else inputs[0] + self.weight * (output - inputs[0])
