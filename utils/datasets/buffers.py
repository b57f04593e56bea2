"""Room for decoded images that loader processes share, whether they are forked or spawned."""

import contextlib
import ctypes
import multiprocessing
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from asymyolo.utils.io.atomic import name_file_in_errors


class MemoryBuffer:
    def __init__(self, size: int, for_spawned: bool) -> None:
        self._memory: Any = multiprocessing.RawArray(ctypes.c_ubyte, size) if for_spawned else np.empty(size, np.uint8)

    def view(self) -> np.ndarray:
        return np.frombuffer(self._memory, np.uint8)

    def put(self, start: int, image: np.ndarray) -> None:
        self.view()[start : start + image.size] = image.ravel()


def _close_quietly(file: Any) -> None:
    with contextlib.suppress(OSError):  # it would repeat a write that has already been reported
        file.close()


class DiskBuffer:
    """A temporary file. Unless spawned processes must open it, it has no name, and is gone however the run ends."""

    def __init__(self, size: int, for_spawned: bool) -> None:
        self._path = None
        if for_spawned:
            self._folder = tempfile.TemporaryDirectory(prefix="asymyolo-images-", ignore_cleanup_errors=True)
            self._path = os.path.join(self._folder.name, "pixels")
        self._file: Any = open(self._path, "w+b") if self._path else tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _close_quietly, self._file)
        self._mapped: np.ndarray | None = None

    def view(self) -> np.ndarray:
        if self._mapped is None:
            self._mapped = np.asarray(np.memmap(self._file, np.uint8, "r"))
        return self._mapped

    def put(self, start: int, image: np.ndarray) -> None:
        """Only before the first `view`. Writing, unlike mapping, reports a full disk."""
        with name_file_in_errors(Path(tempfile.gettempdir())):
            self._file.seek(start)
            self._file.write(image.data)
            self._file.flush()

    def __getstate__(self) -> dict[str, Any]:
        return {"_file": self._path, "_mapped": None}
