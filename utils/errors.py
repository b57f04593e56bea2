"""The error that reaches users as a message, and the log."""

import contextlib
import difflib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib import import_module
from types import ModuleType

from asymyolo.utils.secrets import scrub

MIN_NAME_SIMILARITY = 0.7
MAX_LISTED_NAMES = 20


class UserError(Exception):
    """Something the user can put right. The scripts print it with no traceback and exit non-zero."""

    def __init__(self, message: str) -> None:
        super().__init__(scrub(message))


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        print(prefix + scrub(record.getMessage()), file=sys.stderr if prefix else sys.stdout, flush=True)


log = logging.getLogger("asymyolo")
log.setLevel(logging.INFO)
log.addHandler(_Console())
log.propagate = False


def nearest(name: object, valid: Iterable[str]) -> str:
    """Return the end of a message about an unknown `name`: a similar valid name if there is one, or else all."""
    by_key = {valid_name.casefold(): valid_name for valid_name in valid}
    if matches := difflib.get_close_matches(str(name).casefold(), by_key, n=1, cutoff=MIN_NAME_SIMILARITY):
        return f"the nearest valid name is '{by_key[matches[0]]}'"
    names = list(by_key.values())
    if len(names) > MAX_LISTED_NAMES:
        return f"none of the {len(names)} valid names is similar"
    return f"the valid names are {', '.join(names)}" if names else "there are no valid names"


def first_line(error: BaseException) -> str:
    """A library's error, short enough for a one-line message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


@contextlib.contextmanager
def memory_advice(to_lower: str) -> Iterator[None]:
    """Turn running out of memory, which each library reports in its own way, into one line."""
    try:
        yield
    except Exception as error:
        signs = r"out of memory|(can't|failed to) allocate|bad.alloc|insufficient memory|cannot allocate memory"
        if isinstance(error, MemoryError) or (
            re.search(signs, str(error), re.IGNORECASE) and not isinstance(error, UserError)
        ):
            raise UserError(f"out of memory; lower {to_lower}") from error
        raise


@contextlib.contextmanager
def tolerate_failure(output: str) -> Iterator[None]:
    """For a plot or a report, whose failure must not end the job. Also a decorator."""
    try:
        yield
    except Exception as error:  # a plotting library can fail in any way on unusual data
        log.warning(f"{output} could not be written: {type(error).__name__}: {first_line(error)}")


def optional_module(name: str, purpose: str, extra: str, note: str = "") -> ModuleType:
    """Import a package that a default install leaves out, and that one of our extras has."""
    try:
        return import_module(name)
    except ImportError as error:
        advice = f'in asymyolo\'s folder, run: pip install ".[{extra}]"{note}'
        raise UserError(f"{purpose} needs {name.partition('.')[0]} ({first_line(error)}); {advice}") from error


@contextlib.contextmanager
def install_advice() -> Iterator[None]:
    """For the install that only runs exports, when it is asked for more."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "pandas", "scipy", "seaborn", "thop"):
            raise
        raise UserError(
            f"this needs {error.name}, which the small install leaves out: that runs exports, such as best.onnx. "
            "For the rest, run: pip install -r requirements.txt"
        ) from error


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Converters chatter through warnings, logging and, from native code, the standard error itself."""
    sys.stderr.flush()
    real, level = os.dup(2), logging.root.manager.disable
    try:
        with open(os.devnull, "w") as nowhere, warnings.catch_warnings(), contextlib.redirect_stdout(nowhere):
            warnings.simplefilter("ignore")
            logging.disable(logging.WARNING)
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        sys.stderr.flush()
        logging.disable(level)
        os.dup2(real, 2)
        os.close(real)
