"""Bias correction (Nagel et al., ICCV 2019), for the quantisers that have none of their own.

Rounding a kernel shifts the mean of its output, since its inputs' mean is not zero. Here kernels are put on the grid
that the quantiser will choose, so that it changes them no further, and each bias takes that shift back.
"""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from asymyolo.models.runtime.export_job import ExportJob
from asymyolo.models.runtime.int8 import FLOAT_CONVOLUTIONS
from asymyolo.models.runtime.runner import to_planes

IMAGES = 32  # of the calibration's, which is enough for a mean


def _mean_inputs(job: ExportJob) -> dict[nn.Conv2d, Tensor]:
    """The mean of each input channel of each convolution, in the order in which they run."""
    model, seen = job.graph.model, dict[nn.Conv2d, list[Tensor]]()

    def note(layer: nn.Conv2d, inputs: tuple[Tensor]) -> None:
        seen.setdefault(layer, []).append(inputs[0].mean((0, 2, 3)))

    hooks = [layer.register_forward_pre_hook(note) for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    for image in job.calibration[:IMAGES]:
        model.blocks(torch.from_numpy(to_planes([image])).to(job.example.device))
    for hook in hooks:
        hook.remove()
    return {layer: torch.stack(means).mean(0) for layer, means in seen.items()}


@torch.no_grad()
def with_rounded_weights(job: ExportJob, levels: int) -> ExportJob:
    """Each output channel's largest weight is `levels` steps from zero."""
    job = replace(job, graph=copy.deepcopy(job.graph))
    last = set(job.graph.model.head.output_layers().modules())
    for layer, mean in list(_mean_inputs(job).items())[FLOAT_CONVOLUTIONS:]:
        if layer not in last:
            step = layer.weight.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12) / levels
            change = (layer.weight / step).round() * step - layer.weight
            shift = functional.conv2d(mean[None, :, None, None], change.sum((2, 3), keepdim=True), groups=layer.groups)
            layer.weight += change
            layer.bias = nn.Parameter((0 if layer.bias is None else layer.bias) - shift.flatten())
    return job
