"""Checkpoints run on a CPU as ONNX graphs, kept in the cache so that a repeat run never imports torch.

An entry is found by the weights, the YAML and the runtimes. It lists the source files that were loaded when it was
made, wherever a block or its helpers live, and holds only while they are as they were.
"""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from asymyolo.models.config import Config, load_config
from asymyolo.models.registry import BLOCKS
from asymyolo.models.runtime.onnx_format import OnnxRunner
from asymyolo.models.runtime.runner import Runner
from asymyolo.utils.errors import first_line, log
from asymyolo.utils.io import cache, source_files
from asymyolo.utils.io.files import SHIPPED
from asymyolo.utils.io.telemetry import silence_telemetry
from asymyolo.utils.parallel import no_garbage_collection

if TYPE_CHECKING:
    from asymyolo.models.yolo import Model


def _outside_blocks() -> dict[str, str | None]:
    """The file of each block that the user's own code has registered."""
    modules = {name: block.build.__module__ for name, block in BLOCKS.items()}
    own = ("asymyolo.", "torch.")
    return {name: source_files.file_of(module) for name, module in modules.items() if not module.startswith(own)}


def _key(content: bytes, weights: Path, cfg: Config | None) -> str | None:
    """None if a block was typed into a console, and so has no file to watch."""
    silence_telemetry()
    import onnxruntime

    if None in (blocks := _outside_blocks()).values():
        return None
    torch = find_spec("torch")
    torch_version = cache.file_digest(Path(torch.origin).with_name("version.py")) if torch and torch.origin else None
    darknet = load_config("yolov4.yaml") if weights.suffix == ".weights" else None
    runtimes = (torch_version, onnxruntime.__version__)
    return cache.digest(cache.bytes_digest(content), cfg, darknet, sorted(blocks.items()), str(SHIPPED), runtimes)


def _stored_graph(key: str | None) -> bytes | None:
    """Empty if the model is known not to convert."""
    entry = cache.fetch(key) if key else None
    if entry is None:
        return None
    sources, _, graph = entry.partition(b"\n")
    return graph if source_files.unchanged(json.loads(sources)) else None


def _store_graph(key: str | None, graph: bytes) -> None:
    sources = source_files.loaded(also=filter(None, _outside_blocks().values()))
    if key and sources is not None:
        cache.store(key, json.dumps(sources).encode() + b"\n" + graph)


def _convert(model: "Model", alone: bool) -> OnnxRunner:
    """Trace the model, and check the graph at another size, which a block with fixed sizes would fail."""
    import torch

    from asymyolo.models.runtime.graphs import DeferredGraph, RawGraph, to_onnx

    graph, side = (DeferredGraph if DeferredGraph.suits(model) else RawGraph)(model.fuse()), model.layout.min_side
    content = to_onnx(graph, torch.zeros(1, model.channels, side, 2 * side), dynamic=True).SerializeToString()
    runner = OnnxRunner(content, alone=alone)
    sample = np.random.default_rng(0).random((2, model.channels, 3 * side, side), np.float32)
    with torch.no_grad():
        for got, expected in zip(runner.run(sample), graph(torch.from_numpy(sample)), strict=True):
            if got.shape != expected.shape or not np.allclose(got, expected.numpy(), rtol=1e-3, atol=2e-3):
                raise ValueError("the graph differs from the model")
    return runner


@no_garbage_collection()
def cpu_runner(weights: Path, cfg: str | Path | None, alone: bool) -> Runner:
    """The fastest runner for a checkpoint on the CPU. If the cache or the conversion fails, only time is lost."""
    # Each is read once, for the key and for the graph: a training run may replace best.pt at any moment.
    content, config = weights.read_bytes(), load_config(cfg) if cfg else None
    key = _key(content, weights, config)
    if graph := _stored_graph(key):
        return OnnxRunner(graph, alone=alone)

    from asymyolo.models.runtime.torch_runner import TorchRunner
    from asymyolo.models.weights.model_loader import model_from_bytes

    model = model_from_bytes(content, weights, config)
    if graph is None:
        try:
            runner = _convert(model, alone)
        except Exception as error:  # users' blocks can fail to convert in any way
            log.warning(
                f"{weights} will not convert to ONNX, so it runs in torch, which is slower: {first_line(error)}"
            )
            _store_graph(key, b"")
        else:
            _store_graph(key, runner.graph)
            return runner
    return TorchRunner(model, "cpu")


def prepare_graph(weights: Path) -> None:
    """While torch is loaded anyway, so that the first val or detect is as quick as the next."""
    cpu_runner(weights, None, alone=True)
