"""The box losses that a model YAML's `box_loss` can name.

Each takes predicted and true boxes, (P, 4) centre and size in input pixels, and gives a loss for each pair. Under a
CUDA graph the last rows are padding; a loss with a `valid` parameter also gets a (P,) mask that excludes them.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from asymyolo.utils.errors import UserError, nearest
from asymyolo.utils.general import iou, xywh2xyxy

EPS = 1e-7
NWD_PIXELS = 12.8  # the paper's constant: the mean object size of its dataset, AI-TOD
BoxLoss = Callable[..., Tensor]
BOX_LOSSES: dict[str, BoxLoss] = {}


def register_box_loss(*names: str) -> Callable[[BoxLoss], BoxLoss]:
    """Make a function available to model YAMLs, under its own name unless `names` are given."""

    def add(loss: BoxLoss) -> BoxLoss:
        BOX_LOSSES.update(dict.fromkeys(names or [loss.__name__], loss))
        return loss

    return add


def box_loss_named(name: str) -> BoxLoss:
    by_key = {known.casefold(): loss for known, loss in BOX_LOSSES.items()}
    if name.casefold() not in by_key:
        raise UserError(f"unknown box_loss '{name}'; {nearest(name, BOX_LOSSES)}. For your own, give --import FILE")
    return by_key[name.casefold()]


def _overlap_and_hull(predicted: Tensor, true: Tensor) -> tuple[Tensor, Tensor]:
    """Their IoU, and the width and height of the least box that holds both."""
    a, b = xywh2xyxy(predicted), xywh2xyxy(true)
    return iou(a, b), torch.maximum(a[:, 2:], b[:, 2:]) - torch.minimum(a[:, :2], b[:, :2])


def _centre_distance(predicted: Tensor, true: Tensor, hull: Tensor) -> Tensor:
    """Squared, as a part of the hull's squared diagonal."""
    return (predicted[:, :2] - true[:, :2]).square().sum(1) / (hull.square().sum(1) + EPS)


def complete_iou(predicted: Tensor, true: Tensor) -> Tensor:
    """CIoU (Zheng et al., 2020). Whatever the box loss, it is the measure of a prediction's quality."""
    overlap, hull = _overlap_and_hull(predicted, true)
    distance = _centre_distance(predicted, true, hull)
    slant, true_slant = (torch.atan(box[:, 2] / (box[:, 3] + EPS)) for box in (predicted, true))
    aspect = (2 / math.pi * (true_slant - slant)).square()
    trade_off = (aspect / (1 - overlap + aspect + EPS)).detach()
    return overlap - distance - trade_off * aspect


@register_box_loss("CIoU")
def ciou_loss(predicted: Tensor, true: Tensor) -> Tensor:
    return 1 - complete_iou(predicted, true)


@register_box_loss("GIoU")
def giou_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """Adds the part of the hull that neither box covers (Rezatofighi et al., 2019)."""
    overlap, hull = _overlap_and_hull(predicted, true)
    union = (predicted[:, 2] * predicted[:, 3] + true[:, 2] * true[:, 3]) / (1 + overlap)
    return 2 - overlap - union / (hull[:, 0] * hull[:, 1] + EPS)


@register_box_loss("DIoU")
def diou_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """Adds the distance between the centres (Zheng et al., 2020)."""
    overlap, hull = _overlap_and_hull(predicted, true)
    return 1 - overlap + _centre_distance(predicted, true, hull)


@register_box_loss("EIoU")
def eiou_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """DIoU, and the errors of the width and of the height (Zhang et al., 2022)."""
    overlap, hull = _overlap_and_hull(predicted, true)
    sides = ((predicted[:, 2:] - true[:, 2:]).square() / (hull.square() + EPS)).sum(1)
    return 1 - overlap + _centre_distance(predicted, true, hull) + sides


@register_box_loss("SIoU")
def siou_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """Adds a cost of distance that depends on its direction, and one of shape (Gevorgyan, 2022)."""
    overlap, hull = _overlap_and_hull(predicted, true)
    apart = (predicted[:, :2] - true[:, :2]).abs()
    # The paper's 1 - 2 sin^2(alpha - pi/4) is sin(2 alpha), which needs no arcsine and has a finite gradient.
    angle = 2 * apart[:, 0] * apart[:, 1] / (apart.square().sum(1) + EPS)
    distance = (1 - torch.exp((angle[:, None] - 2) * (apart / (hull + EPS)).square())).sum(1)
    misfit = (predicted[:, 2:] - true[:, 2:]).abs() / torch.maximum(predicted[:, 2:], true[:, 2:])
    return 1 - overlap + (distance + (1 - torch.exp(-misfit)).pow(4).sum(1)) / 2


@register_box_loss("Wise-IoU", "WIoU")
def wise_iou_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """Version 1 of Tong et al. (2023): the IoU loss, amplified by the distance between the centres."""
    overlap, hull = _overlap_and_hull(predicted, true)
    return _centre_distance(predicted, true, hull.detach()).exp() * (1 - overlap)


@register_box_loss("Wise-IoUv3", "WIoUv3")
def wise_iou_v3_loss(
    predicted: Tensor, true: Tensor, alpha: float = 1.9, delta: float = 3.0, valid: Tensor | None = None
) -> Tensor:
    """Version 3, which spares the best boxes and the worst. The batch's mean stands for the paper's running one."""
    plain = 1 - _overlap_and_hull(predicted, true)[0].detach()
    mean = plain.mean() if valid is None else plain.where(valid, 0).sum() / valid.sum()
    outlier = plain / (mean + EPS)
    return outlier / (delta * alpha ** (outlier - delta)) * wise_iou_loss(predicted, true)


@register_box_loss("NWD")
def nwd_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """The normalised Wasserstein distance between the boxes as Gaussians, for tiny objects (Wang et al., 2021)."""
    error = predicted - true
    squared = error[:, :2].square().sum(1) + (error[:, 2:] / 2).square().sum(1)
    return 1 - torch.exp(-(squared + EPS).sqrt() / NWD_PIXELS)
