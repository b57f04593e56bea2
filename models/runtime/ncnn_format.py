"""NCNN's folder of a graph, its weights and a YAML of metadata. PNNX converts to it from TorchScript."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from asymyolo.models.runtime.model_info import ModelInfo, metadata_beside
from asymyolo.models.runtime.runner import Outputs, Runner
from asymyolo.models.runtime.torchscript_format import write_torchscript
from asymyolo.utils.arrays import AnyArray
from asymyolo.utils.errors import UserError, optional_module
from asymyolo.utils.io.yaml_io import yaml_text
from asymyolo.utils.parallel import cores

if TYPE_CHECKING:
    from asymyolo.models.runtime.export_job import ExportJob


class NcnnRunner(Runner):
    batch = 1

    def __init__(self, path: Path, device: str = "cpu", alone: bool = False) -> None:
        graph = next(path.glob("*.param"), None) if path.is_dir() else path
        if graph is None:
            raise UserError(f"{path} is a folder with no NCNN model")
        metadata = metadata_beside(graph)
        if not (shape := metadata.get("shape") or metadata.get("imgsz")):
            raise UserError(f"{graph} does not say its input's size; keep the YAML that was exported beside it")
        self.info, self.shape = ModelInfo.from_metadata(metadata), (shape[-2], shape[-1])
        self.ncnn = optional_module("ncnn", "an NCNN model", extra="ncnn")
        self.net = self.ncnn.Net()
        self.net.opt.num_threads = cores()  # its calls hold the interpreter lock, so they cannot run side by side
        self.workers = min(cores(), 2)  # the second reads and writes images meanwhile
        # Left alone, NCNN computes in 16 bits where the CPU can, and boxes move.
        for setting in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage"):
            setattr(self.net.opt, f"use_{setting}", False)
        if self.net.load_param(str(graph)) or self.net.load_model(str(graph.with_suffix(".bin"))):
            raise UserError(f"cannot load {graph}: NCNN refuses it, or the .bin file beside it")
        self.process = os.getpid()

    def run(self, planes: AnyArray) -> Outputs:
        if self.process != os.getpid():  # it would wait for threads that are gone
            raise UserError("NCNN cannot run in a forked process; load the model after the fork, or use ONNX")
        each = []
        for image in np.ascontiguousarray(planes, np.float32):
            with self.net.create_extractor() as extractor:
                extractor.input(self.net.input_names()[0], self.ncnn.Mat(image))
                names = sorted(self.net.output_names(), key=lambda name: (len(name), name))
                each.append([np.array(extractor.extract(name)[1]) for name in names])
        return [np.stack(outputs) for outputs in zip(*each)]


def write_ncnn(job: "ExportJob", folder: Path) -> None:
    pnnx = optional_module("pnnx", "--include ncnn", extra="ncnn")
    folder.mkdir()
    write_torchscript(replace(job, precision="fp32"), folder.with_name("model.pt"))
    shape = list(job.example.shape)
    # PNNX splits its arguments at commas, and leaves many files, so it works under fixed names in the scratch folder.
    command = [pnnx.EXEC_PATH, "model.pt", f"inputshape={shape}".replace(" ", ""), f"fp16={job.precision == 'fp16':d}"]
    done = subprocess.run(command, cwd=folder.parent, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise UserError(f"PNNX stopped with status {done.returncode}: {done.stderr.strip()[-300:]}")
    for name in ("model.ncnn.param", "model.ncnn.bin"):
        folder.with_name(name).rename(folder / name)
    metadata = {"shape": shape, **job.graph.info.to_metadata()}
    (folder / "model.ncnn.yaml").write_text(yaml_text(metadata), encoding="utf-8")
