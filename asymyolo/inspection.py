"""The `summary` command, which is also `python models/yolo.py`."""

import torch

from asymyolo.flags import SummaryOptions
from asymyolo.models.summary import layer_times, summary
from asymyolo.models.yolo import Model
from asymyolo.utils.general import check_img_size
from asymyolo.utils.torch_utils import select_device


def print_summary(options: SummaryOptions) -> None:
    model, device = Model(options.cfg), select_device(options.device)
    side = check_img_size(options.imgsz, model.layout.stride, model.layout.min_side)
    shape = (options.batch_size, model.channels, side, side)
    print(summary(model, side, layer_times(model, torch.rand(shape, device=device)) if options.profile else None))
