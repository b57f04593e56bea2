"""Downloads that the user asked for, and unpacking archives."""

import base64
import http.client
import shutil
import ssl
import tarfile
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
import zipfile
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from tqdm import tqdm

from asymyolo.utils import limits
from asymyolo.utils.errors import UserError, first_line
from asymyolo.utils.io.atomic import atomic_path
from asymyolo.utils.secrets import note_secrets, redact, split_login

ATTEMPTS, FIRST_PAUSE = 4, 0.5  # seconds, doubled each time


def _request(url: str) -> urllib.request.Request:
    note_secrets(url)
    login, address = split_login(url)
    parts = urllib.parse.urlsplit(address)
    if parts.scheme not in ("http", "https"):
        raise UserError(f"cannot download {redact(url)}: only http and https are supported")
    quoted = parts._replace(path=urllib.parse.quote(parts.path, safe="/%:@+,;=")).geturl()
    request = urllib.request.Request(quoted, headers={"User-Agent": "asymyolo"})
    if login:
        token = base64.b64encode(urllib.parse.unquote(login).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    return request


class _Transfer:
    """One file's download, which can be taken up where it broke off if the server still has the same file."""

    def __init__(self, url: str, file: BinaryIO, limit: int, bar: tqdm) -> None:
        self.url, self.file, self.limit, self.bar = url, file, limit, bar
        self.version: str | None = None

    def go_on(self) -> None:
        request, file, what = _request(self.url), self.file, f"{redact(self.url)}: bytes"
        if file.tell() and self.version:
            request.headers.update({"Range": f"bytes={file.tell()}-", "If-Range": self.version})
        with urllib.request.urlopen(request, timeout=30) as reply:
            if reply.status != http.HTTPStatus.PARTIAL_CONTENT:
                file.truncate(file.seek(0))
            self.version = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
            size = file.tell() + int(reply.headers.get("Content-Length") or 0)
            limits.require_within(size, self.limit, what)
            self.bar.total, self.bar.n = size or None, file.tell()
            while chunk := reply.read(limits.MIB):
                self.bar.update(file.write(chunk))
                limits.require_within(file.tell(), self.limit, what)
        if file.tell() < size:
            raise ConnectionError(f"the connection closed after {file.tell():,} of {size:,} bytes")


def _may_pass(error: BaseException | str) -> bool:
    """Whether trying again could help. A wrong address or login, a full disk or no network at all will not pass."""
    if isinstance(error, urllib.error.HTTPError):
        return error.code in (408, 429) or error.code >= 500
    if isinstance(error, urllib.error.URLError):
        return _may_pass(error.reason)
    broken = isinstance(error, ConnectionError | TimeoutError | http.client.IncompleteRead | ssl.SSLEOFError)
    return broken and not isinstance(error, ConnectionRefusedError)


def download(url: str, target: Path, limit: int) -> Path:
    """Fetch `url` to `target`, which appears only when whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    bar = tqdm(desc=f"Downloading {target.name}", unit="B", unit_scale=True, delay=0.2)
    with bar, atomic_path(target) as scratch, open(scratch, "wb") as file:
        transfer, failures = _Transfer(url, file, limit, bar), 0
        while True:
            before = file.tell()
            try:
                transfer.go_on()
                return target
            except (OSError, ValueError, http.client.HTTPException) as error:
                failures = 1 if file.tell() > before else failures + 1
                if failures == ATTEMPTS or not _may_pass(error):
                    # With no cause attached, since a traceback would show the library's error as it is.
                    raise UserError(f"cannot download {redact(url)}: {first_line(error)}") from None
            time.sleep(FIRST_PAUSE * 2 ** (failures - 1))


def media_suffix(url: str) -> str | None:
    """.jpg or .mp4 if the server has an image or a video of known length there. None for what may be a stream."""
    try:
        with urllib.request.urlopen(_request(url), timeout=10) as reply:
            kind, length = reply.headers.get_content_type(), int(reply.headers.get("Content-Length") or 0)
    except (OSError, ValueError, http.client.HTTPException):
        return None
    if kind.startswith("image/"):
        return ".jpg"
    return ".mp4" if length and "mpegurl" not in kind and kind.startswith(("video/", "application/octet")) else None


class _Budget:
    """Checks an archive's members one by one, before they are unpacked."""

    def __init__(self, archive: Path) -> None:
        self.archive = archive
        self.allowed = min(limits.ARCHIVE_BYTES, max(limits.GIB, archive.stat().st_size * limits.ARCHIVE_RATIO))
        self.bytes = self.files = 0

    def admit(self, name: str, size: int, plain: bool = True) -> None:
        path = PureWindowsPath(name)  # splits on both kinds of slash
        if not plain or path.anchor or ".." in path.parts:
            raise UserError(f"{self.archive.name}: '{name}' is a link or points outside the archive's folder")
        self.bytes += size
        self.files += 1
        limits.require_within(self.bytes, self.allowed, f"{self.archive.name}: unpacked bytes")
        limits.require_within(self.files, limits.ARCHIVE_FILES, f"{self.archive.name}: files")


def _extract(archive: Path, folder: Path) -> None:
    budget = _Budget(archive)
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                budget.admit(entry.filename, entry.file_size)
            zipped.extractall(folder)
        return
    with tarfile.open(archive) as tarred:
        for member in tarred:
            budget.admit(member.name, member.size, member.isfile() or member.isdir())
            # Written by hand, since tarfile's "data" filter is missing before Python 3.11.4.
            target = folder / member.name
            (target if member.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
            if content := tarred.extractfile(member):
                with open(target, "wb") as file:
                    shutil.copyfileobj(content, file)


def move_new(source: Path, target: Path) -> None:
    """Move a tree into place, leaving files that are already there as they are."""
    if not target.exists():
        source.rename(target)
    elif source.is_dir():
        for child in source.iterdir():
            move_new(child, target / child.name)


def unpack(archive: Path, target: Path) -> None:
    """Unpack a zip or tar inside `target`. A lone top folder named like `target` is taken to be it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".unpacking") as scratch:
        folder = Path(scratch, "content")
        folder.mkdir()
        try:
            _extract(archive, folder)
        except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
            raise UserError(f"{archive.name} is not a whole zip or tar archive") from error
        shutil.rmtree(folder / "__MACOSX", ignore_errors=True)
        wrapped = [child.name for child in folder.iterdir()] == [target.name]
        move_new(folder / target.name if wrapped else folder, target)
