"""int8 in ONNX, by ONNX Runtime's quantiser."""

from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from asymyolo.models.runtime.int8 import Step, kept_in_float
from asymyolo.utils.errors import quiet_libraries

if TYPE_CHECKING:
    from asymyolo.models.runtime.export_job import ExportJob

OPERATORS = ["Conv", "Sigmoid", "Mul", "Add", "Concat", "MaxPool", "Resize", "Split"]


def quantise(job: "ExportJob", path: Path) -> None:
    """In place, to the form that TensorRT accepts: signed, with every zero point 0, and with float biases."""
    from onnxruntime import quantization

    steps = [Step(node.name, node.input, node.output, node.op_type == "Conv") for node in onnx.load(path).graph.node]
    feeds = iter(job.calibration_inputs(lambda planes: {"images": planes}))
    reader: Any = SimpleNamespace(get_next=lambda: next(feeds, None))
    with quiet_libraries():
        quantization.quantize_static(
            path,
            path,
            reader,
            op_types_to_quantize=OPERATORS,
            nodes_to_exclude=list(kept_in_float(steps, last_convolutions=True)),
            per_channel=True,
            reduce_range=True,  # CPUs with no VNNI overflow on full-range weights
            # A range is the mean of the images' own, so that one odd image does not coarsen it for all.
            extra_options={"ActivationSymmetric": True, "QuantizeBias": False, "CalibMovingAverage": True},
        )


def with_unsigned_activations(content: bytes) -> bytes:
    """The same arithmetic with each activation moved up by 128. On x86, ONNX Runtime has int8 kernels only for that."""
    proto = onnx.load_from_string(content)
    zero_points = {node.input[2] for node in proto.graph.node if node.op_type == "QuantizeLinear" and node.input[2:]}
    for tensor in proto.graph.initializer:
        if tensor.name in zero_points and tensor.data_type == onnx.TensorProto.INT8:
            moved = onnx.numpy_helper.to_array(tensor).astype(np.int16) + 128
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(moved, np.uint8), tensor.name))
    del proto.graph.value_info[:]  # it has the old types
    return proto.SerializeToString()
