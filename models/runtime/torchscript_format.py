"""TorchScript files. Torch is imported on use, as the table of formats is read without it."""

import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from asymyolo.models.runtime.model_info import ModelInfo
from asymyolo.models.runtime.runner import Outputs, Runner
from asymyolo.utils.arrays import AnyArray, to_float32

if TYPE_CHECKING:
    from asymyolo.models.runtime.export_job import ExportJob


class TorchScriptRunner(Runner):
    takes_tensors = True

    def __init__(self, path: Path, device: str = "cpu", alone: bool = False) -> None:
        import torch

        files = {"config.txt": ""}
        with warnings.catch_warnings(), open(path, "rb") as file:
            warnings.simplefilter("ignore")  # TorchScript is deprecated, which the user cannot help
            self.module = torch.jit.load(file, map_location=device, _extra_files=files)
        metadata = json.loads(files["config.txt"] or "{}")
        self.info = ModelInfo.from_metadata(metadata)
        shape = metadata.get("shape", [0] * 4)
        if "task" in metadata:  # from ultralytics
            is_dynamic = metadata.get("args", {}).get("dynamic")
            batch, (height, width) = (0, (0, 0)) if is_dynamic else (metadata["batch"], metadata["imgsz"])
            shape = [batch, metadata.get("channels", 3), height, width]
        self._fix_input(shape)
        self.device, self.dtype = device, next(self.module.parameters()).dtype

    def run(self, planes: AnyArray) -> Outputs:
        import torch

        with torch.no_grad(), torch.jit.optimized_execution(False):
            outputs = self.module(torch.as_tensor(planes).to(self.device, self.dtype))
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        return [to_float32(output) for output in outputs if isinstance(output, torch.Tensor)]


def write_torchscript(job: "ExportJob", path: Path) -> None:
    import torch

    graph, example = job.traced()
    shape = [-1, 3, -1, -1] if job.dynamic else list(example.shape)
    metadata = json.dumps({"shape": shape, **graph.info.to_metadata()})
    with warnings.catch_warnings(), torch.no_grad(), open(path, "wb") as file:
        warnings.simplefilter("ignore")
        torch.jit.save(torch.jit.trace(graph, example, check_trace=False), file, {"config.txt": metadata})
