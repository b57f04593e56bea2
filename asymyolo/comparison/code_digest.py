"""Digests of the code that a result may depend on: asymyolo's modules, and the user's that this process has loaded.

A digest covers a whole file's syntax, so comments, docstrings and layout do not change it.
"""

import ast
import os
import sys
from collections.abc import Collection
from functools import cache
from pathlib import Path

import asymyolo
from asymyolo.utils.io.cache import digest
from asymyolo.utils.io.files import SHIPPED
from asymyolo.utils.io.source_files import file_of, is_library

PACKAGE_DIRECTORIES = (Path(asymyolo.__file__).resolve().parent, SHIPPED / "models", SHIPPED / "utils")
SCRIPTS = ("train.py", "val.py", "detect.py", "export.py", "compare.py")


def compute_source_digest(path: str | Path) -> str:
    try:
        tree = ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return "unreadable"
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return digest(ast.dump(tree))


@cache
def compute_package_digests(excluded: tuple[str, ...]) -> dict[str, str]:
    """Return the digest of each of asymyolo's modules, except those whose names start with one of `excluded`."""
    paths = {}
    for directory in PACKAGE_DIRECTORIES:
        package = ["asymyolo"] if directory.name == "asymyolo" else ["asymyolo", directory.name]
        for path in directory.rglob("*.py"):
            paths[".".join([*package, *path.relative_to(directory).with_suffix("").parts])] = path
    return {name: compute_source_digest(path) for name, path in sorted(paths.items()) if not name.startswith(excluded)}


def compute_user_digests(imported: Collection[str]) -> dict[str, str]:
    """Return, by path, the digest of each loaded module that is neither ours nor an installed library's.

    The packages of the modules in `imported` count wherever they are installed.
    """
    packages = {name.partition(".")[0] for name in imported}
    digests = {}
    for name in list(sys.modules):
        path = file_of(name)
        if not path or not path.endswith(".py") or (is_library(path) and name.partition(".")[0] not in packages):
            continue
        if any(map(Path(path).is_relative_to, PACKAGE_DIRECTORIES)) or Path(path) in map(SHIPPED.joinpath, SCRIPTS):
            continue
        may_be_stale = os.stat(path).st_mtime > asymyolo.IMPORTED_AT
        digests[path] = "edited after it may have been imported" if may_be_stale else compute_source_digest(path)
    return digests
