"""The optimizers. Their settings are tensors and their state never moves, so a CUDA graph can capture a step.

torch's optimizer classes cannot serve: its SGD takes the momentum, which changes during the warm-up, only as a float.
The stored state has the layout of their `state_dict`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from asymyolo.models.yolo import Model
from asymyolo.training.schedule import StepSettings, count_accumulated_batches
from asymyolo.training.start import Plan
from asymyolo.utils.hyps import Hyp
from asymyolo.utils.step_inputs import DeviceInputs

BIASES, WEIGHTS, NORMS = range(3)  # the kinds of parameter, as indices of StepSettings.learning_rates
MAX_GRADIENT_NORM = 10.0
TYPICAL_MAGNITUDE = 0.04  # of a pretrained convolution's weights
VECTOR_LR_MULTIPLIER = 5.0  # under relative_lr, for norms and biases, whose values are much larger
ADAM_EPSILON = 1e-8
ALIGNMENT = 16  # elements; fused kernels are vectorized only for aligned tensors


class ParameterGroup(NamedTuple):
    kind: int
    lr_multiplier: float
    weight_decay: float
    parameters: list[nn.Parameter]


def _compute_relative_lr(parameter: Tensor, magnitude: float) -> float:
    """Scale Adam's step by the parameter's `magnitude`, rounded to half powers of two to keep the groups few."""
    if parameter.ndim == 1:
        return VECTOR_LR_MULTIPLIER
    return 2 ** (round(2 * math.log2(min(max(magnitude / TYPICAL_MAGNITUDE, 1 / 8), 8))) / 2)


def group_parameters(model: Model, plan: Plan) -> list[ParameterGroup]:
    """Group the trainable parameters by their learning rate and weight decay."""
    hyp = plan.hyp
    decay = hyp.weight_decay
    if hyp.nominal_batch:
        decay *= plan.batch_size * count_accumulated_batches(hyp, plan.batch_size) / hyp.nominal_batch
    head = set(model.head.output_layers().parameters())
    backbone = set(model.model[: len(model.yaml["backbone"])].parameters())
    uninitialized = set(plan.fresh)
    members: dict[tuple[int, float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        kind = BIASES if name.endswith("bias") else NORMS if parameter.ndim == 1 else WEIGHTS
        relative = 1.0
        if parameter in head or name in uninitialized:
            multiplier = hyp.head_lr if parameter in head else hyp.fresh_lr
        else:
            if hyp.relative_lr:
                relative = _compute_relative_lr(parameter, plan.magnitudes[name]) ** hyp.relative_lr
            multiplier = relative * (hyp.backbone_lr if parameter in backbone else 1)
        members.setdefault((kind, multiplier, decay / relative if kind == WEIGHTS else 0.0), []).append(parameter)
    return [ParameterGroup(*settings, parameters) for settings, parameters in members.items()]


class FlatBuffer:
    """One zero tensor, `flat`, and `views` of it that have the shapes and strides of `templates`."""

    def __init__(self, templates: Sequence[Tensor]) -> None:
        sizes = [math.ceil(template.numel() / ALIGNMENT) * ALIGNMENT for template in templates]
        self._offsets = np.cumsum([0, *sizes]).tolist()
        self._templates = templates
        self.flat = torch.zeros(self._offsets[-1], device=templates[0].device)
        self.views = self._create_views(self.flat)

    def _create_views(self, flat: Tensor) -> list[Tensor]:
        return [flat.as_strided(t.shape, t.stride(), offset) for t, offset in zip(self._templates, self._offsets)]

    def copy_to_host(self) -> list[Tensor]:
        return self._create_views(self.flat.to("cpu", copy=True))


class Optimizer(ABC):
    """Gradients accumulate in `gradients`, and `step` applies and clears them."""

    def __init__(self, groups: list[ParameterGroup], hyp: Hyp) -> None:
        self.groups = groups
        self.hyp = hyp
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.gradients = FlatBuffer(self.parameters)
        for parameter, gradient in zip(self.parameters, self.gradients.views):
            parameter.grad = gradient
        self.state: dict[str, FlatBuffer] = {}  # by torch's name
        ends = np.cumsum([len(group.parameters) for group in groups]).tolist()
        self._slices = [slice(end - len(group.parameters), end) for group, end in zip(groups, ends)]

    @abstractmethod
    def _apply_gradients(self, settings: DeviceInputs, is_finite: Tensor) -> None:
        """Update the parameters and `state`. Unless `is_finite`, the gradients are zero and nothing may change."""

    @abstractmethod
    def _get_stored_settings(self) -> dict[str, Any]: ...

    def encode_settings(self, settings: StepSettings) -> dict[str, np.ndarray]:
        rates = [settings.learning_rates[group.kind] * group.lr_multiplier for group in self.groups]
        return {"learning_rates": np.array(rates, np.float32), "momentum": np.array(settings.momentum, np.float32)}

    @torch.no_grad()
    def step(self, settings: DeviceInputs, loss_scale: Tensor) -> Tensor:
        """Unscale, clip and apply the gradients unless they are non-finite. Return whether they were finite."""
        gradients = self.gradients.flat.div_(loss_scale)
        norm = torch.linalg.vector_norm(gradients)
        is_finite = norm.isfinite()
        gradients.mul_((MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1)).masked_fill_(~is_finite, 0)
        if is_finite.is_cuda or is_finite:  # reading the flag from a GPU would synchronize
            self._apply_gradients(settings, is_finite)
        gradients.zero_()
        return is_finite

    def get_state(self) -> dict[str, Any]:
        """Return a copy of the state on the host."""
        columns = {name: buffer.copy_to_host() for name, buffer in self.state.items()}
        state = {index: dict(zip(columns, tensors)) for index, tensors in enumerate(zip(*columns.values()))}
        groups = [
            {
                "params": list(range(members.start, members.stop)),
                "kind": group.kind,
                "boost": group.lr_multiplier,
                "weight_decay": group.weight_decay,
                "lr": self.hyp.lr0,
                "fused": True,
                **self._get_stored_settings(),
            }
            for group, members in zip(self.groups, self._slices)
        ]
        return {"state": state, "param_groups": groups}

    def load_state(self, stored: dict[str, Any]) -> None:
        for index, tensors in stored["state"].items():
            for name, buffer in self.state.items():
                buffer.views[index].copy_(tensors[name])


class Adam(Optimizer):
    """Adam or AdamW, on torch's fused kernels."""

    def __init__(self, groups: list[ParameterGroup], hyp: Hyp) -> None:
        super().__init__(groups, hyp)
        self.state["step"] = FlatBuffer([self.gradients.flat[0]] * len(self.parameters))
        self.state["exp_avg"] = FlatBuffer(self.parameters)
        self.state["exp_avg_sq"] = FlatBuffer(self.parameters)

    def _get_stored_settings(self) -> dict[str, Any]:
        betas = (self.hyp.momentum, self.hyp.beta2)
        return {"betas": betas, "eps": ADAM_EPSILON, "decoupled_weight_decay": self.hyp.optimizer == "AdamW"}

    def _apply_gradients(self, settings: DeviceInputs, is_finite: Tensor) -> None:
        update = adamw if self.hyp.optimizer == "AdamW" else adam
        found_inf = (~is_finite).float() if is_finite.is_cuda else None
        for group, members, rate in zip(self.groups, self._slices, settings["learning_rates"].unbind()):
            update(
                list(group.parameters),
                self.gradients.views[members],
                self.state["exp_avg"].views[members],
                self.state["exp_avg_sq"].views[members],
                [],
                self.state["step"].views[members],
                capturable=is_finite.is_cuda,
                fused=True,
                found_inf=found_inf,
                amsgrad=False,
                beta1=self.hyp.momentum,
                beta2=self.hyp.beta2,
                lr=rate if rate.is_cuda else rate.item(),
                weight_decay=group.weight_decay,
                eps=ADAM_EPSILON,
                maximize=False,
            )


class NesterovSGD(Optimizer):
    def __init__(self, groups: list[ParameterGroup], hyp: Hyp) -> None:
        super().__init__(groups, hyp)
        if hyp.momentum:
            self.state["momentum_buffer"] = FlatBuffer(self.parameters)

    def _get_stored_settings(self) -> dict[str, Any]:
        return {"momentum": self.hyp.momentum, "dampening": 0, "nesterov": self.hyp.momentum > 0}

    def _apply_gradients(self, settings: DeviceInputs, is_finite: Tensor) -> None:
        gradients = self.gradients
        for group, members in zip(self.groups, self._slices):
            if group.weight_decay:
                torch._foreach_add_(gradients.views[members], list(group.parameters), alpha=group.weight_decay)
        if self.state:
            velocity = self.state["momentum_buffer"].flat
            velocity.mul_(settings["momentum"].where(is_finite, 1)).addcmul_(gradients.flat, is_finite)
            gradients.flat.addcmul_(velocity, settings["momentum"])
        for members, rate in zip(self._slices, (settings["learning_rates"] * is_finite).unbind()):
            torch._foreach_mul_(gradients.views[members], rate)
        torch._foreach_sub_(list(self.parameters), gradients.views)


def create_optimizer(model: Model, plan: Plan) -> Optimizer:
    optimizer_class = NesterovSGD if plan.hyp.optimizer == "SGD" else Adam
    return optimizer_class(group_parameters(model, plan), plan.hyp)
