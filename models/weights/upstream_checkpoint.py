"""Rebuilding the model of a checkpoint that YOLOv5 or ultralytics wrote."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asymyolo.models.common import Conv
from asymyolo.models.config import RULES, Config, keep_unscaled_width
from asymyolo.models.weights.inert_unpickling import StandIn
from asymyolo.models.weights.saved_modules import SavedModule, activation_text, overrides_for, saved_modules
from asymyolo.models.yolo import Model
from asymyolo.utils.errors import UserError


def _tower_settings(saved: dict[str, SavedModule], head: str) -> Config:
    """What a later YOLO's YAML leaves to the release that built it."""
    if f"{head}.cv2.0.2" not in saved or f"{head}.cv3.0.2" not in saved:
        return {}
    box, classes = (saved[f"{head}.{tower}.0.2"].attributes for tower in ("cv2", "cv3"))
    return {
        "tower_widths": [box["in_channels"], classes["in_channels"]],
        "class_tower": "depthwise" if saved[f"{head}.cv3.0.0"].kind == "Sequential" else "plain",
        "reg_max": box["out_channels"] // 4,
        "end2end": f"{head}.one2one_cv2" in saved,
    }


def _config(saved: dict[str, SavedModule]) -> Config:
    stated = saved[""].attributes["yaml"]
    config = {key: value for key, value in {"ch": stated.get("channels"), **stated}.items() if key in RULES and value}
    if decoupled_head := _tower_settings(saved, f"model.{len(stated['backbone']) + len(stated['head']) - 1}"):
        config |= {**decoupled_head, "anchors": None}  # a YAML that came from YOLOv5 may still list anchors
    # Old files use an activation that their YAML does not mention. The first layer's is that of most.
    first = next((module for path, module in saved.items() if path.endswith(".act")), None)
    text = first and activation_text(first.kind, first.attributes)
    if text and text != "nn.SiLU()" and not config.get("activation"):
        config["activation"] = text
    return keep_unscaled_width(config)


def _state(saved: dict[str, SavedModule]) -> dict[str, Tensor]:
    return {
        f"{path}.{name}": tensor.detach().float() if tensor.is_floating_point() else tensor
        for path, module in saved.items()
        for kind in ("_parameters", "_buffers")
        for name, tensor in module.attributes[kind].items()
        if isinstance(tensor, Tensor) and name != "anchor_grid"
    }


def _unfuse(state: dict[str, Tensor], model: Model) -> None:
    """Where a batch norm was folded into its convolution, give the layer one that only adds the bias."""
    for path, layer in model.named_modules():
        if isinstance(layer, Conv) and f"{path}.conv.bias" in state and f"{path}.bn.weight" not in state:
            assert isinstance(layer.bn, nn.BatchNorm2d)
            bias = state.pop(f"{path}.conv.bias")
            neutral = {**layer.bn.state_dict(), "bias": bias, "running_var": torch.full_like(bias, 1 - layer.bn.eps)}
            state.update({f"{path}.bn.{name}": tensor for name, tensor in neutral.items()})


def _trained_size(content: dict[str, Any]) -> int | None:
    options = content.get("opt") or content.get("train_args")
    options = options.state if isinstance(options, StandIn) else options
    size = options.get("imgsz") if isinstance(options, dict) else None
    size = max(size) if isinstance(size, list) else size
    return size if isinstance(size, int) and size > 0 else None


def upstream_model(content: dict[str, Any], path: Path) -> Model:
    """The network that was saved, or a refusal: its YAML is only where the rebuilding starts."""
    saved = saved_modules(content.get("ema") or content["model"])
    config = _config(saved)
    try:
        model = Model(config)
        if overrides := overrides_for(model, saved):
            model = Model({**config, "overrides": overrides})
        state = _state(saved)
        _unfuse(state, model)
        model.load_weights(state)
    except UserError as error:
        raise UserError(f"{path} cannot be rebuilt as it was saved: {error}") from error
    names = saved[""].attributes.get("names") or range(model.nc)
    ordered = [names[key] for key in sorted(names)] if isinstance(names, dict) else names
    if len(ordered) != model.nc:
        raise UserError(f"{path} has {len(ordered)} class names for {model.nc} classes")
    model.names, model.imgsz = dict(enumerate(map(str, ordered))), _trained_size(content)
    return model
