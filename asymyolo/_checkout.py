"""Make `models.x` and `utils.x` the same module objects as `asymyolo.models.x` and `asymyolo.utils.x`."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Alias(MetaPathFinder, Loader):
    def __init__(self, package: str) -> None:
        self.prefix = package + "."

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname.startswith(self.prefix) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module("asymyolo." + module.__name__)


def alias(package: str) -> None:
    """Called by a folder's `__init__` when it is imported under its bare name."""
    sys.modules[package] = import_module("asymyolo." + package)
    sys.meta_path.insert(0, _Alias(package))
