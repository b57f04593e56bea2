"""The table of export formats. A new format is a module with its writer and runner, and a row here."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from asymyolo.models.runtime.ncnn_format import NcnnRunner, write_ncnn
from asymyolo.models.runtime.onnx_format import OnnxRunner, write_onnx
from asymyolo.models.runtime.openvino_format import OpenVinoRunner, write_openvino
from asymyolo.models.runtime.runner import Runner
from asymyolo.models.runtime.tflite_format import TfliteRunner, write_tflite
from asymyolo.models.runtime.torchscript_format import TorchScriptRunner, write_torchscript
from asymyolo.utils.errors import UserError, nearest

if TYPE_CHECKING:
    from asymyolo.models.runtime.export_job import ExportJob


Precision = Literal["fp32", "fp16", "int8"]


@dataclass(frozen=True)
class Format:
    name: str  # as --include has it
    endings: tuple[str, ...]  # of the names of its files; an export gets the first
    write: Callable[["ExportJob", Path], None]
    runner: Callable[[Path, str, bool], Runner]  # from the path, the device, and whether calls come one at a time
    takes: tuple[str, ...]  # which of export's OPTIONAL flags it can honour
    names_precision: bool = False  # as in best-fp16.tflite; with no precision asked for, it gets both floats

    def file_name(self, stem: str, precision: Precision) -> str:
        """An int8 export never has the name of a float one."""
        ending = self.endings[0]
        if not self.names_precision and precision != "int8":
            return stem + ending
        return f"{stem}{'_' if ending.startswith('_') else '-'}{precision}{ending}"


@dataclass(frozen=True)
class Unsupported:
    """One of YOLOv5's formats that we neither write nor run."""

    name: str
    endings: tuple[str, ...]
    advice: str


OPTIONAL = ("nms", "unsigned", "int8", "simplify", "dynamic", "batch_size")
_TENSORFLOW = "convert the ONNX file with onnx2tf"
FORMATS: tuple[Format | Unsupported, ...] = (
    Format("torchscript", (".torchscript",), write_torchscript, TorchScriptRunner, ("dynamic", "batch_size")),
    Format("onnx", (".onnx",), write_onnx, OnnxRunner, OPTIONAL),
    Format(
        "openvino",
        ("_openvino_model", ".xml"),
        write_openvino,
        OpenVinoRunner,
        ("int8", "simplify", "dynamic", "batch_size"),
    ),
    Format("ncnn", ("_ncnn_model", ".param"), write_ncnn, NcnnRunner, ()),
    Unsupported("edgetpu", ("_edgetpu.tflite",), "compile the int8 TFLite file with edgetpu_compiler"),
    Format("tflite", (".tflite",), write_tflite, TfliteRunner, ("int8", "batch_size"), names_precision=True),
    Unsupported("engine", (".engine",), "build a TensorRT engine from the ONNX file with trtexec"),
    Unsupported("coreml", (".mlmodel", ".mlpackage"), "convert the TorchScript file with coremltools"),
    Unsupported("saved_model", ("_saved_model",), _TENSORFLOW),
    Unsupported("pb", (".pb",), _TENSORFLOW),
    Unsupported("tfjs", ("_web_model",), _TENSORFLOW),
    Unsupported("paddle", ("_paddle_model",), "convert the ONNX file with X2Paddle"),
)


def format_named(name: str) -> Format:
    row = next((row for row in FORMATS if row.name == name.lower()), None)
    if row is None:
        supported = [row.name for row in FORMATS if isinstance(row, Format)]
        raise UserError(f"--include {name}: unknown format; {nearest(name.lower(), supported)}")
    if isinstance(row, Unsupported):
        raise UserError(f"--include {name} is not supported: {row.advice}")
    return row


def format_of(path: Path) -> Format | None:
    """None for a checkpoint. A folder with a name of its own is NCNN's if it has a .param file, or else OpenVINO's."""
    row = next((row for row in FORMATS if path.name.lower().endswith(row.endings)), None)
    if isinstance(row, Unsupported):
        raise UserError(f"{path}: this format is not supported; use the .pt, or an ONNX or OpenVINO export")
    if row is None and path.is_dir():
        return format_named("ncnn" if any(path.glob("*.param")) else "openvino")
    return row
