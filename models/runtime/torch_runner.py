"""Running a model in torch."""

import copy
import threading
from collections.abc import Sequence

import numpy as np
import torch

from asymyolo.models.runtime.cuda_detector import CudaDetector
from asymyolo.models.runtime.model_info import ModelInfo
from asymyolo.models.runtime.runner import MAX_WORKERS, InputBatch, Observer, Outputs, Runner
from asymyolo.models.yolo import Model
from asymyolo.utils.arrays import AnyArray
from asymyolo.utils.detections import Detections
from asymyolo.utils.errors import log
from asymyolo.utils.general import NMS
from asymyolo.utils.parallel import cores
from asymyolo.utils.torch_utils import images_to_tensor, to_device


class ModuleRunner(Runner):
    """A model just as its owner has it: on its device, in its precision, and with gradients if they are on."""

    takes_tensors = batches_well = True

    def __init__(self, model: Model, use_graphs: bool = False) -> None:
        """`use_graphs` lets a CUDA device replay graphs."""
        self.info = ModelInfo.of(model, "raw")
        self.channels = model.channels
        self._use_graphs = use_graphs
        self._set_model(model)
        self.turn = threading.RLock()
        self.suppresses = self.device.startswith("cuda")
        if self.suppresses:  # while one thread's batch is on the device, the others read images and write results
            self.workers = min(cores() + 1, MAX_WORKERS)

    def _set_model(self, model: Model) -> None:
        weight = next(model.parameters())
        self.model = model
        self.device = str(weight.device)
        self.dtype = weight.dtype
        if weight.is_cuda:
            self.detector = CudaDetector(model, self._use_graphs)

    def run(self, planes: AnyArray) -> Outputs:
        return self.model.blocks(torch.as_tensor(planes).to(self.device, self.dtype))

    def forward(self, images: Sequence[np.ndarray]) -> Outputs:
        pixels = torch.from_numpy(np.stack(self.convert_channels(images)))
        return self.run(images_to_tensor(pixels, torch.device(self.device)))

    def upload(self, images: InputBatch) -> torch.Tensor:
        return images if isinstance(images, torch.Tensor) else self.detector.upload(self.convert_channels(images))

    def detections(self, images: InputBatch, nms: NMS, observe: Observer | None) -> list[Detections]:
        with self.turn:
            return self.detector.detect(self.upload(images), nms, observe)[0]


class TorchRunner(ModuleRunner):
    """A model made ready for inference, with batch norms folded and channels last. It takes the model over."""

    def __init__(self, model: Model, device: str, half: bool = False, use_graphs: bool = True) -> None:
        model = model.fuse()
        # Kept on the host, in case this GPU turns out to give NaN in float16, as the GTX 16 series can.
        self._float32_model = copy.deepcopy(model).cpu() if half and device != "cpu" else None
        super().__init__(to_device(model.half() if self._float32_model else model, torch.device(device)), use_graphs)

    def run(self, planes: AnyArray) -> Outputs:
        with torch.inference_mode():
            outputs = super().run(planes)
            if self._float32_model is None or torch.stack([output.isfinite().all() for output in outputs]).all():
                return outputs
        self._fall_back_to_float32()
        return self.run(planes)

    def _fall_back_to_float32(self) -> None:
        assert self._float32_model
        log.warning(f"float16 gave NaN or infinity on {self.device}; float32 takes over")
        self._set_model(to_device(self._float32_model, torch.device(self.device)))
        self._float32_model = None

    def detections(self, images: InputBatch, nms: NMS, observe: Observer | None) -> list[Detections]:
        with self.turn:
            detections, is_finite = self.detector.detect(self.upload(images), nms, observe)
            if is_finite or self._float32_model is None:
                return detections
            self._fall_back_to_float32()
        return self.detections(images, nms, None)
