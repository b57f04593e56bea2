"""YOLOv5's `DetectMultiBackend`: tensors in, decoded predictions out, for weights of any supported kind."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asymyolo.models.runtime.ensemble import Ensemble
from asymyolo.models.runtime.formats import format_of
from asymyolo.models.runtime.opening import open_runner


class DetectMultiBackend(nn.Module):
    def __init__(
        self,
        weights: Any = "yolov5s.pt",
        device: Any = "cpu",
        dnn: bool = False,
        data: str | Path | None = None,
        fp16: bool = False,
        fuse: bool = True,
    ) -> None:
        super().__init__()
        paths = [Path(path) for path in ([weights] if isinstance(weights, str | Path) else weights)]
        self.device = torch.device(device)
        self.fp16 = fp16 and self.device.type != "cpu"
        self.ensemble = Ensemble([open_runner(path, self.device, self.fp16, dnn, alone=True) for path in paths])
        self.names = self.ensemble.class_names(data)
        self.stride = self.ensemble.stride
        kind = exported.name if (exported := format_of(paths[0])) else "pt"
        self.pt, self.jit, self.onnx, self.xml = (kind == name for name in ("pt", "torchscript", "onnx", "openvino"))
        self.engine = self.triton = False

    def forward(self, im: Tensor, augment: bool = False, visualize: bool = False) -> Any:
        """As in YOLOv5, a checkpoint gives a list that starts with the predictions, and an export gives them bare."""
        if visualize:
            raise ValueError("visualize is not supported")
        output = self.ensemble.decoded(im, augment)
        return [output, None] if self.pt else output

    def warmup(self, imgsz: tuple[int, ...] = (1, 3, 640, 640)) -> None:
        if self.device.type != "cpu":
            self(torch.zeros(imgsz, device=self.device))
