"""Two of ONNX Runtime's kernels, for the host's share of inference. They need no torch, and start no threads.

Each graph is given as text, and as what onnx.parser.parse_model makes of that: importing onnx would take longer than
detecting in an image.
"""

import base64
import functools
from itertools import pairwise
from typing import Any

import numpy as np

from asymyolo.utils.io.telemetry import silence_telemetry

NMS_TEXT = """
<ir_version: 6, opset_import: ["": 11]>
nms (float[1, ?, 4] boxes, float[1, 1, ?] scores, int64[1] most, float[1] iou) => (int64[?, 3] kept) {
    kept = NonMaxSuppression(boxes, scores, most, iou)
}
"""
NMS_GRAPH = base64.b64decode(
    "CAY6sAEKNQoFYm94ZXMKBnNjb3JlcwoEbW9zdAoDaW91EgRrZXB0IhFOb25NYXhTdXBwcmVzc2lvbjoAEgNubXNaGQoFYm94ZXMSEAoOCAESCgoC"
    "CAEKAAoCCARaGgoGc2NvcmVzEhAKDggBEgoKAggBCgIIAQoAWhIKBG1vc3QSCgoICAcSBAoCCAFaEQoDaW91EgoKCAgBEgQKAggBYhQKBGtlcHQS"
    "DAoKCAcSBgoACgIIA0IECgAQCw=="
)
PRODUCT_TEXT = """
<ir_version: 6, opset_import: ["": 11]>
product (float[?, ?] rows, float[?, ?] matrix) => (float[?, ?] result) { result = MatMul(rows, matrix) }
"""
PRODUCT_GRAPH = base64.b64decode(
    "CAY6awogCgRyb3dzCgZtYXRyaXgSBnJlc3VsdCIGTWF0TXVsOgASB3Byb2R1Y3RaEgoEcm93cxIKCggIARIECgAKAFoUCgZtYXRyaXgSCgoICAES"
    "BAoACgBiFAoGcmVzdWx0EgoKCAgBEgQKAAoAQgQKABAL"
)


@functools.cache
def _session(graph: bytes) -> Any:
    """With no threads and no arena of its own, it serves any thread, and a forked process too."""
    silence_telemetry()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def product(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`rows @ matrix`, in float32. NumPy's would wake its BLAS threads, which then spin on the network's cores."""
    flat = rows.reshape(-1, len(matrix)).astype(np.float32, copy=False)
    (result,) = _session(PRODUCT_GRAPH).run(None, {"rows": flat, "matrix": matrix})
    return result.reshape(*rows.shape[:-1], matrix.shape[1])


def greedy_nms(boxes: np.ndarray, groups: np.ndarray, threshold: float) -> np.ndarray:
    """The rising positions of the boxes to keep, among corner boxes in falling order of score."""
    order = np.argsort(groups, kind="stable")
    corners = boxes[order].astype(np.float32, copy=False)[None]
    ranks = np.arange(len(order), 0, -1, dtype=np.float32)[None, None]
    settings = {"most": np.array([len(order)], np.int64), "iou": np.array([threshold], np.float32)}

    def kept(own: slice) -> np.ndarray:
        if own.stop - own.start < 2:
            return order[own]
        (rows,) = _session(NMS_GRAPH).run(None, {"boxes": corners[:, own], "scores": ranks[..., own], **settings})
        return order[own][rows[:, 2]]

    bounds = [0, *(np.flatnonzero(np.diff(groups[order])) + 1).tolist(), len(order)]
    return np.sort(np.concatenate([kept(slice(*ends)) for ends in pairwise(bounds)]))
