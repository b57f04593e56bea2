"""Importing the modules that `--import` names, in which users register their own blocks and losses.

Only that flag runs code. A run's saved options record it, but nothing that is read from a file is ever imported.
"""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from asymyolo.utils.errors import UserError, first_line


def _import_file(path: Path) -> str:
    name = path.stem
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name = f"user_{name}"  # such as a loss.py, or a models.py in a checkout
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) == str(path):
        return name
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for its helpers; last, so that it hides no library
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification and specification.loader
    sys.modules[name] = module = importlib.util.module_from_spec(specification)
    try:
        specification.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return name


def import_user_modules(names: Iterable[str]) -> list[str]:
    """Each is a .py file, or a module that is installed or in the working folder. Returns the modules' names."""
    imported = []
    for name in names:
        path = Path(name).expanduser().absolute()
        if name.endswith(".py") and not path.is_file():
            raise UserError(f"--import: {name} not found")
        try:
            if name.endswith(".py"):
                imported.append(_import_file(path))
            else:
                sys.path += [] if str(Path.cwd()) in sys.path else [str(Path.cwd())]
                imported.append(importlib.import_module(name).__name__)
        except Exception as error:  # the user's own code, which can fail in any way
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "importlib" not in frame.filename]
            place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames[-1].filename != __file__ else ""
            raise UserError(f"--import {name}: {type(error).__name__}: {first_line(error)}{place}") from error
    return imported
