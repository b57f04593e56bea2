"""Finding and reading files, and making users' text safe to put in one."""

import csv
import difflib
import io
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from asymyolo.utils.errors import UserError
from asymyolo.utils.limits import require_within
from asymyolo.utils.secrets import is_url, note_secrets

SHIPPED = Path(__file__).resolve().parents[2]  # holds models/ and data/, in a checkout and in the wheel
FORMULA_PREFIXES = tuple("=+-@\t\r")


def root() -> Path:
    """YOLOv5's ROOT: the checkout, or the working folder when installed from a wheel."""
    return SHIPPED if (SHIPPED / "hubconf.py").exists() else Path.cwd()


def find_file(name: str | Path, what: str, beside: Path | None = None) -> Path:
    """A file as given (relative to `beside`, if set), or else a shipped YAML of that name."""
    if is_url(name):
        raise UserError(f"{what} not found: {name}; it must be a file on this machine, so download it first")
    given = Path(name).expanduser()
    for path in [beside / given] if beside else [given, root() / given]:
        if path.is_file():
            return path
    for folder in ("models", "models/hub", "data", "data/hyps"):
        shipped = SHIPPED / folder / given.name
        if given.parent in (Path(), Path(folder)) and shipped.is_file():
            return shipped
    others = [path.name for folder in ("models", "data") for path in SHIPPED.glob(f"{folder}/**/*.yaml")]
    inside = sorted(map(str, given.glob("*.yaml"))) if given.is_dir() else []
    meant = inside or difflib.get_close_matches(given.name, others, cutoff=0.85)
    raise UserError(f"{what} not found: {name}" + (f"; did you mean {meant[0]}?" if meant else ""))


def find_data(name: str | Path) -> Path:
    """What `--data` names: a folder, or a file as `find_file` finds it."""
    folder = Path(name).expanduser()
    return folder if str(name) and folder.is_dir() else find_file(name, "data YAML or folder")


def read_text(path: str | Path, limit: int) -> str:
    require_within(os.path.getsize(path), limit, f"{path}: bytes")
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def read_lines(path: str | Path, limit: int) -> list[str]:
    """The entries of a list file: no blank lines, surrounding spaces or the quotes of "Copy as path"."""
    entries = [
        entry for line in read_text(path, limit).split("\n") if (entry := re.sub(r'^"(.*)"$', r"\1", line.strip()))
    ]
    for entry in entries:
        note_secrets(entry)
    return entries


def format_csv_rows(rows: Iterable[Sequence[object]]) -> str:
    """Return CSV in which no text cell can run as a spreadsheet formula, or be split at another locale's delimiter."""
    text = io.StringIO()
    plain_writer = csv.writer(text)
    quoting_writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        cells = ["'" + cell if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell for cell in row]
        has_delimiter = any(isinstance(cell, str) and (";" in cell or "\t" in cell) for cell in cells)
        (quoting_writer if has_delimiter else plain_writer).writerow(cells)
    return text.getvalue()


def get_csv_prefix(content: str) -> str:
    """Return the byte order mark without which Excel misreads `content` that is not ASCII."""
    return "" if content.isascii() else "\ufeff"


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Return the content of a whole CSV file."""
    text = format_csv_rows(rows)
    return get_csv_prefix(text) + text


def safe_name(text: str) -> str:
    """Text as one file name that cannot leave its folder."""
    return re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", text).encode()[:200].decode(errors="ignore") or "_"


def natural_order(name: str) -> tuple[list[tuple[int, str]], str]:
    """A key that sorts frame2 before frame10, and alike in every locale."""
    parts = re.split(r"(\d+)", name.casefold())
    return [(len(part.lstrip("0")), part.lstrip("0")) if part.isdecimal() else (0, part) for part in parts], name
