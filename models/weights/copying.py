"""Copying one module's weights into another."""

from torch import nn


def copy_matching(source: nn.Module, target: nn.Module) -> list[nn.Parameter]:
    """Copy the tensors that match in name and shape, and return the parameters among those filled."""
    given, filled = source.state_dict(), []
    for key, tensor in target.state_dict(keep_vars=True).items():
        if key in given and given[key].shape == tensor.shape:
            tensor.data.copy_(given[key])
            filled.append(tensor)
    return [tensor for tensor in filled if isinstance(tensor, nn.Parameter)]
