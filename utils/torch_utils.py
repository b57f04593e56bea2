"""Devices, precision and memory layout in torch."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from asymyolo.utils.devices import device_names

M = TypeVar("M", bound=nn.Module)
RESIDENT_TRAINING_FRACTION, RESIDENT_VALIDATION_FRACTION = 0.2, 0.05  # of a GPU's memory, for decoded images


def select_device(device: object = "", batch_size: int = 0, newline: bool = True) -> torch.device:
    """YOLOv5's interface: the first device that `device` names."""
    return torch.device(device_names(device)[0])


def _memory_format(device: torch.device) -> torch.memory_format:
    """Channels last is faster, but on Apple's GPUs it makes the gradients of batch norm and average pooling wrong."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def to_device(module: M, device: torch.device) -> M:
    return module.to(device).to(memory_format=_memory_format(device))


def images_to_tensor(images: Tensor, device: torch.device) -> Tensor:
    """BGR bytes (B, H, W, 3) to RGB (B, 3, H, W) from 0 to 1. It is the bytes that cross to the device."""
    channels = images.to(device, non_blocking=device.type == "cuda").unbind(3)
    planes = torch.stack(channels[::-1], dim=3).permute(0, 3, 1, 2)
    return planes.to(torch.float32, memory_format=_memory_format(device)).div_(255)


def mixed_precision(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that trains faster on this device, if one does."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return None


def get_memory_budget(device: torch.device, fraction: float) -> float:
    """Return `fraction` of a CUDA device's memory in bytes, or less if over half of its memory is in use."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return fraction * min(total_bytes, 2 * free_bytes)
