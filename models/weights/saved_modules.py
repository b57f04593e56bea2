"""Comparing every module that a checkpoint pickled with the one that its YAML builds here.

A YAML does not say all: releases changed their blocks' defaults, and people edit them. A difference that a model
YAML's `overrides` can express is followed, and any other is refused.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from asymyolo.models import activations
from asymyolo.models.common import SPP, Concat, Conv
from asymyolo.models.head import Head
from asymyolo.models.weights.inert_unpickling import StandIn
from asymyolo.models.yolo import Model
from asymyolo.utils.errors import UserError

SAME_KIND = {
    "ModuleList": "Sequential",
    "SyncBatchNorm": "BatchNorm2d",
    "_LinearWithBias": "NonDynamicallyQuantizableLinear",
    "TransformerBlock": "Transformer",
    "MemoryEfficientMish": "Mish",
    "Swish": "SiLU",
    "DWConv": "Conv",  # the groups of its convolution are compared
    "Tower": "Sequential",
    "TowerDetect": "Detect",
}
ACTIVATION_SETTINGS = ("negative_slope", "alpha", "approximate", "beta", "threshold", "num_parameters")
MUST_AGREE = (
    *("kernel_size", "stride", "padding", "dilation", "groups", "output_padding", "padding_mode", "ceil_mode"),
    *("size", "scale_factor", "align_corners", "num_heads", "key_dim", "gain", "n"),
)
FOLLOWED = {"eps": "eps", "mode": "mode", "add": "residual"}  # their name for a setting, and ours


class SavedModule(NamedTuple):
    kind: str
    attributes: dict[str, Any]

    @property
    def does_nothing(self) -> bool:
        return self.kind in ("Identity", "Sequential") and not self.attributes["_modules"]


def saved_modules(root: StandIn, path: str = "") -> dict[str, SavedModule]:
    """By path, as `named_modules` would give them."""
    kind = type(root).__name__
    found = {path: SavedModule(SAME_KIND.get(kind, kind), root.state)}
    for name, child in root.state["_modules"].items():
        if child is not None:
            found |= saved_modules(child, f"{path}.{name}".lstrip("."))
    return found


def _as_saved(module: nn.Module) -> SavedModule:
    kind = type(module).__name__
    return SavedModule(SAME_KIND.get(kind, kind), vars(module))


def activation_text(kind: str, attributes: Mapping[str, Any]) -> str | None:
    """As a model YAML would name it; None for what is no activation that we know."""
    if kind not in activations.NAMES:
        return None
    names = ("min_val", "max_val") if kind == "Hardtanh" else ACTIVATION_SETTINGS
    settings = [f"{name}={attributes[name]!r}" for name in names if name in attributes]
    return f"nn.{kind}({', '.join(settings)})"


def _plain(value: Any) -> Any:
    """3, (3, 3) and [3, 3] are one setting."""
    if isinstance(value, list | tuple):
        return value[0] if len(set(value)) == 1 else tuple(value)
    return value


def _differences(path: str, saved: SavedModule, module: nn.Module) -> dict[str, Any]:
    """The overrides that make `module` the saved one."""
    ours = _as_saved(module)
    wanted, built = activation_text(*saved), activation_text(*ours)
    if wanted and built:
        return {} if wanted == built else {"activation": wanted}
    if saved.does_nothing and ours.does_nothing:
        return {}
    if saved.kind != ours.kind:
        raise UserError(f"its {path} is a {saved.kind}, where its YAML gives a {ours.kind}")
    method = saved.attributes.get("forward")
    if method is not None and getattr(method, "arguments", ())[1:] not in [("forward_fuse",), ("fuseforward",)]:
        raise UserError(f"its {path} has a forward method of its own")
    if isinstance(module, Head):
        return {}
    pairs = [(name, name) for name in MUST_AGREE] + [("d", "dimension")] * isinstance(module, Concat)
    for theirs, own in pairs:
        value, expected = _plain(saved.attributes.get(theirs)), _plain(ours.attributes.get(own))
        if theirs in saved.attributes and own in ours.attributes and value != expected:
            raise UserError(f"its {path} has {theirs} {value}, where its YAML gives {expected}")
    return {
        own: saved.attributes[theirs]
        for theirs, own in FOLLOWED.items()
        if theirs in saved.attributes and own in ours.attributes and saved.attributes[theirs] != ours.attributes[own]
    }


def _pooling_paths(path: str, block: SPP, saved: Mapping[str, SavedModule]) -> set[str]:
    """Our pyramids call a function where the saved ones hold modules. Checks those, and returns their paths."""
    held = {name: module for name, module in saved.items() if f"{name}.".startswith(f"{path}.m.")}
    pools = [module for module in held.values() if module.kind != "Sequential"]
    given = [(pool.kind, *(_plain(pool.attributes.get(name)) for name in ("kernel_size", "stride"))) for pool in pools]
    if list(dict.fromkeys(given)) != list(dict.fromkeys(("MaxPool2d", window, 1) for window in block.windows)):
        raise UserError(f"its {path} pools with {given}, where its YAML gives maxima over {block.windows}")
    return set(held)


def _check_wiring(model: Model, saved: Mapping[str, SavedModule]) -> None:
    for index, row in enumerate(model.rows):
        origin = saved[f"model.{index}"].attributes.get("f") if f"model.{index}" in saved else None
        if origin is not None:
            sources = [at if at >= 0 else index + at for at in (origin if isinstance(origin, list) else [origin])]
            if sources != (row.sources if isinstance(row.sources, list) else [row.sources]):
                raise UserError(f"its row {index} reads {origin}, where its YAML gives {row.sources}")
    strides = saved[f"model.{len(model.rows) - 1}"].attributes.get("stride")
    if strides is not None and list(map(float, strides)) != model.stride.tolist():
        raise UserError(f"its strides are {list(map(float, strides))}, where its YAML gives {model.stride.tolist()}")


def overrides_for(model: Model, saved: Mapping[str, SavedModule]) -> dict[str, dict[str, Any]]:
    """The `overrides` under which the model's YAML builds the saved network."""
    modules = dict(model.named_modules(remove_duplicate=False))
    overrides, explained = {}, {""}
    for path, module in modules.items():
        if path in saved and path:
            if differences := _differences(path, saved[path], module):
                overrides[path.removeprefix("model.")] = differences
            explained |= {path} | (_pooling_paths(path, module, saved) if isinstance(module, SPP) else set())
        elif path and not _as_saved(module).does_nothing:
            was_folded = path.endswith(".bn") and isinstance(modules[path.removesuffix(".bn")], Conv)
            if not was_folded:
                raise UserError(f"it lacks the {path} that its YAML gives")
    for path, extra in saved.items():
        if path not in explained and not extra.does_nothing:
            raise UserError(f"its {path} is a {extra.kind} that its YAML does not give")
    _check_wiring(model, saved)
    return overrides
