"""Making weights whose batch norms were folded into their convolutions fit to train again."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from asymyolo.models.yolo import Model


def _is_folded(module: nn.Module) -> bool:
    """Whether it is the kind of batch norm that stands in for a folded one, and only adds a bias."""
    if not isinstance(module, nn.BatchNorm2d) or module.running_var is None:
        return False
    return bool((module.running_var == 1 - module.eps).all() and (module.weight == 1).all())


def _take_statistics(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
    """Give it its input's mean and variance, with the scale and shift that leave its output as it was."""
    assert norm.running_mean is not None and norm.running_var is not None
    variance, mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
    norm.weight.copy_((variance + norm.eps).sqrt())
    norm.bias.add_(mean)


@torch.no_grad()
def settle_folded_norms(model: Model, images: Callable[[], Tensor]) -> None:
    """In training a batch norm goes by its batch, so such stand-ins would otherwise wreck the network at once."""
    folded = [module for module in model.modules() if _is_folded(module)]
    if folded:
        hooks = [norm.register_forward_pre_hook(_take_statistics) for norm in folded]
        model.eval().blocks(images())
        model.train()
        for hook in hooks:
            hook.remove()
