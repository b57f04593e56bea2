"""The blocks of YOLOv8, YOLO11 and YOLO26. Attribute names are the keys of their weights."""

import torch
from torch import Tensor, nn

from asymyolo.models.common import C3, Bottleneck, Conv
from asymyolo.models.registry import register

HEAD_WIDTH = 64  # the channels of one attention head


def _wide_bottlenecks(channels: int, count: int, shortcut: bool, g: int) -> list[nn.Module]:
    """With two 3x3 convolutions each, and no narrowing between them."""
    return [Bottleneck(channels, channels, shortcut, g, e=1.0, k=3) for _ in range(count)]


@register(repeats=True)
class C2(nn.Module):
    """A cross-stage block whose halves come from one convolution. The first passes through the bottlenecks."""

    def __init__(self, c_in: int, c_out: int, n: int = 1, shortcut: bool = True, g: int = 1, e: float = 0.5) -> None:
        super().__init__()
        self.hidden = int(c_out * e)
        self.cv1, self.cv2 = Conv(c_in, 2 * self.hidden), Conv(2 * self.hidden, c_out)
        self.m = nn.Sequential(*_wide_bottlenecks(self.hidden, n, shortcut, g))

    def forward(self, x: Tensor) -> Tensor:
        through, around = self.cv1(x).split(self.hidden, dim=1)
        return self.cv2(torch.cat([self.m(through), around], dim=1))


@register(repeats=True)
class C2f(nn.Module):
    """A cross-stage block that also passes on what each of its inner blocks gives."""

    def __init__(self, c_in: int, c_out: int, n: int = 1, shortcut: bool = False, g: int = 1, e: float = 0.5) -> None:
        super().__init__()
        self.hidden = int(c_out * e)
        self.cv1, self.cv2 = Conv(c_in, 2 * self.hidden), Conv((2 + n) * self.hidden, c_out)
        self.m = nn.ModuleList(_wide_bottlenecks(self.hidden, n, shortcut, g))

    def forward(self, x: Tensor) -> Tensor:
        halves = self.cv1(x)
        stages, latest = [halves], halves[:, self.hidden :]
        for block in self.m:
            latest = block(latest)
            stages.append(latest)
        return self.cv2(torch.cat(stages, dim=1))


@register(repeats=True)
class C3k(C3):
    def inner(self, channels: int, n: int, shortcut: bool, g: int) -> nn.Module:
        return nn.Sequential(*_wide_bottlenecks(channels, n, shortcut, g))


class Attention(nn.Module):
    """Self-attention over a feature map's cells. A depthwise convolution of the values supplies their position."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.num_heads = max(channels // HEAD_WIDTH, 1)
        self.head_dim = channels // self.num_heads
        self.key_dim = self.head_dim // 2
        self.qkv = Conv(channels, channels + 2 * self.key_dim * self.num_heads, act=False)
        self.proj = Conv(channels, channels, act=False)
        self.pe = Conv(channels, channels, k=3, g=channels, act=False)

    def forward(self, x: Tensor) -> Tensor:
        widths = [self.key_dim, self.key_dim, self.head_dim]
        by_head = self.qkv(x).reshape(x.shape[0], self.num_heads, sum(widths), -1)
        queries, keys, values = by_head.split(widths, dim=2)  # each (B, heads, width, cells)
        affinity = (queries * self.key_dim**-0.5).transpose(2, 3) @ keys  # (B, heads, asking cell, answering cell)
        gathered = values @ affinity.softmax(3).transpose(2, 3)
        return self.proj(gathered.reshape_as(x) + self.pe(values.reshape_as(x)))


class PSABlock(nn.Module):
    """Attention, then two 1x1 convolutions, each with a residual."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.residual = True
        self.attn = Attention(channels)
        self.ffn = nn.Sequential(Conv(channels, 2 * channels), Conv(2 * channels, channels, act=False))

    def forward(self, x: Tensor) -> Tensor:
        for step in (self.attn, self.ffn):
            x = x + step(x) if self.residual else step(x)
        return x


@register(repeats=True)
class C2PSA(nn.Module):
    """A cross-stage block whose second half passes through attention."""

    def __init__(self, c_in: int, c_out: int, n: int = 1, e: float = 0.5) -> None:
        super().__init__()
        self.hidden = int(c_in * e)
        self.cv1, self.cv2 = Conv(c_in, 2 * self.hidden), Conv(2 * self.hidden, c_out)
        self.m = nn.Sequential(*[PSABlock(self.hidden) for _ in range(n)])

    def forward(self, x: Tensor) -> Tensor:
        around, through = self.cv1(x).split(self.hidden, dim=1)
        return self.cv2(torch.cat([around, self.m(through)], dim=1))


@register(repeats=True)
class C3k2(C2f):
    """A C2f of narrow bottlenecks; with `c3k`, of C3k blocks; with `attn`, of a bottleneck and attention each."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        n: int = 1,
        c3k: bool = False,
        e: float = 0.5,
        attn: bool = False,
        g: int = 1,
        shortcut: bool = True,
    ) -> None:
        super().__init__(c_in, c_out, n, shortcut, g, e)
        width = self.hidden
        for index in range(n):
            if c3k and not attn:
                self.m[index] = C3k(width, width, 2, shortcut, g)
            else:
                narrow = Bottleneck(width, width, shortcut, g, k=3)
                self.m[index] = nn.Sequential(narrow, PSABlock(width)) if attn else narrow
