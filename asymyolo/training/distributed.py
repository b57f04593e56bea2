"""The processes that torchrun started for one run. Without torchrun, a group of one."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from asymyolo.flags import TrainOptions
from asymyolo.utils.devices import device_names
from asymyolo.utils.errors import UserError, log

T = TypeVar("T")


@dataclass
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, for every process."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Only the main process does the work. Every process gets its result."""
        result: Any = work() if self.is_main else None
        return self.gather(result)[0]

    def share_statistics(self, model: nn.Module) -> None:
        """Give every process the main one's batch norm statistics, which otherwise differ by the last batch."""
        for buffer in model.buffers() if self.size > 1 else []:
            distributed.broadcast(buffer, 0)

    def wrap(self, model: nn.Module) -> nn.Module:
        if self.size == 1:
            return model
        return nn.parallel.DistributedDataParallel(model, [self.device] if self.device.type == "cuda" else None)


@contextlib.contextmanager
def join_group(options: TrainOptions) -> Iterator[ProcessGroup]:
    size, names = int(os.environ.get("WORLD_SIZE", 1)), device_names(options.device)
    if size == 1:
        if len(names) > 1:
            raise UserError(f"several devices need torchrun: torchrun --nproc_per_node {len(names)} train.py ...")
        if options.sync_bn:
            raise UserError("--sync-bn needs several GPUs under torchrun")
        if names[0].startswith("cuda"):
            torch.cuda.set_device(names[0])
        yield ProcessGroup(torch.device(names[0]))
        return
    local = int(os.environ.get("LOCAL_RANK", max(options.local_rank, 0)))
    if names[0].startswith("cuda"):
        names = names if options.device else [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        if local >= len(names):
            raise UserError(f"torchrun started more processes than the {len(names)} GPUs given")
        torch.cuda.set_device(device := torch.device(names[local]))
    elif options.sync_bn:
        raise UserError("--sync-bn works only on GPUs")
    else:
        device = torch.device("cpu")
    backend = "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(hours=6))  # the others wait while rank 0 downloads
    group = ProcessGroup(device, distributed.get_rank(), size)
    if not group.is_main:
        log.setLevel(logging.ERROR)
    yield group
    distributed.barrier()
    distributed.destroy_process_group()
