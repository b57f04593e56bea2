"""The one way out to the disk for everything that a run produces.

A run replaces or deletes only files that asymyolo wrote there and that nobody has changed since, and never one of
its own inputs. To know them, each folder has a hidden ledger, with a line for each file written: its name and checksum.
"""

import contextlib
import json
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import count
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Self

from asymyolo.utils.errors import UserError, log
from asymyolo.utils.io.atomic import name_file_in_errors, write_atomically
from asymyolo.utils.limits import MIB

LEDGER = ".asymyolo-files"
GROWING = -1  # in place of the checksum of a file that is still open, or whose writer was killed
Content = str | bytes | memoryview


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(MIB):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _identity(path: str | Path) -> tuple[int, int] | None:
    """The same for every name of one file."""
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return None
    return stat.st_dev, stat.st_ino


def _as_bytes(content: Content) -> bytes | memoryview:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def numbered_name(name: str, number: int) -> str:
    """a.jpg, a~2.jpg, a~3.jpg, ...: unlike a2.jpg, none looks like the result for another image."""
    path = PurePosixPath(name)
    return name if number == 1 else str(path.with_stem(f"{path.stem}~{number}"))


class OutputFolder:
    """Names are relative to the folder, with forward slashes. Several threads may write at once."""

    def __init__(
        self, path: Path, inputs: Iterable[str | Path] = (), recognise: Callable[[Path], bool] | None = None
    ) -> None:
        """`recognise` knows a file of ours that the ledger lacks, as an export can be known by its metadata."""
        self.path, self._inputs, self._recognise = path, list(inputs), recognise
        self._written: set[str] = set()  # by this object
        self._lock = threading.Lock()
        path.mkdir(parents=True, exist_ok=True)

    @classmethod
    def numbered(cls, wanted: Path, may_reuse: Callable[[Path], bool], inputs: Iterable[str | Path] = ()) -> Self:
        """The first of exp, exp2, exp3, ... that does not exist or may be reused."""
        wanted.parent.mkdir(parents=True, exist_ok=True)
        candidates = (Path(f"{wanted}{number if number > 1 else ''}") for number in count(1))
        return cls(next(path for path in candidates if _create(path) or may_reuse(path)), inputs)

    def open_subdirectory(self, name: str) -> "OutputFolder":
        """Return a directory with a ledger of its own, which protects the same inputs."""
        return OutputFolder(self.path / name, self._inputs)

    # What may be touched

    @cached_property
    def _input_identities(self) -> set[tuple[int, int] | None]:
        return set(map(_identity, self._inputs)) - {None}

    @cached_property
    def _ledger(self) -> dict[str, set[int]]:
        """What earlier runs wrote. A name has several checksums, since a line is written before its file."""
        checksums: dict[str, set[int]] = {}
        with contextlib.suppress(FileNotFoundError), open(self.path / LEDGER, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError):  # a line cut short by a crash
                    name, checksum = json.loads(line)
                    checksums[name] = checksums.get(name, set()) - {GROWING} | {checksum}
        return checksums

    def _record(self, name: str, checksum: int) -> None:
        self._written.add(name)
        with self._lock, name_file_in_errors(self.path), open(self.path / LEDGER, "a") as file:
            file.write("\n" + json.dumps([name, checksum]))

    def _is_input(self, name: str) -> bool:
        return _identity(self.path / name) in self._input_identities

    def is_ours(self, name: str) -> bool:
        path = self.path / name
        if path.is_symlink() or not path.is_file():
            return False
        if name in self._written:
            return True
        if name not in self._ledger:
            return self._recognise is not None and self._recognise(path)
        return GROWING in self._ledger[name] or _checksum(path) in self._ledger[name]

    def require_free(self, names: Iterable[str]) -> None:
        """Refuse if any of these may not be replaced. Ask before long work, so that it does not fail at its end."""
        for name in names:
            path = self.path / name
            if name in self._written or not os.path.lexists(path):
                continue
            if self._is_input(name):
                raise UserError(f"{path} is an input of this run and would be overwritten; use another --name")
            if not self.is_ours(name):
                raise UserError(
                    f"{path} would be overwritten, but asymyolo has no record of writing it as it now is; "
                    "move it away, or have the results saved elsewhere"
                )

    def names(self, pattern: str = "**/*") -> list[str]:
        """The files that are there, whoever wrote them."""
        found = (
            path for path in self.path.glob(pattern) if not path.is_dir() and not path.name.startswith(".asymyolo-")
        )
        return sorted(path.relative_to(self.path).as_posix() for path in found)

    @property
    def has_ledger(self) -> bool:
        """Release 0.1 kept none."""
        return (self.path / LEDGER).exists()

    def adopt(self, names: Iterable[str]) -> None:
        """Take files for ours that are known to be, whatever the ledger says."""
        for name in names:
            if (self.path / name).is_file():
                self._ledger[name] = {checksum := _checksum(self.path / name)}
                self._record(name, checksum)
                self._written.discard(name)  # it may yet turn out to be an input

    # Writing

    def _prepare(self, name: str) -> Path:
        self.require_free([name])
        path = self.path / name
        if "/" in name:
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, name: str, content: Content, durable: bool = False) -> Path:
        """Replace a file in one step. With `durable` it also survives a power cut."""
        data, path = _as_bytes(content), self._prepare(name)
        self._record(name, zlib.crc32(data))
        try:
            write_atomically(path, data, durable)
        except PermissionError:
            if not path.exists() or path.stem.endswith(".new"):
                raise
            spare = PurePosixPath(name).with_stem(f"{path.stem}.new")
            log.warning(f"{path} cannot be replaced; is it open in another program? Saving {spare.name} beside it")
            return self.write(str(spare), data, durable)
        return path

    def add(self, name: str, content: Content) -> Path:
        """Write under a `numbered_name` that is not taken, and so replace nothing."""

        def taken(number: int) -> bool:
            return os.path.lexists(self.path / numbered_name(name, number))

        last_taken, free = 0, 1  # doubling, then halving, keeps a loop over many frames from slowing down
        while taken(free):
            last_taken, free = free, 2 * free
        while free - last_taken > 1:
            middle = (last_taken + free) // 2
            last_taken, free = (middle, free) if taken(middle) else (last_taken, middle)
        return self.write(numbered_name(name, free), content)

    @contextlib.contextmanager
    def stream(self, name: str) -> Iterator[BinaryIO]:
        """A file that grows under its own name, so that what was written survives a crash."""
        path = self._prepare(name)
        self._record(name, GROWING)
        path.unlink(missing_ok=True)  # another name for the old file keeps the old content
        try:
            file = open(path, "xb")  # noqa: SIM115
            try:
                yield file
            except BaseException:
                with contextlib.suppress(OSError):  # closing would repeat a failed write, and hide the first error
                    file.close()
                raise
            with name_file_in_errors(path):
                file.close()
        finally:
            with contextlib.suppress(OSError):
                self._record(name, _checksum(path))

    def move(self, name: str, new_name: str) -> None:
        self.require_free([name])
        target = self._prepare(new_name)
        self._record(new_name, _checksum(self.path / name))
        os.replace(self.path / name, target)
        self._written.discard(name)

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of these that are ours and no inputs, with any folder that this leaves empty."""
        for name in names:
            if self.is_ours(name) and not self._is_input(name):
                (self.path / name).unlink()
                self._written.discard(name)
                with contextlib.suppress(OSError):
                    for parent in PurePosixPath(name).parents[:-1]:
                        (self.path / parent).rmdir()


def _create(folder: Path) -> bool:
    """Make a folder, unless it exists. Of two runs that start together, only one gets it."""
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True
