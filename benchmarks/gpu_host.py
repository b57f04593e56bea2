"""The work of a GPU's host, measured on the mock CUDA device. Either side's interpreter runs it, in its checkout.

    python benchmarks/gpu_host.py step WEIGHTS DATA PROJECT [CFG]  # operations a step, the network's included
    python benchmarks/gpu_host.py val WEIGHTS DATA PROJECT [CFG]   # ours only; with CFG, that model untrained

Each prints its figure last.
"""

import os
import sys
import threading
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
MOCK = import_module("tests.fake_cuda")
sys.path.pop(0)  # a peer has packages of the same names
COUNTS = MOCK.counts
IS_PEER = not os.path.isdir("asymyolo")
PEER_WARMUP_STEPS, PEER_STEPS = 114, 16  # YOLOv5 steps its optimizer on each of its first hundred batches
TIMED_EPOCHS = 5
LAUNCH_SECONDS = 8e-6  # assumed for the host's part in one operation


def _count_peer_step(weights: str, data: str, project: str) -> None:
    model_class: Any = import_module("models.yolo").DetectionModel
    forward = model_class.forward
    totals = []

    def counted_forward(model: Any, images: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if model.training and images.is_cuda and torch.is_grad_enabled():
            totals.append(COUNTS.copy())
            if len(totals) > PEER_WARMUP_STEPS + PEER_STEPS:
                counts = totals[-1] - totals[-1 - PEER_STEPS]
                print(f"\n{counts['ops'] / PEER_STEPS:.1f} {counts['sync'] / PEER_STEPS:.1f} syncs a step", flush=True)
                os._exit(0)
        return forward(model, images, *args, **kwargs)

    model_class.forward = counted_forward
    settings = {"weights": weights, "data": data, "project": project, "imgsz": 64, "workers": 0, "device": "0"}
    import_module("train").run(**settings, noval=True, noplots=True, noautoanchor=True)


def _time_mock_dispatch() -> None:
    """Add the CPU time of the mock's emulation, which a real GPU's host does not spend, to COUNTS."""
    dispatch = MOCK._run
    depth = 0

    def timed_dispatch(*args: Any) -> Any:
        nonlocal depth
        start = time.process_time()
        depth += 1
        try:
            return dispatch(*args)
        finally:
            depth -= 1
            COUNTS["mock seconds"] += 0 if depth else time.process_time() - start

    vars(MOCK)["_run"] = timed_dispatch


def _measure_our_step(weights: str, data: str, cfg: str) -> None:
    """Time the default 100-epoch recipe at 640 px. Replays do no arithmetic."""
    from asymyolo.diagnostics.training import open_trainer
    from asymyolo.training.step_graphs import StepGraphs, _Graph
    from asymyolo.utils.parallel import cores, keep_freed_memory

    def capture_unverified(graphs: Any, compute: Any, inputs: Any, static_inputs: Any, snapshot: Any) -> Any:
        static_inputs.load(inputs)
        cuda_graph, output = graphs._pool.capture(lambda: compute(static_inputs.tensors))
        return _Graph(cuda_graph, static_inputs, output.fill_(1))  # a finite loss, since no replay computes one

    MOCK.graphs.settings["executes_replays"] = False
    StepGraphs._capture_verified = capture_unverified  # type: ignore[method-assign,assignment]
    _time_mock_dispatch()
    keep_freed_memory()  # as train.py does
    with open_trainer("0", Path(data), weights=weights, cfg=cfg, imgsz=640) as trainer:
        trainer.step.precision = None  # most CPUs emulate 16 bits, which would take minutes to capture
        samples = []
        for epoch in range(1 + TIMED_EPOCHS):
            torch.set_num_threads(1 if epoch else cores())  # idle threads would spin, and count as CPU time
            counts_before = COUNTS.copy()
            start = time.process_time()
            trainer.train_epoch(epoch)
            samples.append((time.process_time() - start, COUNTS - counts_before))
    seconds, counts = sorted(samples[1:], key=lambda sample: sample[0])[TIMED_EPOCHS // 2]
    operations = counts["ops"] / len(trainer.loader)
    host_seconds = seconds - counts["mock seconds"] + counts["ops"] * LAUNCH_SECONDS
    host, with_mock = (1000 * value / trainer.plan.images for value in (host_seconds, seconds))
    print(
        f"{operations:.1f} operations a step; an image takes {host:.2f} ms of host CPU time ({with_mock:.2f} with the "
        f"mock's emulation) and uploads {counts['bytes up'] / 1024 / trainer.plan.images:.0f} KiB"
    )


def step(weights: str, data: str, project: str, cfg: str = "") -> None:
    if IS_PEER:
        _count_peer_step(weights, data, project)
    else:
        _measure_our_step(weights, data, cfg)


def val(weights: str, data: str, project: str, cfg: str = "") -> None:
    """Print the host's milliseconds an image, from an uploaded batch to the scores."""
    from asymyolo.models.runtime.cuda_detector import CudaDetector
    from asymyolo.models.weights.checkpoint_format import Checkpoint
    from asymyolo.models.yolo import Model
    from asymyolo.validation import workflow

    if cfg:
        Path(project).mkdir(parents=True, exist_ok=True)
        Checkpoint.of(Model(cfg)).save(Path(weights := f"{project}/untrained.pt"))
    batches, lock, seconds = [], threading.Lock(), [0.0]
    detect, score = CudaDetector.detect, workflow.score_detections

    def counted(detector: Any, images: torch.Tensor, *args: Any) -> Any:
        with lock:
            ops, syncs, result = COUNTS["ops"], COUNTS["sync"], detect(detector, images, *args)
            batches.append((len(images), COUNTS["ops"] - ops, COUNTS["sync"] - syncs))
        return result

    def timed(*arguments: Any) -> Any:
        start, result = time.process_time(), score(*arguments)
        seconds[0] += time.process_time() - start
        return result

    CudaDetector.detect = counted  # type: ignore[method-assign,assignment]
    vars(workflow)["score_detections"] = timed
    import_module("val").run(weights=weights, data=data, project=project, plots=False, device="0")
    images, ops, syncs = zip(*batches)
    milliseconds = 1000 * (sum(ops) * LAUNCH_SECONDS + seconds[0]) / sum(images)
    print(f"{milliseconds} {sum(ops) / sum(images):.0f} operations an image, at most {max(syncs)} syncs a batch")


if __name__ == "__main__":
    MOCK.install(7 if IS_PEER else 8, gigabytes=80)
    globals()[sys.argv[1]](*sys.argv[2:])
