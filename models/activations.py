"""Activations named in a model YAML, such as `nn.LeakyReLU(0.1)`. The text is parsed, never evaluated."""

import ast
import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from torch import nn

from asymyolo.utils.errors import UserError, nearest

NAMES = (
    *("SiLU", "ReLU", "ReLU6", "LeakyReLU", "PReLU", "Mish", "Hardswish", "Hardsigmoid", "Hardtanh"),
    *("GELU", "ELU", "SELU", "CELU", "Softplus", "Tanh", "Sigmoid", "Identity"),
)
_default: ContextVar[str] = ContextVar("activation", default="nn.SiLU()")


@contextlib.contextmanager
def default_activation(text: str) -> Iterator[None]:
    """Set the activation of the blocks built within, and of no later model."""
    token = _default.set(text)
    try:
        yield
    finally:
        _default.reset(token)


def _parse(text: str) -> nn.Module:
    name = text.partition("(")[0].strip().removeprefix("torch.").removeprefix("nn.")
    if name not in NAMES:
        raise UserError(f"unknown activation '{text}'; {nearest(name, NAMES)}")
    try:
        call = ast.parse(text if "(" in text else text + "()", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name | ast.Attribute):
            raise ValueError(text)
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        module: nn.Module = getattr(nn, name)(*map(ast.literal_eval, call.args), **keywords)
    except (SyntaxError, ValueError, TypeError) as error:
        raise UserError(f"bad activation '{text}': its arguments must be plain values") from error
    if name == "SiLU":
        return nn.SiLU(inplace=True)
    return module


def activation(choice: bool | str | nn.Module | None = True) -> nn.Module:
    """True is the model's activation, and False is none."""
    if isinstance(choice, nn.Module):
        return choice
    if not choice:
        return nn.Identity()
    return _parse(_default.get() if choice is True else choice)
