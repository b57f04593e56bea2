"""A model's size, cost and structure."""

import copy
import time
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from asymyolo.models.common import FusionNode
from asymyolo.models.yolo import Model
from asymyolo.utils.general import FAMILIES
from asymyolo.utils.torch_utils import to_device


def parameter_count(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def gflops(model: Model, imgsz: int = 640) -> float:
    """Twice the multiply-adds of one square image, as thop counts them with batch norms folded."""
    edge_work: list[int] = []

    def count_edges(node: Any, inputs: Any) -> None:  # thop misses these, as the node applies their kernels itself
        edge_work.extend(x[:, 0].numel() * edge.weight.numel() for x, edge in zip(inputs[0], node.edges))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import thop

        folded = copy.deepcopy(model).cpu().float().fuse()
        for module in folded.modules():
            if isinstance(module, FusionNode):
                module.register_forward_pre_hook(count_edges)
        image = torch.zeros(1, model.channels, imgsz, imgsz)
        return 2 * (thop.profile(folded, (image,), verbose=False)[0] + sum(edge_work)) / 1e9


def layer_times(model: Model, images: torch.Tensor, runs: int = 10) -> list[float]:
    """The least milliseconds that each row took."""
    spent: dict[nn.Module, list[float]] = defaultdict(list)

    def now() -> float:
        if images.is_cuda:
            torch.cuda.synchronize(images.device)
        return time.perf_counter() * 1000

    folded = to_device(copy.deepcopy(model).fuse(), images.device)
    for layer in folded.model:
        layer.register_forward_pre_hook(lambda module, _: spent[module].append(now()))
        layer.register_forward_hook(lambda module, *_: spent[module].append(now() - spent[module].pop()))
    with torch.inference_mode():
        for _ in range(runs):
            folded.blocks(images)
    return [min(spent[layer]) for layer in folded.model]


def summary(model: Model, imgsz: int, times: list[float] | None = None) -> str:
    lines = [f"{'row':>3}  {'from':<16}{'n':>2}{'parameters':>12}{'ms' * bool(times):>8}  module"]
    for index, (row, layer) in enumerate(zip(model.rows, model.model)):
        took = f"{times[index]:.2f}" if times else ""
        args = "" if layer is model.head else row.args
        lines.append(
            f"{index:>3}  {row.sources!s:<16}{row.repeats:>2}{parameter_count(layer):>12,}{took:>8}  {row.name} {args}"
        )
    table = model.layout.table_at(imgsz, imgsz)
    lines.append(f"\n{'map':>3}{'stride':>8}{'H x W':>10}{'anchor':>12}{'offset':>10}  family")
    for index, (m, (width, height)) in enumerate(zip(table.maps, table.extent)):
        anchor, offset = "{:.0f} x {:.0f}".format(*m.anchor), "{:g}, {:g}".format(*m.offset)
        anchor = anchor if model.head.anchor_sizes() is not None else "none"
        family = FAMILIES[m.family] if model.head.families else "any"
        lines.append(f"{index:>3}{m.stride:>8g}{f'{height} x {width}':>10}{anchor:>12}{offset:>10}  {family}")
    lines.append(
        f"\n{parameter_count(model):,} parameters; {gflops(model, imgsz):.1f} GFLOPs and {len(table.rows):,} "
        f"predictions at {imgsz} px; {model.layout.coder_name} coder, {model.layout.assigner} assigner"
    )
    return "\n".join(lines)
