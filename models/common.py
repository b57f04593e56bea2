"""What a model YAML's rows can name. Attribute names follow YOLOv5's, because they are the keys of its weights.

To add a block, write its class and put `@register()` above it: see docs/custom-blocks.md.
"""

import math
from collections.abc import Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from asymyolo.models.activations import activation
from asymyolo.models.coders import CODERS
from asymyolo.models.config import HEAD_KEYS, Config
from asymyolo.models.head import Head, RecipeDefaults, predict
from asymyolo.models.layout import Layout
from asymyolo.models.registry import register
from asymyolo.utils.errors import UserError
from asymyolo.utils.general import FAMILIES
from asymyolo.utils.loss import AnchorLoss
from asymyolo.utils.maps import PredictionMap

BN_EPS, BN_MOMENTUM = 1e-3, 0.03
FAMILY_SHAPES: dict[str, list[float]] = {"square": [1, 1], "wide": [2, 1], "tall": [1, 2]}

for _layer in (nn.Upsample, nn.MaxPool2d, nn.AvgPool2d, nn.ZeroPad2d, nn.Identity, nn.Dropout):
    register("none", name=f"nn.{_layer.__name__}")(_layer)
for _weighted in (nn.Conv2d, nn.ConvTranspose2d):
    register(name=f"nn.{_weighted.__name__}")(_weighted)
register("in", name="nn.BatchNorm2d")(nn.BatchNorm2d)


def batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=BN_EPS, momentum=BN_MOMENTUM)


@register()
class Conv(nn.Module):
    """Convolution, batch norm, activation. The padding keeps the size unless `p` is given."""

    def __init__(
        self, c_in: int, c_out: int, k: Any = 1, s: Any = 1, p: Any = None, g: int = 1, d: int = 1, act: Any = True
    ) -> None:
        super().__init__()
        if p is None:
            p = tuple((d * (side - 1) + 1) // 2 for side in ((k, k) if isinstance(k, int) else k))
        self.conv = nn.Conv2d(c_in, c_out, k, stride=s, padding=p, dilation=d, groups=g, bias=False)
        self.bn: nn.Module = batch_norm(c_out)
        self.act = activation(act)

    def forward(self, x: Tensor) -> Tensor:
        features = self.bn(self.conv(x))
        return self.act(features)

    def fold(self) -> None:
        """Fold the batch norm into the convolution, for inference."""
        if isinstance(self.bn, nn.BatchNorm2d):
            self.conv, self.bn = nn.utils.fuse_conv_bn_eval(self.conv.eval(), self.bn.eval()), nn.Identity()


@register()
class Bottleneck(nn.Module):
    """A k x k and a 3x3 convolution, with a residual where the channels allow one."""

    def __init__(self, c_in: int, c_out: int, shortcut: bool = True, g: int = 1, e: float = 0.5, k: int = 1) -> None:
        super().__init__()
        self.residual = shortcut and c_in == c_out
        self.cv1 = Conv(c_in, int(c_out * e), k)
        self.cv2 = Conv(int(c_out * e), c_out, k=3, g=g)

    def forward(self, x: Tensor) -> Tensor:
        change = self.cv2(self.cv1(x))
        return x + change if self.residual else change


def bottlenecks(channels: int, count: int, shortcut: bool, g: int = 1, e: float = 1.0) -> nn.Sequential:
    return nn.Sequential(*[Bottleneck(channels, channels, shortcut, g, e) for _ in range(count)])


@register(repeats=True)
class C3(nn.Module):
    """A cross-stage block: half of the channels pass through `inner`, and half go around it."""

    def __init__(self, c_in: int, c_out: int, n: int = 1, shortcut: bool = True, g: int = 1, e: float = 0.5) -> None:
        super().__init__()
        hidden = int(c_out * e)
        self.cv1, self.cv2 = Conv(c_in, hidden), Conv(c_in, hidden)
        self.cv3 = Conv(2 * hidden, c_out)
        self.m = self.inner(hidden, n, shortcut, g)

    def inner(self, channels: int, n: int, shortcut: bool, g: int) -> nn.Module:
        return bottlenecks(channels, n, shortcut, g)

    def forward(self, x: Tensor) -> Tensor:
        through, around = self.m(self.cv1(x)), self.cv2(x)
        return self.cv3(torch.cat([through, around], dim=1))


@register(repeats=True)
class CSPStage(nn.Module):
    """A stage of CSPDarknet53, its convolutions in Darknet's order. The first stage has e=1, the others 0.5."""

    def __init__(self, c_in: int, c_out: int, n: int = 1, e: float = 0.5) -> None:
        super().__init__()
        hidden = int(c_out * e)
        self.around = Conv(c_in, hidden)
        self.through = nn.Sequential(Conv(c_in, hidden), *bottlenecks(hidden, n, True, e=0.5 / e), Conv(hidden, hidden))
        self.out = Conv(2 * hidden, c_out)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(torch.cat([self.through(x), self.around(x)], dim=1))


@register()
class SPP(nn.Module):
    """Spatial pyramid pooling: the input beside its maxima over several window sizes."""

    def __init__(self, c_in: int, c_out: int, k: Sequence[int] = (5, 9, 13)) -> None:
        super().__init__()
        self.windows = tuple(k)
        self.cv1 = Conv(c_in, c_in // 2)
        self.cv2 = Conv(c_in // 2 * (1 + len(self.windows)), c_out)

    def source(self, pyramid: list[Tensor]) -> Tensor:
        return pyramid[0]

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.cv1(x)]
        for window in self.windows:
            pyramid.append(functional.max_pool2d(self.source(pyramid), window, stride=1, padding=window // 2))
        return self.cv2(torch.cat(pyramid, dim=1))


@register()
class SPPF(SPP):
    """SPP by chained pools of one size, which is cheaper. YOLO26's form states `n`, and starts with no activation."""

    def __init__(self, c_in: int, c_out: int, k: int = 5, n: int | None = None, shortcut: bool = False) -> None:
        super().__init__(c_in, c_out, [k] * (n or 3))
        self.n, self.residual = n or 3, shortcut and c_in == c_out
        if n:
            self.cv1.act = activation(False)

    def forward(self, x: Tensor) -> Tensor:
        pooled = super().forward(x)
        return x + pooled if self.residual else pooled

    def source(self, pyramid: list[Tensor]) -> Tensor:
        return pyramid[-1]


@register("none")
class Concat(nn.Module):
    def __init__(self, dimension: int = 1) -> None:
        super().__init__()
        self.dimension = dimension

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return torch.cat(inputs, dim=self.dimension)


class FusionNode(nn.Module):
    """A BiFPN node: sum(relu(w_i) * x_i) / (sum(relu(w_i)) + 1e-4), then a cross-stage block.

    Each x_i is an input projected to the node's width. The first input is enlarged if `enlarge` is set.
    """

    def __init__(self, inputs: Sequence[int], channels: int, depth: int, enlarge: bool) -> None:
        super().__init__()
        self.enlarge = enlarge
        self.edges = nn.ModuleList(nn.Conv2d(c_in, channels, 1, bias=False) for c_in in inputs)
        self.fusion = nn.Parameter(torch.ones(len(inputs)))
        self.bn: nn.Module = batch_norm(channels)
        self.act = activation()
        self.m = bottlenecks(channels // 2, depth, shortcut=False)
        self.cv3 = Conv(channels, channels)

    def shares(self) -> Tensor:
        positive = self.fusion.relu()
        return positive / (positive.sum() + 1e-4)

    def fuse(self, inputs: Sequence[Tensor]) -> Tensor:
        if isinstance(self.bn, nn.BatchNorm2d):
            # Scaling the small kernels, not the feature maps, gives the same sum for less work.
            first, *others = map(functional.conv2d, inputs, self._kernels())
        else:
            first, *others = (edge(x) for edge, x in zip(self.edges, inputs))
        return sum(others, functional.interpolate(first, scale_factor=2.0) if self.enlarge else first)

    def _kernels(self) -> list[Tensor]:
        return [edge.get_parameter("weight") * share for edge, share in zip(self.edges, self.shares().unbind())]

    @torch.no_grad()
    def fold(self) -> None:
        """Fold the shares and the batch norm into the edges, for inference. Many runtimes need constant kernels."""
        if isinstance(self.bn, nn.BatchNorm2d):
            for index, kernel in enumerate(self._kernels()):
                edge = cast(nn.Conv2d, self.edges[index])
                edge.weight.copy_(kernel)
                self.edges[index] = edge = nn.utils.fuse_conv_bn_eval(edge.eval(), self.bn.eval())
                if index:  # the norm's shift is added once
                    edge.bias = None
            self.bn = nn.Identity()

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        through, around = self.act(self.bn(self.fuse(inputs))).split(self.cv3.conv.in_channels // 2, dim=1)
        return self.cv3(torch.cat([self.m(through), around], dim=1))


class BiFPNLayer(nn.Module):
    """One top-down and one bottom-up pass. Every list is in the order in which it runs."""

    def __init__(self, inputs: Sequence[int], widths: Sequence[int], depth: int) -> None:
        super().__init__()
        top = len(widths) - 1
        self.narrow, self.top_down, self.shrink, self.bottom_up = (nn.ModuleList() for _ in range(4))
        for level in reversed(range(top)):
            self.narrow.append(Conv(inputs[top] if level == top - 1 else widths[level + 1], widths[level]))
            self.top_down.append(FusionNode([widths[level], inputs[level]], widths[level], depth, enlarge=True))
        for level in range(1, top + 1):
            below, skip = widths[level - 1], [inputs[level]] if level < top else []
            self.shrink.append(Conv(below, below, k=3, s=2))
            self.bottom_up.append(FusionNode([below, below, *skip], widths[level], depth, enlarge=False))

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        x, descending = features[-1], []
        for narrow, node, lateral in zip(self.narrow, self.top_down, features[-2::-1]):
            descending.append(narrow(x))
            x = node([descending[-1], lateral])
        outputs = [x]
        for level, (shrink, node) in enumerate(zip(self.shrink, self.bottom_up), start=1):
            skip = features[level : level + 1] if level < len(features) - 1 else []
            outputs.append(node([shrink(outputs[-1]), descending.pop(), *skip]))
        return outputs


@register(repeats=True)
class BiFPN(nn.Sequential):
    """EfficientDet's neck, `n` times over. It takes and gives one map a level, finest first.

    The finest has `c_out` channels and each coarser one twice as many. `depth` counts a node's bottlenecks.
    """

    def __init__(self, c_in: Sequence[int], c_out: int, n: int = 1, depth: int = 1) -> None:
        widths = [c_out << level for level in range(len(c_in))]
        super().__init__(*[BiFPNLayer(widths if repeat else c_in, widths, depth) for repeat in range(n)])


@register("in")
class AsymPool(nn.Module):
    """Join each cell with its right (wide) or lower (tall) neighbour, which stretches its receptive field.

    By default that is their average. With `learned` it is a convolution that starts as the average.
    """

    def __init__(self, channels: int, family: str, learned: bool = False) -> None:
        super().__init__()
        if family not in FAMILIES[1:]:
            raise ValueError(f"the family must be wide or tall, not '{family}'")
        self.window = (1, 2) if family == "wide" else (2, 1)
        self.offset = ((self.window[1] - 1) / 2, (self.window[0] - 1) / 2)
        self.conv = nn.Conv2d(channels, channels, self.window, bias=False) if learned else None
        if self.conv is not None:
            self.conv.weight.data.copy_(torch.eye(channels)[..., None, None] / 2)

    def forward(self, x: Tensor) -> Tensor:
        return functional.avg_pool2d(x, self.window, stride=1) if self.conv is None else self.conv(x)


def family_pools(families: Sequence[str], pooling: str, levels: int, channels: int) -> nn.ModuleList:
    """What each map passes through, level by level. Empty if none is pooled."""
    if pooling == "none" or not set(families) - {"square"}:
        return nn.ModuleList()
    return nn.ModuleList(
        nn.Identity() if family == "square" else AsymPool(channels, family, pooling == "learned")
        for family in tuple(families) * levels
    )


def pool_maps(pools: nn.ModuleList, maps: Sequence[Tensor]) -> list[Tensor]:
    with torch.autocast(maps[0].device.type, enabled=False):
        return [pool(one) for pool, one in zip(pools, maps)]


@register("none")
class Detect(Head):
    """YOLOv5's head: a 1x1 convolution a level, whose channels hold one prediction map for each anchor.

    `families` names each anchor's shape; the wide and tall maps then pass through AsymPool unless `pooling` is none.
    """

    coder, assigner = "yolov5", "nearest"
    loss_class = AnchorLoss
    recipe_defaults = RecipeDefaults({}, "hyp.finetune-long.yaml", max_lr_gain=2, min_class_gain=0.06)
    anchors: Tensor  # (levels, anchors, 2) in cells, as in YOLOv5's weights

    def __init__(
        self,
        nc: int,
        anchors: Sequence[Sequence[float]],
        channels: Sequence[int],
        strides: Sequence[float],
        families: Sequence[str] = (),
        pooling: str = "average",
        scale_xy: Sequence[float] = (),
        **training: Any,
    ) -> None:
        super().__init__(nc, strides)
        self.na = len(anchors[0]) // 2
        self.no = CODERS[self.coder].size + 1 + nc
        if len(anchors) != self.nl or len(families) not in (0, self.na) or len(scale_xy) not in (0, self.nl):
            raise ValueError(
                f"{len(channels)} inputs, {len(anchors)} levels of {self.na} anchors, {len(families)} families and "
                f"{len(scale_xy)} values of scale_xy do not agree"
            )
        self.families = tuple(families)
        self.scale_xy = tuple(scale_xy) or (1.0,) * self.nl
        self.training_rules = {"assigner": self.assigner, **training}
        self.m = nn.ModuleList(nn.Conv2d(c_in, self.na * self.no, 1) for c_in in channels)
        self.pools = family_pools(families, pooling, self.nl, self.no)
        self.register_buffer("anchors", torch.empty(self.nl, self.na, 2))
        self.register_load_state_dict_post_hook(Detect._forget_layout)
        if not self.anchors.is_meta:  # it is only being counted, and arithmetic there would import half of torch
            self.set_anchors(np.array(anchors, np.float32).reshape(self.nl, self.na, 2))
            self._start_biases(strides)

    @classmethod
    def from_config(cls, config: Config, channels: Sequence[int], strides: Sequence[float]) -> Self:
        if config.get("angle_loss") and cls.coder != "keypoint":
            raise UserError("angle_loss needs keypoints: add 'detector: KRDetect'")
        if "anchors" not in config:
            raise UserError("this head needs anchors")
        if idle := sorted(config.keys() & {"reg_max", "end2end", "class_tower", "tower_widths"}):
            raise UserError(f"{idle[0]} is for a head with no anchors")
        anchors = config["anchors"]
        if isinstance(anchors, int):  # only their number is given: usable stand-ins until autoanchor fits them
            shapes = [FAMILY_SHAPES[name] for name in config.get("families", [])]
            shapes = shapes or [[2 ** (index / anchors)] * 2 for index in range(anchors)]
            anchors = [[3 * stride * side for shape in shapes for side in shape] for stride in strides]
        if (sum(anchors[-1]) - sum(anchors[0])) * (strides[-1] - strides[0]) < 0:
            anchors = anchors[::-1]  # the largest belong to the coarsest level
        settings = {key: config[key] for key in HEAD_KEYS if key in config}
        return cls(config["nc"], anchors, channels, strides, **settings)

    def _start_biases(self, strides: Sequence[float]) -> None:
        """Expect anchor-sized boxes, about 8 objects in a 640 px image, and no class more than another."""
        coder = CODERS[self.coder]
        classes = [math.log(0.6 / (self.nc - 0.99999))] * self.nc
        for conv, stride in zip(self.m, strides):
            prior = [*coder.initial, math.log(8 * (stride / 640) ** 2), *classes]
            conv.get_parameter("bias").data += torch.tensor(prior * self.na)

    def _forget_layout(self, *_: object) -> None:
        self._layout: Layout | None = None

    def output_layers(self) -> nn.Module:
        return self.m

    def anchor_sizes(self) -> np.ndarray:
        return (self.anchors.cpu() * self.stride.view(-1, 1, 1)).numpy()

    def set_anchors(self, pixels: np.ndarray) -> None:
        self.anchors.copy_(torch.from_numpy(pixels) / self.stride.view(-1, 1, 1))
        self._forget_layout()

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            maps = []
            for level, (stride, anchors) in enumerate(zip(self.stride.tolist(), self.anchors.tolist())):
                for index, (width, height) in enumerate(anchors):
                    offset = getattr(self.pools[index], "offset", (0.0, 0.0)) if self.pools else (0.0, 0.0)
                    family = FAMILIES.index(self.families[index]) if self.families else 0
                    anchor = (width * stride, height * stride)
                    maps.append(PredictionMap(level, stride, anchor, offset, family, self.scale_xy[level]))
            self._layout = Layout(tuple(maps), self.nc, self.coder, **self.training_rules)
        return self._layout

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        blocks = [predict(conv, x) for conv, x in zip(self.m, features)]
        if not self.pools:
            return blocks
        return pool_maps(self.pools, [one for block in blocks for one in block.split(self.no, dim=1)])


@register("none")
class DarknetDetect(Detect):
    """YOLOv4's head: Darknet's box coder and its assignment to the centre cell."""

    coder, assigner = "darknet", "centre"


@register("none")
class KRDetect(Detect):
    """KR-AL-YOLO's head: a keypoint and four distances in place of a centre and a size."""

    coder, assigner = "keypoint", "inside"


def __getattr__(name: str) -> Any:
    """YOLOv5's scripts import DetectMultiBackend from here. It builds on this module, so it loads on demand."""
    if name == "DetectMultiBackend":
        from asymyolo.models.runtime.multibackend import DetectMultiBackend

        return DetectMultiBackend
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
