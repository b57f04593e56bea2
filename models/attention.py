"""Attention blocks. Each reweighs its input and keeps its shape, so it fits after any row."""

import math

import torch
from torch import Tensor, nn

from asymyolo.models.common import batch_norm
from asymyolo.models.registry import register

LEAST_HIDDEN = 8


def _hidden(channels: int, reduction: int) -> int:
    if not 1 <= reduction <= 32:  # other code bases have the channels as a first arg
        raise ValueError(f"the reduction is {reduction}, but must be from 1 to 32; the block finds its own channels")
    return max(channels // reduction, LEAST_HIDDEN)


def _bottleneck(channels: int, reduction: int) -> nn.Sequential:
    hidden = _hidden(channels, reduction)
    return nn.Sequential(nn.Conv2d(channels, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, channels, 1))


@register("in")
class SE(nn.Module):
    """Squeeze and excitation (Hu et al., 2018): a gate for each channel, from the means of all."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.gate = _bottleneck(channels, reduction)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()


@register("in")
class CBAM(nn.Module):
    """A gate for each channel, then one for each place, both from means and maxima (Woo et al., 2018)."""

    def __init__(self, channels: int, reduction: int = 16, k: int = 7) -> None:
        super().__init__()
        self.channel_gate = _bottleneck(channels, reduction)
        self.place_gate = nn.Conv2d(2, 1, k, padding=k // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        mean, peak = x.mean((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
        x = x * (self.channel_gate(mean) + self.channel_gate(peak)).sigmoid()
        by_place = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], dim=1)
        return x * self.place_gate(by_place).sigmoid()


@register("in")
class ECA(nn.Module):
    """Efficient channel attention (Wang et al., 2020): a gate for each channel, from the means of its k neighbours."""

    def __init__(self, channels: int, k: int | None = None) -> None:
        super().__init__()
        k = k or int((math.log2(channels) + 1) / 2) | 1
        if k % 2 == 0:
            raise ValueError(f"k is {k}, but must be odd; the block finds its own channels")
        self.gate = nn.Conv2d(1, 1, (k, 1), padding=(k // 2, 0), bias=False)

    def forward(self, x: Tensor) -> Tensor:
        column = x.mean((2, 3), keepdim=True).transpose(1, 2)  # (B, 1, channels, 1)
        return x * self.gate(column).transpose(1, 2).sigmoid()


@register("in")
class CoordAtt(nn.Module):
    """Coordinate attention (Hou et al., 2021): a gate for each channel of each row, and of each column."""

    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        hidden = _hidden(channels, reduction)
        self.shared = nn.Sequential(nn.Conv2d(channels, hidden, 1, bias=False), batch_norm(hidden), nn.Hardswish())
        self.row_gate, self.column_gate = nn.Conv2d(hidden, channels, 1), nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = x.mean(3, keepdim=True), x.mean(2, keepdim=True)
        both = self.shared(torch.cat([rows, columns.transpose(2, 3)], dim=2))
        rows, columns = both[:, :, : x.shape[2]], both[:, :, x.shape[2] :].transpose(2, 3)
        return x * self.row_gate(rows).sigmoid() * self.column_gate(columns).sigmoid()
