"""The Python files that a result may depend on: ours and the user's, but not the installed libraries'."""

import functools
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping

import asymyolo
from asymyolo.utils.io.cache import file_digest


def file_of(module: str) -> str | None:
    path = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return os.path.realpath(path) if isinstance(path, str) and os.path.isfile(path) else None


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(form + os.sep for folder in folders for form in (folder, os.path.realpath(folder)))


def is_library(path: str) -> bool:
    return path.startswith(_library_folders())


def loaded(also: Iterable[str] = ()) -> dict[str, str] | None:
    """The digest of each, by path. None if one has been edited since this process began, and may not be what runs."""
    paths = set(also)
    for name, module in list(sys.modules.items()):
        stated = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(stated, str) and (name.startswith("asymyolo.") or not is_library(stated)):
            paths.add(file_of(name) or "")
    paths.discard("")
    if any(os.stat(path).st_mtime > asymyolo.IMPORTED_AT for path in paths):
        return None
    return {path: file_digest(path) for path in sorted(paths)}


def unchanged(digests: Mapping[str, str]) -> bool:
    return all(os.path.isfile(path) and file_digest(path) == digest for path, digest in digests.items())
