"""OpenVINO's folder of an XML graph, its weights and a YAML of metadata."""

import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asymyolo.models.runtime.int8 import Step, kept_in_float
from asymyolo.models.runtime.model_info import ModelInfo, metadata_beside
from asymyolo.models.runtime.onnx_format import write_onnx
from asymyolo.models.runtime.runner import MAX_WORKERS, Outputs, Runner
from asymyolo.utils.arrays import AnyArray
from asymyolo.utils.errors import UserError, optional_module, quiet_libraries
from asymyolo.utils.io.telemetry import silence_telemetry
from asymyolo.utils.io.yaml_io import yaml_text
from asymyolo.utils.parallel import abandon, call_in_forked_child, cores

if TYPE_CHECKING:
    from asymyolo.models.runtime.export_job import ExportJob


class OpenVinoRunner(Runner):
    def __init__(self, path: Path, device: str = "cpu", alone: bool = False) -> None:
        xml = next(path.glob("*.xml"), None) if path.is_dir() else path
        if xml is None:
            raise UserError(f"{path} is a folder with no OpenVINO model; name a file, such as a run's weights/best.pt")
        silence_telemetry()
        core = optional_module("openvino", "an OpenVINO model", extra="openvino").Core()
        self.info = ModelInfo.from_metadata(metadata_beside(xml))
        self.workers = min(cores(), MAX_WORKERS)
        core.set_property({"ENABLE_MMAP": False})  # Windows cannot replace or delete a file that is mapped
        # Left alone, OpenVINO computes in bfloat16 where the CPU has it, and boxes move.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": 1 if alone else self.workers}
        self.compiled = core.compile_model(xml, "CPU", settings | {"INFERENCE_NUM_THREADS": cores()})
        self._fix_input([side.get_length() if side.is_static else 0 for side in self.compiled.input().partial_shape])
        self.local, self.process = threading.local(), os.getpid()
        call_in_forked_child(self._leave_threads)

    def _leave_threads(self) -> None:
        abandon((self.compiled, self.local))

    def run(self, planes: AnyArray) -> Outputs:
        if self.process != os.getpid():
            raise UserError("OpenVINO cannot run in a forked process; load the model after the fork, or use ONNX")
        if not hasattr(self.local, "request"):
            self.local.request = self.compiled.create_infer_request()
        self.local.request.start_async(planes, share_inputs=True)
        self.local.request.wait()
        return [tensor.data.copy() for tensor in self.local.request.output_tensors]


def _quantised(model: Any, job: "ExportJob") -> Any:
    nncf = optional_module("nncf", "--int8 for OpenVINO", extra="openvino")
    nodes = model.get_ordered_ops()
    steps = [
        Step(
            node.get_friendly_name(),
            [source.get_node().get_friendly_name() for source in node.input_values()],
            [node.get_friendly_name()],
            "Convolution" in node.get_type_name(),
        )
        for node in nodes
        if node.get_type_name() != "Constant"
    ]
    inputs = nncf.Dataset(job.calibration_inputs())
    with quiet_libraries():
        exact = nncf.IgnoredScope(names=sorted(kept_in_float(steps, last_convolutions=False)), validate=False)
        return nncf.quantize(
            model, inputs, preset=nncf.QuantizationPreset.MIXED, subset_size=len(job.calibration), ignored_scope=exact
        )


def write_openvino(job: "ExportJob", folder: Path) -> None:
    silence_telemetry()
    openvino = optional_module("openvino", "--include openvino", extra="openvino")
    folder.mkdir()
    source, xml = folder.with_name("source.onnx"), folder / f"{job.stem}.xml"
    write_onnx(replace(job, precision="fp32"), source)
    model = openvino.Core().read_model(source.read_bytes())
    model = _quantised(model, job) if job.precision == "int8" else model
    openvino.save_model(model, xml, compress_to_fp16=job.precision == "fp16")
    xml.with_suffix(".yaml").write_text(yaml_text(job.graph.info.to_metadata()), encoding="utf-8")
