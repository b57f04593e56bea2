"""The user's cache folder: bounded in size, and never needed for a result."""

import contextlib
import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import platformdirs

from asymyolo.utils.io.atomic import SCRATCH, write_atomically
from asymyolo.utils.limits import GIB

MAX_BYTES = 2 * GIB
SETTLED_NS = 100_000_000  # a file changed more recently than this could change again within its timestamp's tick


def cache_folder() -> Path:
    return Path(os.environ.get("ASYMYOLO_CACHE") or platformdirs.user_cache_dir("asymyolo"))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:40]


def bytes_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(files: Iterable[str | Path]) -> str | None:
    """Changes whenever one of the files does, without reading them. None while that cannot be relied on."""
    summary, newest = hashlib.sha256(), 0
    for file in files:
        try:
            stat = os.stat(file)
        except (OSError, ValueError):
            summary.update(f"{file}, missing".encode(errors="backslashreplace"))
            continue
        summary.update(f"{file}{stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns}".encode(errors="backslashreplace"))
        newest = max(newest, stat.st_ctime_ns)
    tick = SETTLED_NS if newest % 10**9 else 2 * 10**9  # FAT and some network shares count in whole seconds
    return summary.hexdigest() if time.time_ns() - newest > tick else None


def fetch(key: str) -> bytes | None:
    """What was stored under `key`, unless it is missing or damaged."""
    path = cache_folder() / f"{key}.entry"
    try:
        with open(path, "rb") as file:
            checksum, content = file.read(4), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return content if content and checksum == zlib.crc32(content).to_bytes(4) else None


def store(key: str, content: bytes) -> None:
    folder = cache_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_atomically(folder / f"{key}.entry", zlib.crc32(content).to_bytes(4) + content)
        entries = [(path.stat(), path) for pattern in ("*.entry", SCRATCH) for path in folder.glob(pattern)]
        total = 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += stat.st_size
            if total > MAX_BYTES:
                path.unlink()


def remembered(files: Iterable[str | Path], work_out: Callable[[], Any]) -> Any:
    """Plain JSON data, which is worked out again only when one of the files has changed."""
    state = fingerprint(files)
    if state and (stored := fetch(state)):
        return json.loads(stored)
    data = work_out()
    if state:
        store(state, json.dumps(data).encode())
    return data
