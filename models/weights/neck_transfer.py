"""YOLOv5's PANet has a BiFPN layer's nodes in the same order, so it carries over with its output unchanged."""

import torch
from torch import Tensor, nn

from asymyolo.models.common import C3, BiFPNLayer, Conv, FusionNode
from asymyolo.models.weights.copying import copy_matching
from asymyolo.models.yolo import Model


def _carry_node(block: C3, node: FusionNode) -> list[nn.Parameter]:
    """A C3 that reads two joined maps is a fusion node: its first convolutions split into the node's edges."""
    kernel = torch.cat([block.cv1.conv.weight, block.cv2.conv.weight])
    edges: list[Tensor] = [edge.get_parameter("weight") for edge in node.edges]
    widths = [edge.shape[1] for edge in edges[:2]]
    if kernel.shape[:2] != (edges[0].shape[0], sum(widths)):
        return []
    for edge, part, share in zip(edges, [*kernel.split(widths, dim=1), 0], node.shares()):
        edge.copy_(part / share)  # the skip edge starts at zero
    first, second = block.cv1.bn.state_dict(), block.cv2.bn.state_dict()
    node.bn.load_state_dict({key: torch.cat([v, second[key]]) if v.ndim else v for key, v in first.items()})
    return [*node.edges.parameters(), node.fusion, *node.bn.parameters(), *copy_matching(block, node)]


def carry_neck(source: Model, target: Model) -> list[nn.Parameter]:
    """Fill the target's first BiFPN layer, if it has one and the source has such a PANet. Returns what was filled."""
    layer = next((module for module in target.modules() if isinstance(module, BiFPNLayer)), None)
    if layer is None:
        return []
    neck = [row for row in list(source.model)[len(source.yaml["backbone"]) :] if isinstance(row, Conv | C3)]
    steps = [*zip(layer.narrow, layer.top_down), *zip(layer.shrink, layer.bottom_up)]
    filled = []
    if [type(row) for row in neck] == [Conv, C3] * len(steps):
        for (conv, node), old_conv, old_block in zip(steps, neck[::2], neck[1::2]):
            assert isinstance(old_block, C3) and isinstance(node, FusionNode)
            filled += copy_matching(old_conv, conv) + _carry_node(old_block, node)
    return filled
