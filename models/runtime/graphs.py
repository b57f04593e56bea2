"""A model as a traced graph: undecoded, decoded as YOLOv5 exports it, or with NMS."""

import contextlib
import io
from collections.abc import Iterator
from itertools import starmap
from typing import Any, cast

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from asymyolo.models.common import Detect
from asymyolo.models.runtime.model_info import Kind, ModelInfo
from asymyolo.models.tower_head import Tower, TowerDetect
from asymyolo.models.yolo import Model
from asymyolo.utils.errors import quiet_libraries
from asymyolo.utils.general import NMS, suppress, xywh2xyxy, xyxy2xywh
from asymyolo.utils.maps import cell_rows

DECODED = "decoded"  # the name of the predictions inside a graph that goes on to NMS
NMS_CANDIDATES = 3000  # the best of an image, which such a graph considers; TensorRT's TopK takes at most 3,840


class RawGraph(nn.Module):
    """The head's blocks, undecoded."""

    kind: Kind = "raw"

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.layout = model, model.layout
        self.eval()

    @property
    def info(self) -> ModelInfo:
        return ModelInfo.of(self.model, self.kind)

    def output_axes(self) -> dict[str, dict[int, str]]:
        """Each output's name, and the axes that follow the input's size."""
        count = self.layout.blocks
        return {f"output{index}": {0: "batch", 2: f"height{index}", 3: f"width{index}"} for index in range(count)}

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model.blocks(images))


class DeferredGraph(RawGraph):
    """What `DeferredHead` takes."""

    kind: Kind = "deferred"

    @staticmethod
    def suits(model: Model) -> bool:
        """Whether its head ends in a linear layer that gives more values than it takes."""
        head = model.head
        if isinstance(head, Detect) and type(head).forward is Detect.forward:
            last = head.m[0]
        elif isinstance(head, TowerDetect) and type(head).forward is TowerDetect.forward and head.per_level > 1:
            last = head.last_layers(0)[0]
        else:
            return False
        return not list(head.pools.parameters()) and type(last) is nn.Conv2d and last.out_channels > last.in_channels

    def output_axes(self) -> dict[str, dict[int, str]]:
        axes: dict[str, dict[int, str]] = {}
        for level in range(self.layout.levels):
            sides = f"height{level}", f"width{level}"
            axes[f"scores{level}"] = {0: "batch", 2: sides[0], 3: sides[1]}
            axes |= {f"features{level}": {0: "batch", 1: sides[0], 2: sides[1]}, f"kernels{level}": {}}
        return axes

    def _parts(self, level: int, features: Tensor) -> tuple[Tensor, Tensor, nn.Conv2d]:
        """The logits that say which cells can pass; and the last layer's input, and the layer."""
        head, own = self.model.head, slice(self.layout.coder.size, None, self.layout.values)
        if isinstance(head, TowerDetect):
            return head.cv3[level](features), cast(Tower, head.cv2[level]).hidden(features), head.last_layers(level)[0]
        layer = cast(nn.Conv2d, cast(Detect, head).m[level])
        return functional.conv2d(features, layer.weight[own], layer.get_parameter("bias")[own]), features, layer

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs, maps = [], len(self.layout.maps) // self.layout.levels
        for scores, features, layer in starmap(self._parts, enumerate(self.model.features(images))):
            kernels = torch.cat([layer.weight.flatten(1), layer.get_parameter("bias")[:, None]], dim=1)
            kernels = kernels.reshape(maps, -1, layer.in_channels + 1).transpose(1, 2)
            outputs += [scores, features.permute(0, 2, 3, 1), kernels]
        return tuple(outputs)


class DecodedGraph(RawGraph):
    """YOLOv5's output, (B, N, 5 + nc). A dynamic graph works out its table from the input; others hold it."""

    kind: Kind = "decoded"

    def __init__(self, model: Model, dynamic: bool = False) -> None:
        super().__init__(model)
        self.dynamic = dynamic

    def output_axes(self) -> dict[str, dict[int, str]]:
        return {"output0": {0: "batch", 1: "anchors"}}

    def decode(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        grids = self.layout.grids(self.model.blocks(images))
        rows = None
        if self.dynamic:
            planes = (grid[0, anchor, :, :, :1] for grid in grids for anchor in range(int(grid.shape[1])))
            rows = cell_rows(self.layout.maps, [plane.float().clamp(1, 1) for plane in planes])
        return self.layout.decode(grids, rows), grids

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return (self.decode(images)[0].type_as(images),)


class TfliteGraph(RawGraph):
    """Another graph as YOLOv5's TFLite files have it: the input is (B, H, W, 3), and boxes are parts of its sides."""

    def __init__(self, inner: RawGraph, bounded: bool) -> None:
        """With `bounded`, boxes are clipped to the input, so that every value of the output is from 0 to 1."""
        super().__init__(inner.model)
        self.inner, self.kind, self.bounded = inner, inner.kind, bounded
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = self.inner(images.permute(0, 3, 1, 2))
        if self.kind == "raw":
            return outputs
        rows, (height, width) = outputs[0], images.shape[1:3]
        boxes = rows[..., :4] * rows.new_tensor([1 / width, 1 / height] * 2)
        boxes = xyxy2xywh(xywh2xyxy(boxes).clamp(0, 1)) if self.bounded else boxes
        return (torch.cat([boxes, rows[..., 4:]], dim=2),)


class _OnnxNms(torch.autograd.Function):
    """ONNX's NonMaxSuppression on boxes (1, K, 4) and scores (1, 1, K): rows of (0, 0, position)."""

    @staticmethod
    def forward(_: Any, boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
        return torch.zeros(1, 3, dtype=torch.int64)  # tracing needs only the type; `symbolic` is what is exported

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, threshold: float) -> Any:
        most, overlap = (graph.op("Constant", value_t=torch.tensor([value])) for value in (NMS_CANDIDATES, threshold))
        return graph.op("NonMaxSuppression", boxes, scores, most, overlap)


def onnx_kernel(boxes: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """The suppression kernel of exported graphs. Groups are moved apart, on a lattice to keep float32 precise."""
    spacing = boxes.max() - boxes.min() + 1
    place = torch.stack([groups % 16, groups // 16], dim=1).float() * spacing
    # Descending and positive, since TensorRT drops scores of 0 or less by default.
    ranks = NMS_CANDIDATES + 2 - torch.ones_like(groups).cumsum(0).float()
    return _OnnxNms.apply((boxes + place.repeat(1, 2))[None], ranks[None, None], float(threshold))[:, 2]


class NmsGraph(DecodedGraph):
    """Finished detections (B, max_det, 6), best first and padded with zeros, and their counts (B,)."""

    kind = "nms"
    threshold: Tensor

    def __init__(self, model: Model, dynamic: bool, nms: NMS) -> None:
        super().__init__(model, dynamic)
        self.nms = nms
        each = nms.class_conf or [float(nms.conf)] * model.nc
        self.register_buffer("threshold", torch.tensor(each))  # so that it has a name in the graph

    def output_axes(self) -> dict[str, dict[int, str]]:
        return {"output0": {}, "count": {}, DECODED: {0: "batch", 1: "anchors"}}

    def _detections(self, rows: Tensor, families: Tensor | None) -> Tensor:
        # Blank rows, of score 0, give TopK enough at any size. One always takes part, last, because runtimes differ on
        # empty tensors.
        scores, classes = (rows[:, 5:] * rows[:, 4:5]).max(dim=1)
        passed = scores * (scores > self.threshold[classes]).float()
        scores, order = torch.cat([passed, passed.new_zeros(NMS_CANDIDATES)]).topk(NMS_CANDIDATES)
        taken = (scores > 0).nonzero()[:, 0]
        scores, order = (torch.cat([column[taken], column.new_zeros(1)]) for column in (scores, order))
        is_real = (scores > 0)[:, None].float()
        boxes, classes = xywh2xyxy(rows[:, :4][order]) * is_real, classes[order] * is_real[:, 0].long()
        kinds = None if families is None else families[order]
        keep, _ = suppress(boxes, classes * int(not self.nms.agnostic), kinds, self.nms.iou, onnx_kernel)
        found = torch.cat([boxes, scores[:, None], classes[:, None].float()], dim=1)[keep]
        return torch.cat([found, found.new_zeros(self.nms.max_det, 6)])[: self.nms.max_det]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        decoded, grids = self.decode(images)
        families = None
        if self.nms.four_pass and any(m.family for m in self.layout.maps):
            planes = [grid[0, anchor, :, :, 0] for grid in grids for anchor in range(int(grid.shape[1]))]
            families = torch.cat(
                [torch.full_like(p, m.family, dtype=torch.int64).flatten() for p, m in zip(planes, self.layout.maps)]
            )
        batch = int(images.shape[0])
        found = torch.stack([self._detections(decoded[index], families) for index in range(batch)])
        found = found.reshape(batch, self.nms.max_det, 6)
        return found, (found[..., 4] > 0).sum(dim=1), decoded


@contextlib.contextmanager
def _plain_attention() -> Iterator[None]:
    """nn.MultiheadAttention's fused kernel has no ONNX form."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


class _AxisPooling(TorchFunctionMode):
    """Adaptive pooling that keeps one axis has an ONNX form only for a fixed input size. A reduction has one always."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("adaptive_avg_pool2d", "adaptive_max_pool2d") and not (kwargs or {}).get("return_indices"):
            sizes = args[1] if isinstance(args[1], list | tuple) else ()
            if list(map(repr, sizes)) in (["None", "1"], ["1", "None"]):
                reduce = torch.mean if "avg" in name else torch.amax
                return reduce(args[0], -1 if sizes[0] is None else -2, keepdim=True)
        return func(*args, **(kwargs or {}))


def to_onnx(graph: RawGraph, example: Tensor, opset: int = 17, dynamic: bool = False) -> onnx.ModelProto:
    axes = {"images": {0: "batch", 2: "height", 3: "width"}, **graph.output_axes()}
    if graph.kind == "nms":
        del axes["images"][0]  # NMS is traced once for each image of the batch
    content = io.BytesIO()
    torch._C._jit_set_onnx_log_output_stream("stderr")  # where it is hidden: a failed export prints its whole graph
    with quiet_libraries(), torch.no_grad(), _plain_attention(), _AxisPooling():
        # The tracing exporter takes under a second, and the one built on torch.export several times as long.
        torch.onnx.export(
            graph,
            (example,),
            content,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=opset,
            input_names=["images"],
            output_names=list(graph.output_axes()),
            dynamic_axes=axes if dynamic else None,
        )
    proto = onnx.load_from_string(content.getvalue())
    if graph.kind == "nms":
        proto.graph.output.pop()  # the value keeps its name
    onnx.helper.set_model_props(proto, {key: str(value) for key, value in graph.info.to_metadata().items()})
    return proto


def opened_for_checking(content: bytes) -> bytes:
    """An NmsGraph's file with a score threshold of zero, and its predictions as a last output."""
    proto = onnx.load_from_string(content)
    proto.graph.output.add().name = DECODED
    threshold = next(tensor for tensor in proto.graph.initializer if tensor.name == "threshold")
    threshold.CopyFrom(onnx.numpy_helper.from_array(0 * onnx.numpy_helper.to_array(threshold), threshold.name))
    return proto.SerializeToString()
