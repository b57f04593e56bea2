"""The check-gpu workflow. It needs no outside data."""

import contextlib
import logging
import platform
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from asymyolo import __version__
from asymyolo.demo import make_dataset
from asymyolo.diagnostics import parity, throughput, training
from asymyolo.flags import CheckOptions
from asymyolo.utils.errors import UserError, first_line, log
from asymyolo.utils.parallel import cores
from asymyolo.utils.torch_utils import mixed_precision, select_device

MODELS = (
    *("yolov5n", "yolov5n-asym9", "yolov5n-kr-al", "yolov5n-bifpn"),
    *("yolo11n", "yolo11n-asym9", "yolo11n-kr-al", "yolo26n"),
)
GRAPH_STEPS = {
    "yolov5n-asym9-kr-al, SGD, streamed images": {
        "cfg": "yolov5n-asym9-kr-al.yaml",
        "optimizer": "SGD",
        "cache": "none",
    },
    "yolo11n, AdamW, resident images": {"cfg": "yolo11n.yaml"},
}


def _describe_machine(device: torch.device) -> str:
    description = str(device)
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        description = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}"
    versions = f"asymyolo {__version__}, Python {platform.python_version()}, torch {torch.__version__}"
    host = f"{platform.system()} {platform.machine()}, {cores()} cores"
    return f"{versions}; {host}\n{description}; trains in {mixed_precision(device) or torch.float32}"


def _list_checks(options: CheckOptions, data: Path, device: torch.device) -> dict[str, Callable[[], str]]:
    checks: dict[str, Callable[[], str]] = {name: partial(parity.check_model, name, device) for name in MODELS}
    if device.type == "cuda":
        checks["augmentation on the GPU"] = partial(parity.check_renderer, data, options.imgsz, device)
        checks["a step that cannot be captured"] = partial(training.check_eager_fallback, options.device, data)
        for title, settings in GRAPH_STEPS.items():
            checks[f"graph step of {title}"] = partial(training.check_graph_step, options.device, data, **settings)
        checks["graph inference"] = partial(training.check_graph_inference, device)
    checks["a short training"] = partial(training.check_short_training, options, data)
    checks[f"training at {options.imgsz} px"] = partial(throughput.measure_training, options, data)
    checks[f"validation at {options.imgsz} px"] = partial(throughput.measure_validation, options, data)
    return checks


def check_gpu(options: CheckOptions) -> None:
    device = select_device(options.device)
    if device.type == "cpu" and "device" not in options.given:
        raise UserError("no GPU was found; --device cpu runs the check without one")
    print(_describe_machine(device), flush=True)
    failure_count = 0
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.WARNING)
        data = make_dataset(Path(directory), train=options.images, val=max(options.images // 5, 1), side=options.imgsz)
        checks = _list_checks(options, data, device)
        for title, check in checks.items():
            try:
                print(f"ok      {title}: {check()}", flush=True)
            except Exception as error:  # the report should show which other checks pass
                print(f"FAILED  {title}: {first_line(error)}", flush=True)
                failure_count += 1
    if failure_count:
        raise UserError(f"{failure_count} of {len(checks)} checks failed; please report it with the lines above")
