"""The rarer blocks that YOLOv5's parser knows: those of its ghost, transformer, experimental and pre-6.0 models."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from asymyolo.models.activations import activation
from asymyolo.models.common import C3, SPP, Conv, batch_norm, bottlenecks
from asymyolo.models.registry import register


@register()
class DWConv(Conv):
    """A depthwise Conv."""

    def __init__(self, c_in: int, c_out: int, k: int = 1, s: int = 1, d: int = 1, act: Any = True) -> None:
        super().__init__(c_in, c_out, k, s, None, math.gcd(c_in, c_out), d, act)


@register()
class GhostConv(nn.Module):
    """Half of the channels from a convolution, and half from a cheap depthwise one on those (Han et al., 2020)."""

    def __init__(self, c_in: int, c_out: int, k: int = 1, s: int = 1, g: int = 1, act: Any = True) -> None:
        super().__init__()
        self.cv1 = Conv(c_in, c_out // 2, k, s, g=g, act=act)
        self.cv2 = DWConv(c_out // 2, c_out // 2, k=5, act=act)

    def forward(self, x: Tensor) -> Tensor:
        real = self.cv1(x)
        return torch.cat([real, self.cv2(real)], dim=1)


@register()
class GhostBottleneck(nn.Module):
    def __init__(self, c_in: int, c_out: int, k: int = 3, s: int = 1) -> None:
        super().__init__()
        half = c_out // 2
        self.conv = nn.Sequential(GhostConv(c_in, half), nn.Identity(), GhostConv(half, c_out, act=False))
        self.shortcut = nn.Sequential()
        if s == 2:
            self.conv[1] = DWConv(half, half, k, s, act=False)
            self.shortcut.extend([DWConv(c_in, c_in, k, s, act=False), Conv(c_in, c_out, act=False)])

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.conv(x)


@register(repeats=True)
class C3Ghost(C3):
    def inner(self, channels: int, n: int, shortcut: bool, g: int) -> nn.Module:
        return nn.Sequential(*[GhostBottleneck(channels, channels) for _ in range(n)])


class TransformerLayer(nn.Module):
    """Self-attention and two linear layers, each with a residual, and no norm or activation."""

    def __init__(self, channels: int, heads: int = 4) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(channels, channels, bias=False) for _ in range(3))
        self.ma = nn.MultiheadAttention(channels, heads)
        self.fc1, self.fc2 = (nn.Linear(channels, channels, bias=False) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        attended, _ = self.ma(*(project(tokens) for project in (self.q, self.k, self.v)))
        tokens = tokens + attended
        return tokens + self.fc2(self.fc1(tokens))


class Transformer(nn.Module):
    """Transformer layers over a feature map's cells."""

    def __init__(self, channels: int, n: int) -> None:
        super().__init__()
        self.linear = nn.Linear(channels, channels)
        self.tr = nn.Sequential(*[TransformerLayer(channels) for _ in range(n)])

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(start_dim=2).movedim(2, 0)  # (cells, B, channels)
        return self.tr(self.linear(tokens) + tokens).movedim(0, 2).reshape(x.shape)


@register(repeats=True)
class C3TR(C3):
    def inner(self, channels: int, n: int, shortcut: bool, g: int) -> nn.Module:
        return Transformer(channels, n)


@register()
class Focus(nn.Module):
    """A Conv on the four pixel phases of its input, at half the size."""

    def __init__(
        self, c_in: int, c_out: int, k: int = 1, s: int = 1, p: Any = None, g: int = 1, act: Any = True
    ) -> None:
        super().__init__()
        self.conv = Conv(4 * c_in, c_out, k, s, p, g, act=act)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)], dim=1))


@register(repeats=True)
class BottleneckCSP(nn.Module):
    """C3's forerunner: both branches end in a bare convolution and share a batch norm."""

    def __init__(self, c_in: int, c_out: int, n: int = 1, shortcut: bool = True, g: int = 1, e: float = 0.5) -> None:
        super().__init__()
        hidden = int(c_out * e)
        self.cv1 = Conv(c_in, hidden)
        self.cv2, self.cv3 = (nn.Conv2d(channels, hidden, 1, bias=False) for channels in (c_in, hidden))
        self.cv4 = Conv(2 * hidden, c_out)
        self.bn, self.act = batch_norm(2 * hidden), activation()
        self.m = bottlenecks(hidden, n, shortcut, g)

    def forward(self, x: Tensor) -> Tensor:
        branches = torch.cat([self.cv3(self.m(self.cv1(x))), self.cv2(x)], dim=1)
        return self.cv4(self.act(self.bn(branches)))


@register()
class CrossConv(nn.Module):
    """A k x k convolution factored into a 1 x k and a k x 1."""

    def __init__(
        self, c_in: int, c_out: int, k: int = 3, s: int = 1, g: int = 1, e: float = 1.0, shortcut: bool = False
    ) -> None:
        super().__init__()
        self.residual, hidden = shortcut and c_in == c_out, int(c_out * e)
        self.cv1 = Conv(c_in, hidden, k=(1, k), s=(1, s))
        self.cv2 = Conv(hidden, c_out, k=(k, 1), s=(s, 1), g=g)

    def forward(self, x: Tensor) -> Tensor:
        change = self.cv2(self.cv1(x))
        return x + change if self.residual else change


@register(repeats=True)
class C3x(C3):
    def inner(self, channels: int, n: int, shortcut: bool, g: int) -> nn.Module:
        return nn.Sequential(*[CrossConv(channels, channels, g=g, shortcut=shortcut) for _ in range(n)])


@register()
class C3SPP(C3):
    """A C3 around a pooling pyramid. `n`, `shortcut` and `g` are taken for YOLOv5's sake, and have no effect."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        k: Sequence[int] = (5, 9, 13),
        n: int = 1,
        shortcut: bool = True,
        g: int = 1,
        e: float = 0.5,
    ) -> None:
        super().__init__(c_in, c_out, 0, e=e)
        self.m = SPP(int(c_out * e), int(c_out * e), k)


@register()
class MixConv2d(nn.Module):
    """Kernels of several sizes side by side (Tan and Le, 2019), with as many channels each, or as many weights."""

    def __init__(self, c_in: int, c_out: int, k: Sequence[int] = (1, 3), s: int = 1, equal_ch: bool = True) -> None:
        super().__init__()
        if equal_ch:  # channels spread evenly from 0 to just under len(k), each going to the kernel below it
            widths = np.bincount(np.linspace(0, len(k) - 1e-6, c_out, dtype=np.float32).astype(int)).tolist()
        else:
            shares = [1 / side**2 for side in k]
            widths = [round(c_out * share / sum(shares)) for share in shares]
        self.m = nn.ModuleList(
            nn.Conv2d(c_in, width, side, stride=s, padding=side // 2, groups=math.gcd(c_in, width), bias=False)
            for side, width in zip(k, widths)
        )
        self.bn, self.act = batch_norm(c_out), activation("SiLU")

    def forward(self, x: Tensor) -> Tensor:
        mixed = torch.cat([conv(x) for conv in self.m], dim=1)
        return self.act(self.bn(mixed))


@register()
class DWConvTranspose2d(nn.ConvTranspose2d):
    """A depthwise transposed convolution. `p1` pads its input, and `p2` its output."""

    def __init__(self, c_in: int, c_out: int, k: int = 1, s: int = 1, p1: int = 0, p2: int = 0) -> None:
        super().__init__(c_in, c_out, k, stride=s, padding=p1, output_padding=p2, groups=math.gcd(c_in, c_out))


@register("none")
class Contract(nn.Module):
    """Move each patch of gain x gain cells into the channels, ordered by the place in the patch and then by channel."""

    def __init__(self, gain: int = 2) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        places = range(self.gain)
        return torch.cat([x[:, :, row :: self.gain, column :: self.gain] for row in places for column in places], dim=1)


@register("none")
class Expand(nn.Module):
    """The inverse of Contract."""

    def __init__(self, gain: int = 2) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        by_place = x.chunk(self.gain**2, dim=1)
        return functional.pixel_shuffle(torch.stack(by_place, dim=2).flatten(1, 2), self.gain)
