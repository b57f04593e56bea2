"""Reading `--device`, without importing torch on a machine that has no GPU."""

import functools
import os
import re
import shutil
import subprocess
from importlib.util import find_spec

from asymyolo.utils.errors import UserError, log

INSTALL_TORCH = 'pip install --force-reinstall "torch<2.15" --index-url https://download.pytorch.org/whl/{}'


def _cuda_devices(probed_index: int = 0) -> int:
    """How many torch can use; where there is no torch, 1 if ONNX Runtime can use any.

    It creates a CUDA context on GPU `probed_index`, and on no other.
    """
    signs = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/nvmap")
    if not (any(map(os.path.exists, signs)) or shutil.which("nvidia-smi")):
        return 0
    if not find_spec("torch"):
        from asymyolo.utils.io.telemetry import silence_telemetry

        silence_telemetry()
        import onnxruntime

        return int("CUDAExecutionProvider" in onnxruntime.get_available_providers())
    import torch

    if not torch.cuda.is_available():
        return 0
    try:
        if probed_index < torch.cuda.device_count():
            (torch.ones(1, device=f"cuda:{probed_index}") + 1).item()  # fails if the build has no code for the GPU
    except RuntimeError as error:
        if "no kernel image" in str(error):
            return 0
    return torch.cuda.device_count()


@functools.cache
def _idle_card() -> str | None:
    """If the driver knows a card that torch cannot use, what to do about it."""
    program = shutil.which("nvidia-smi")
    if not program or not find_spec("torch") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        query = [program, "--query-gpu=name,compute_cap", "--format=csv,noheader"]
        listed = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
        name, capability = listed.splitlines()[0].rsplit(",", 1)
        build = (
            "cu126" if float(capability) < 7.5 else "cu130"
        )  # CUDA 13 has dropped the cards before the RTX 20 series
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        return None
    return f"this torch cannot use the {name}. Update the driver if it is old, and run: {INSTALL_TORCH.format(build)}"


@functools.cache
def _mention_idle_card() -> None:
    if advice := _idle_card():
        log.warning(f"running on the CPU, as {advice}")


def device_names(device: object = "") -> list[str]:
    """'', 'cpu', 'mps', '0', '0,1' or 'cuda:0' as torch device names."""
    text = "" if device is None else str(device).lower().replace(" ", "")
    local_rank = int(os.environ.get("LOCAL_RANK", 0))  # set by torchrun
    if text == "":
        if _cuda_devices(local_rank):
            return ["cuda:0"]
        _mention_idle_card()
        return ["cpu"]
    if set(text.split(",")) == {"cpu"}:
        return text.split(",")
    if text == "mps":
        import torch

        if not torch.backends.mps.is_available():
            raise UserError("--device mps: this machine has no Apple GPU; use --device cpu")
        return [text]
    numbers = "0" if text == "cuda" else text.replace("cuda:", "")
    if not re.fullmatch(r"\d+(,\d+)*", numbers):
        raise UserError(f"--device {device}: expected cpu, mps, or CUDA numbers such as 0 or 0,1")
    indices = [int(number) for number in numbers.split(",")]
    if max(indices) >= (present := _cuda_devices(indices[local_rank % len(indices)])):
        cause = (not present and _idle_card()) or f"this machine has {present} CUDA devices; use --device cpu"
        raise UserError(f"--device {device}: {cause}")
    return [f"cuda:{index}" for index in indices]
