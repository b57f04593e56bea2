"""Choosing the runner for a weights file."""

from pathlib import Path

import numpy as np

from asymyolo.models.runtime.formats import format_of
from asymyolo.models.runtime.graph_cache import cpu_runner
from asymyolo.models.runtime.onnx_format import DnnRunner
from asymyolo.models.runtime.runner import USUAL_SIZE, Runner
from asymyolo.models.weights.file_lookup import locate, size_in_run_folder
from asymyolo.utils.devices import device_names
from asymyolo.utils.errors import UserError, first_line, install_advice, log


def open_runner(
    weights: str | Path,
    device: object = "",
    half: bool = False,
    dnn: bool = False,
    cfg: str | Path | None = None,
    alone: bool = False,
    cuda_graphs: bool = True,
) -> Runner:
    """`alone` says that calls will come one at a time, so that each should use every core."""
    path = locate(weights)
    with install_advice():
        runner = _open(path, device_names(device)[0], half, dnn, cfg, alone, cuda_graphs)
    runner.info.imgsz = runner.info.imgsz or size_in_run_folder(path)
    return runner


def _detect_end2end_output(runner: Runner) -> None:
    blank = np.zeros((*(runner.shape or (runner.info.imgsz or USUAL_SIZE,) * 2), 3), np.uint8)
    _, row_count, column_count = runner.forward([blank])[0].shape
    if column_count == 6 and row_count != 4 + len(runner.info.names):
        runner.info.kind = "end2end"


def _open(
    path: Path, name: str, half: bool, dnn: bool, cfg: str | Path | None, alone: bool, cuda_graphs: bool
) -> Runner:
    exported = format_of(path)
    if dnn and not (exported and exported.name == "onnx"):
        raise UserError(f"--dnn runs ONNX files, not {path}")
    if exported is None and name == "cpu":
        return cpu_runner(path, cfg, alone)
    if exported is None:
        from asymyolo.models.runtime.torch_runner import TorchRunner
        from asymyolo.models.weights.model_loader import load_model

        return TorchRunner(load_model(path, cfg), name, half, cuda_graphs)

    if cfg:
        raise UserError(f"--cfg needs a checkpoint, and {path} is an export")
    try:
        runner = DnnRunner(path) if dnn else exported.runner(path, name, alone)
        if runner.info.may_be_end2end:
            _detect_end2end_output(runner)
    except (UserError, ModuleNotFoundError):
        raise
    except Exception as error:  # each runtime has error types of its own
        raise UserError(f"cannot load {path}: {first_line(error)}") from error
    if runner.device != name:
        log.info(f"{path} runs on the CPU; its checkpoint would run on {name}")
    return runner
