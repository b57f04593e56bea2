"""Training those runs of a comparison that are not finished."""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from tqdm import tqdm

from asymyolo.comparison.plan import record_loaded_modules, run_folder
from asymyolo.flags import TrainOptions
from asymyolo.models.weights.checkpoint_format import read_checkpoint
from asymyolo.training.run_folder import LAST, read_results
from asymyolo.training.workflow import train
from asymyolo.user_modules import import_user_modules
from asymyolo.utils.errors import log
from asymyolo.utils.parallel import cores, keep_freed_memory

_device = ""  # of this worker process


def _train(run: TrainOptions, device: str = "") -> None:
    import_user_modules(run.imports or [])  # a worker process starts with none
    device, last, level = device or _device, run_folder(run) / LAST, log.level
    options = run
    if last.exists():
        options = TrainOptions.from_values({"resume": last, "device": device, "workers": run.workers, "data": run.data})
    log.setLevel(logging.WARNING)
    try:
        train(replace(options, device=device))
    finally:
        record_loaded_modules(run)
        log.setLevel(level)


def _start_worker(devices: Any, threads: int, lifeline: Connection) -> None:
    import torch

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    global _device
    _device = devices.get()
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    keep_freed_memory()
    log.setLevel(logging.WARNING)

    def leave_with_parent() -> None:  # or a comparison that is started again would share a run with this process
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv()  # ends when the parent closes its end, or dies
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def _epochs_done(run: TrainOptions) -> int:
    path = run_folder(run) / "results.csv"
    return len(read_results(path)) if path.exists() else 0


@contextlib.contextmanager
def _progress(runs: Sequence[TrainOptions]) -> Iterator[None]:
    """Follows the runs' results.csv files, whichever process writes them."""
    over = threading.Event()

    def follow() -> None:
        start, left, total = time.monotonic(), list(runs), sum(run.epochs for run in runs)
        first, estimated, ended = sum(map(_epochs_done, runs)), False, False
        with tqdm(desc="All runs", total=total, initial=first, unit=" epochs", leave=False, disable=None) as bar:
            while not ended:
                ended = over.wait(0.5)
                counts = list(map(_epochs_done, left))
                done = total - sum(run.epochs - count for run, count in zip(left, counts))
                bar.update(done - bar.n)
                if not estimated and done >= first + 2:
                    minutes, estimated = (time.monotonic() - start) / (done - first) * (total - first) / 60, True
                    tqdm.write(f"Estimated training time: {minutes:.1f} minutes")
                for run in [run for run, count in zip(left, counts) if count == run.epochs]:
                    left.remove(run)
                    model = run_folder(run).parent.name.rpartition("-")[0]
                    tqdm.write(f"Trained {len(runs) - len(left)}/{len(runs)}: {model}, seed {run.seed}")

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def train_unfinished(runs: Sequence[TrainOptions], devices: Sequence[str]) -> None:
    """Each device trains one run at a time. A run that was cut off goes on from its last epoch."""
    left = [run for run in runs if not (last := run_folder(run) / LAST).exists() or read_checkpoint(last).training]
    print(f"{len(runs)} runs: {len(runs) - len(left)} finished, {len(left)} to train", flush=True)
    with _progress(left):
        if len(devices) == 1:
            for run in left:
                _train(run, devices[0])
            return
        context = multiprocessing.get_context("spawn")
        free = context.SimpleQueue()
        for device in devices:
            free.put(device)
        lifeline, parents_end = context.Pipe(duplex=False)
        settings = (free, max(1, cores() // len(devices)), lifeline)
        with ProcessPoolExecutor(len(devices), context, _start_worker, settings) as pool:
            try:
                for finished in as_completed([pool.submit(_train, run) for run in left]):
                    finished.result()
            except BaseException:
                parents_end.close()  # stops every run now; each can go on from its last epoch
                raise
