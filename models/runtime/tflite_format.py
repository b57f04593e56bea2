"""LiteRT's .tflite files, in the form that YOLOv5's have, so that Android code written for those keeps working."""

import ast
import contextlib
import functools
import json
import os
import threading
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from asymyolo.models.runtime.int8 import Step, kept_in_float
from asymyolo.models.runtime.model_info import ModelInfo
from asymyolo.models.runtime.runner import MAX_WORKERS, Outputs, Runner
from asymyolo.utils import limits
from asymyolo.utils.arrays import AnyArray
from asymyolo.utils.errors import UserError, optional_module, quiet_libraries
from asymyolo.utils.parallel import cores

if TYPE_CHECKING:
    from asymyolo.models.runtime.export_job import ExportJob
    from asymyolo.models.runtime.graphs import RawGraph

WEIGHT_LEVELS = 127  # on either side of zero
BYTE_STEP = 1 / 255  # of an int8 file's input and output, which are unsigned bytes for the values from 0 to 1


def _read_metadata(path: Path) -> dict[str, Any]:
    """Read the zip at the file's end: a Python literal in ours and YOLOv5's, JSON in ultralytics', or a label map."""
    with contextlib.suppress(zipfile.BadZipFile, IndexError), zipfile.ZipFile(path) as attached:
        entry = attached.infolist()[0]
        limits.require_within(entry.file_size, limits.LABEL_BYTES, f"{path}: metadata bytes")
        text = attached.read(entry).decode("utf-8-sig")
        if not text.lstrip().startswith("{"):
            return {"names": [line.strip() for line in text.splitlines() if line.strip()]}
        return (json.loads if entry.filename.endswith(".json") else ast.literal_eval)(text)
    return {}


class TfliteRunner(Runner):
    """An interpreter cannot be shared, so each thread has its own."""

    def __init__(self, path: Path, device: str = "cpu", alone: bool = False) -> None:
        self.litert = optional_module("ai_edge_litert.interpreter", "a TFLite model", extra="litert")
        self.content, self.alone, self.local = path.read_bytes(), alone, threading.local()
        self.info, self.workers = ModelInfo.from_metadata(_read_metadata(path)), min(cores(), MAX_WORKERS)
        with quiet_libraries():
            shape = self._interpreter().get_input_details()[0]["shape"].tolist()
        if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
            raise UserError(f"{path} takes an input of shape {shape}; expected (B, H, W, 3) or (B, 3, H, W)")
        self._input_axes = (0, 2, 3, 1) if shape[3] in (1, 3) else (0, 1, 2, 3)  # of (B, C, H, W)
        self._fix_input([shape[self._input_axes.index(axis)] for axis in range(4)])

    def _interpreter(self) -> Any:
        threads, own = self.threads, vars(self.local).setdefault("interpreters", {})
        if threads not in own:
            own[threads] = self.litert.Interpreter(model_content=self.content, num_threads=threads)
            own[threads].allocate_tensors()
        return own[threads]

    def prepare(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """The planes are a view of pixels that are already in the order, and if it can be the type, of the file."""
        if self.channels != 3:
            return super().prepare(images)
        pixels = np.stack([cv2.cvtColor(image, cv2.COLOR_BGR2RGB) for image in images])
        as_they_are = np.allclose(self._interpreter().get_input_details()[0]["quantization"], (BYTE_STEP, 0))
        return (pixels if as_they_are else pixels / np.float32(255)).transpose(0, 3, 1, 2)

    def run(self, planes: AnyArray) -> Outputs:
        interpreter, pixels = self._interpreter(), np.asarray(planes).transpose(self._input_axes)
        (given,) = interpreter.get_input_details()
        step, zero = given["quantization"]
        if step and pixels.dtype != given["dtype"]:
            pixels = np.rint(pixels / step + zero)
        interpreter.set_tensor(given["index"], np.ascontiguousarray(pixels, given["dtype"]))
        interpreter.invoke()
        outputs = []
        for output in interpreter.get_output_details():
            values, (step, zero) = interpreter.get_tensor(output["index"]), output["quantization"]
            outputs.append((values - np.float32(zero) if zero else values) * np.float32(step) if step else values)
        if self.info.kind != "raw":
            rows = outputs[0].swapaxes(1, 2) if self.has_prediction_columns(outputs[0]) else outputs[0]
            rows[..., :4] *= np.tile(planes.shape[:1:-1], 2)
        return outputs


@functools.lru_cache(maxsize=1)  # one conversion serves both floats
def _converted(graph: "RawGraph", shape: tuple[int, ...], bounded: bool) -> bytes:
    import torch

    from asymyolo.models.runtime.graphs import TfliteGraph

    converter = optional_module("litert_torch", "--include tflite", extra="tflite")
    batch, channels, height, width = shape
    wrapped, example = TfliteGraph(graph, bounded).cpu(), torch.zeros(batch, height, width, channels)
    wrapped(example)  # fills the cache of tables, which the tracer should find and not make
    return bytes(converter.convert(wrapped, (example,)).model_content())


def _with_half_weights(content: bytes) -> bytes:
    from ai_edge_quantizer import qtyping, quantizer

    half = qtyping.TensorQuantizationConfig(num_bits=16, dtype=qtyping.TensorDataType.FLOAT)
    config = qtyping.OpQuantizationConfig(weight_tensor_config=half, explicit_dequantize=True)
    tool = quantizer.Quantizer(bytearray(content))
    for operation in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        tool.update_quantization_recipe(".*", qtyping.TFLOperationName(operation), config, "float_casting")
    return bytes(tool.quantize().quantized_model)


def _quantised(content: bytes, job: "ExportJob") -> bytes:
    from ai_edge_litert.tools import flatbuffer_utils
    from ai_edge_quantizer import qtyping, quantizer

    # The quantiser picks operations by the names of their outputs, which the converter does not make distinct.
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
    graph = model.subgraphs[0]
    steps = [
        Step(
            str(op.outputs[0]),
            list(op.inputs),
            list(op.outputs),
            "CONV" in flatbuffer_utils.opcode_to_name(model, op.opcodeIndex),
        )
        for op in graph.operators
    ]
    exact = kept_in_float(steps, last_convolutions=True)
    for index, tensor in enumerate(graph.tensors):
        tensor.name = f"{'float' if str(index) in exact else 'int8'}_{index}".encode()

    tool = quantizer.Quantizer(bytearray(flatbuffer_utils.convert_object_to_bytearray(model)))
    tool.add_static_config("int8_", qtyping.TFLOperationName.ALL_SUPPORTED, activation_num_bits=8, weight_num_bits=8)
    for operation in ("INPUT", "OUTPUT", "BATCH_MATMUL", "SOFTMAX"):
        tool.update_quantization_recipe(".*", qtyping.TFLOperationName(operation), algorithm_key="no_quantize")
    (signature,) = model.signatureDefs
    inputs = job.calibration_inputs(lambda x: {signature.inputs[0].name.decode(): x.transpose(0, 2, 3, 1).copy()})
    ranges = tool.calibrate({signature.signatureKey.decode(): inputs}, num_threads=cores())
    return bytes(tool.quantize(ranges).quantized_model)


def _with_byte_ends(content: bytes, output_too: bool) -> bytes:
    """A float input and output become unsigned bytes, through one more operation each."""
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools import flatbuffer_utils

    model = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
    graph, (signature,) = model.subgraphs[0], model.signatureDefs

    def as_bytes(index: int, name: str) -> int:
        tensor, tensor.quantization = schema.TensorT(), schema.QuantizationParametersT()
        tensor.name, tensor.shape, tensor.type = name, graph.tensors[index].shape, schema.TensorType.UINT8
        tensor.quantization.scale, tensor.quantization.zeroPoint = [BYTE_STEP], [0]
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    def operation(builtin: int, source: int, target: int) -> Any:
        code, step = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = builtin
        model.operatorCodes.append(code)
        step.opcodeIndex, step.inputs, step.outputs = len(model.operatorCodes) - 1, [source], [target]
        return step

    signature.inputs[0].tensorIndex = pixels = as_bytes(graph.inputs[0], "images")
    graph.operators.insert(0, operation(schema.BuiltinOperator.DEQUANTIZE, pixels, graph.inputs[0]))
    graph.inputs = [pixels]
    if output_too:
        signature.outputs[0].tensorIndex = rows = as_bytes(graph.outputs[0], "output0")
        graph.operators.append(operation(schema.BuiltinOperator.QUANTIZE, graph.outputs[0], rows))
        graph.outputs = [rows]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def write_tflite(job: "ExportJob", path: Path) -> None:
    from asymyolo.models.runtime.weight_rounding import with_rounded_weights

    job = with_rounded_weights(job, WEIGHT_LEVELS) if job.precision == "int8" else job
    os.environ.setdefault("LITERT_TORCH_SHOW_PROGRESS", "n")
    with quiet_libraries():
        content = _converted(job.graph, tuple(job.example.shape), job.precision == "int8")
        if job.precision == "fp16":
            content = _with_half_weights(content)
        elif job.precision == "int8":
            content = _with_byte_ends(_quantised(content, job), output_too=job.graph.kind != "raw")
    path.write_bytes(content)
    with zipfile.ZipFile(path, "a") as attached:
        attached.writestr("meta.txt", repr(job.graph.info.to_metadata()))
