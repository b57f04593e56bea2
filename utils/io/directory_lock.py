"""Keeping two jobs from writing to one run directory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from asymyolo.utils.errors import UserError

LOCK_FILENAME = ".asymyolo-lock"
TIMEOUT_SECONDS = 1


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """The operating system releases the lock if the process is killed."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / LOCK_FILENAME, timeout=TIMEOUT_SECONDS))
        except Timeout:
            raise UserError(f"another run is writing to {directory}; wait for it, or use another --name") from None
        yield
