"""Entry points for torch.hub: torch.hub.load(CHECKOUT, "custom", "best.pt", source="local")"""

from collections.abc import Callable as _Callable
from typing import Any as _Any

import asymyolo as _asymyolo


def custom(path: _Any = "path/to/model.pt", autoshape: bool = True, _verbose: bool = True, device: _Any = None) -> _Any:
    """A checkpoint or an export. With autoshape=False it takes tensors only."""
    if autoshape:
        return _asymyolo.load(path, device=device)
    from asymyolo.models.runtime.multibackend import DetectMultiBackend
    from asymyolo.utils.torch_utils import select_device

    return DetectMultiBackend(path, select_device(device))


def _official(name: str) -> _Callable[..., _Any]:
    def entry(
        pretrained: bool = True,
        channels: int = 3,
        classes: int = 80,
        autoshape: bool = True,
        _verbose: bool = True,
        device: _Any = None,
    ) -> _Any:
        """The COCO model. With other channels or classes, no weights or no autoshape, a torch model to train."""
        if pretrained and autoshape and (channels, classes) == (3, 80):
            return custom(f"{name}.pt", device=device)
        from asymyolo.models.weights.model_loader import load_model
        from asymyolo.models.weights.warm_start import warm_start
        from asymyolo.models.yolo import Model
        from asymyolo.utils.torch_utils import select_device

        model = Model(f"{name}.yaml", channels, classes)
        if pretrained:
            source = load_model(f"{name}.pt")
            model.names = source.names if classes == source.nc else model.names
            warm_start(source, model)
        return model.train(not pretrained or (channels, classes) != (3, 80)).to(select_device(device))

    return entry


yolov5n, yolov5s, yolov5m, yolov5l, yolov5x = (_official(f"yolov5{size}") for size in "nsmlx")
yolov5n6, yolov5s6, yolov5m6, yolov5l6, yolov5x6 = (_official(f"yolov5{size}6") for size in "nsmlx")
