"""ONNX files: writing them, and running them in ONNX Runtime or OpenCV. Running needs no torch."""

import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from asymyolo.models.runtime.model_info import ModelInfo
from asymyolo.models.runtime.runner import MAX_WORKERS, Outputs, Runner
from asymyolo.utils.arrays import AnyArray
from asymyolo.utils.errors import UserError, log, optional_module, quiet_libraries
from asymyolo.utils.io.telemetry import silence_telemetry
from asymyolo.utils.parallel import abandon, call_in_forked_child, cores

if TYPE_CHECKING:
    from asymyolo.models.runtime.export_job import ExportJob

CUDA_PROVIDER = "CUDAExecutionProvider"
PER_CHANNEL_OPSET = 13  # the first that has a scale for each channel
WEIGHT_LEVELS = 64  # on either side of zero, in the reduced range of ONNX Runtime's quantiser


class OnnxRunner(Runner):
    """ONNX Runtime. On a CPU one image a core beats one image on all cores, so each use has its own session."""

    def __init__(self, graph: bytes | Path, device: str = "cpu", alone: bool = False) -> None:
        silence_telemetry()
        import onnxruntime

        self.graph, self.alone = graph if isinstance(graph, bytes) else graph.read_bytes(), alone
        self.runtime = onnxruntime
        self.providers: list[Any] = ["CPUExecutionProvider"]
        self.sessions: dict[int, Any] = {}
        self.lock = threading.Lock()
        if device.startswith("cuda") and self._open_cuda_session(device):
            self.device = device
            self.batches_well = True
        elif not isinstance(graph, bytes) and b"QuantizeLinear" in self.graph and b"asymyolo" in self.graph:
            from asymyolo.models.runtime.onnx_int8 import with_unsigned_activations

            self.graph = with_unsigned_activations(self.graph)
        self.workers = 1 if self.batches_well else min(cores(), MAX_WORKERS)
        call_in_forked_child(self._leave_sessions)
        session = self._session()
        self.info = ModelInfo.from_metadata(session.get_modelmeta().custom_metadata_map)
        (first, *_) = session.get_inputs()
        self.input_name, self.input_type = first.name, np.float16 if first.type == "tensor(float16)" else np.float32
        self._fix_input(first.shape)
        if self.info.kind == "nms" and isinstance(row_count := session.get_outputs()[0].shape[1], int):
            self.info.max_det = row_count

    def _open_cuda_session(self, device: str) -> bool:
        """Return whether the CUDA provider loads. ONNX Runtime lists it even when its libraries are missing."""
        advice = "for the GPU, replace onnxruntime with onnxruntime-gpu[cuda,cudnn]"
        if CUDA_PROVIDER in self.runtime.get_available_providers():
            self.providers.insert(0, (CUDA_PROVIDER, {"device_id": int(device.partition(":")[2])}))
            with quiet_libraries():
                if hasattr(self.runtime, "preload_dlls"):  # from 1.21: finds the CUDA libraries that pip installed
                    self.runtime.preload_dlls()
                if CUDA_PROVIDER in self._session().get_providers():
                    return True
            del self.providers[0]
            self.sessions.clear()
            advice = 'its CUDA provider did not load; run: pip install "onnxruntime-gpu[cuda,cudnn]"'
        log.info(f"ONNX Runtime cannot use {device}: {advice}")
        return False

    def _leave_sessions(self) -> None:
        abandon(list(self.sessions.values()))
        self.sessions.clear()  # in place, as the copies that `shared` made have it too
        self.lock = threading.Lock()

    def _session(self) -> Any:
        threads = self.threads
        with self.lock:
            if threads not in self.sessions:
                options = self.runtime.SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = threads, 4
                options.add_session_config_entry("session.force_spinning_stop", "1")
                self.sessions[threads] = self.runtime.InferenceSession(self.graph, options, self.providers)
            return self.sessions[threads]

    def run(self, planes: AnyArray) -> Outputs:
        return self._session().run(None, {self.input_name: np.asarray(planes, self.input_type)})


class DnnRunner(OnnxRunner):
    """An ONNX file through OpenCV, which cannot read its metadata."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.workers, self.outputs = 1, [output.name for output in self._session().get_outputs()]
        sample = np.zeros(
            (self.batch or 1, self.channels, *(self.shape or (self.min_side, 2 * self.min_side))), np.float32
        )
        try:
            self.net = cv2.dnn.readNetFromONNX(np.fromfile(path, np.uint8))
            works = [output.shape for output in self.run(sample)] == [output.shape for output in super().run(sample)]
        except cv2.error:
            works = False
        if not works:
            raise UserError(
                f"OpenCV {cv2.__version__} cannot run {path}; leave out --dnn, or export it with none of --dynamic, "
                "--nms, --half and --int8"
            )

    def run(self, planes: AnyArray) -> Outputs:
        with self.lock:
            self.net.setInput(planes)
            return [output.copy() for output in self.net.forward(self.outputs)]


def write_onnx(job: "ExportJob", path: Path) -> None:
    from asymyolo.models.runtime.graphs import to_onnx
    from asymyolo.models.runtime.weight_rounding import with_rounded_weights

    if job.precision == "int8":
        job = with_rounded_weights(replace(job, opset=max(job.opset, PER_CHANNEL_OPSET)), WEIGHT_LEVELS)
    proto = to_onnx(*job.traced(), job.opset, job.dynamic)
    if job.simplify:
        silence_telemetry()
        proto = optional_module("onnxslim", "--simplify", extra="simplify").slim(proto)
    path.write_bytes(proto.SerializeToString())
    if job.precision == "int8":
        silence_telemetry()
        from asymyolo.models.runtime.onnx_int8 import quantise, with_unsigned_activations

        quantise(job, path)
        if job.unsigned:
            path.write_bytes(with_unsigned_activations(path.read_bytes()))
