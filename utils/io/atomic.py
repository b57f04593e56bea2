"""Replacing a file in one step, so that a crash or a full disk leaves the old one whole."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

SCRATCH = ".*.partial"  # the names of files that are still being written
PATIENCE = 5.0  # seconds; Windows cannot replace a file while another program has it open


@contextlib.contextmanager
def name_file_in_errors(path: Path) -> Iterator[None]:
    """Add `path` to an OSError that names no file, as that of a write to a full disk does."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def _replace(scratch: Path, path: Path) -> None:
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            os.replace(scratch, path)
        except PermissionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
        else:
            return


@contextlib.contextmanager
def atomic_path(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch name that replaces `path` only once it is whole, and with `durable`, on the disk."""
    scratch = path.with_name(SCRATCH.replace("*", uuid.uuid4().hex[:12]))
    try:
        yield scratch
        if durable:
            with open(scratch, "rb+") as file:
                os.fsync(file.fileno())
        _replace(scratch, path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise


def write_atomically(path: Path, content: bytes | memoryview, durable: bool = True) -> None:
    with name_file_in_errors(path), atomic_path(path, durable) as scratch:
        scratch.write_bytes(content)
