"""What `--source` names, and the frames of its files."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np

from asymyolo.inference.output_names import OutputName, mirrored, output_names
from asymyolo.utils import limits
from asymyolo.utils.errors import UserError, log
from asymyolo.utils.io.files import natural_order, safe_name
from asymyolo.utils.io.images import PICTURES, VIDEO_SUFFIXES, has_image_content
from asymyolo.utils.secrets import is_url, redact, scrub

MEDIA = PICTURES + VIDEO_SUFFIXES
SIDECAR_SUFFIXES = (".txt", ".json", ".xml", ".csv", ".yaml", ".yml", ".md", ".html")  # not worth opening
Kind = Literal["image", "video", "stream"]


@dataclass(eq=False)
class Source:
    kind: Kind
    address: str  # what is opened; a stream's may hold a password
    shown: str
    name: str  # its own file name
    base: str | None = None  # for a file on this machine, the folder below which its outputs mirror its place
    output: OutputName = OutputName("", "")
    fps: float = 0.0  # of the frames that are looked at, once it is open
    length: int = 0  # in those frames, if known


class Frame(NamedTuple):
    source: Source
    number: int = 0  # from 1; 0 for a still image
    image: np.ndarray | None = None  # None for a still image, which is read by the thread that detects in it
    seconds: float = 0.0  # from the first frame; for a stream, when it arrived

    @property
    def stem(self) -> str:
        """Of the files that belong to this frame alone."""
        return f"{self.source.output.stem}_{self.number}" if self.number else self.source.output.stem


def is_screen(text: str) -> bool:
    return text.split()[:1] == ["screen"] and not os.path.exists(text)


def detect_media_kind(path: str) -> Kind | None:
    """Return the kind of a file by its suffix or, if that is unknown, by its content."""
    if path.lower().endswith(MEDIA):
        return "video" if path.lower().endswith(VIDEO_SUFFIXES) else "image"
    if path.lower().endswith(SIDECAR_SUFFIXES) or not os.path.isfile(path):
        return None
    if has_image_content(path):
        return "image"
    from asymyolo.utils.io.video import has_video_content

    return "video" if has_video_content(path) else None


def _file(path: str, shown: str, base: str | None, kind: Kind | None = None) -> Source:
    return Source(kind or detect_media_kind(path) or "image", path, scrub(shown), Path(path).name, base)


def _from_url(url: str, downloads: Path) -> Source:
    try:
        parts, shown = urlsplit(redact(url)), redact(url)
    except ValueError as error:
        raise UserError(f"{redact(url)} is not an address: {error}") from None
    if f".{parts.hostname}".endswith((".youtube.com", ".youtu.be")):
        raise UserError("YouTube pages are not read; give the address that `yt-dlp -g URL` prints")
    name = safe_name(unquote(parts.path.rpartition("/")[2]))
    if parts.scheme in ("http", "https"):
        from asymyolo.utils.io.cache import digest
        from asymyolo.utils.io.downloads import download, media_suffix

        suffix = "" if name.lower().endswith(MEDIA) and not name.lower().endswith(".ts") else media_suffix(url)
        if suffix is not None:
            name = name if name.lower().endswith(MEDIA) else name + suffix
            return _file(str(download(url, downloads / digest(url) / name, limits.ARCHIVE_BYTES)), shown, None)
    return Source("stream", url, shown, safe_name(f"{parts.netloc}{parts.path}".rstrip("/")) + ".mp4")


def _named_by(text: str, downloads: Path, as_frames: bool) -> list[Source]:
    if is_url(text):
        return [_from_url(text, downloads)]
    path = os.path.expanduser(text)
    if text.isdecimal() or is_screen(text):
        return [Source("stream", text, text, f"{text.split()[0]}.mp4")]
    if os.path.isdir(path):
        base, found = path, [os.path.join(path, name) for name in os.listdir(path)]
    elif not os.path.exists(path) and glob.has_magic(path):
        base = str(next(parent for parent in Path(path).parents if not glob.has_magic(str(parent))))
        found = glob.glob(path, recursive=True, include_hidden=False)
    else:
        return [_file(path, path, os.path.dirname(path))]
    kinds = {file: detect_media_kind(file) for file in sorted(found) if not os.path.isdir(file)}
    visible = [file for file in kinds if not os.path.basename(file).startswith(".")]
    if hidden := [file for file, kind in kinds.items() if kind and os.path.basename(file).startswith(".")]:
        log.info(f"Hidden files left out: {len(hidden)}, such as {hidden[0]}")
    if others := [file for file in visible if not kinds[file]]:
        log.info(f"Files that are neither images nor videos, left out: {len(others):,}, such as {others[0]}")
    media = [file for file in visible if kinds[file]]
    return [_file(file, file, base, kinds[file]) for file in (sorted(media, key=natural_order) if as_frames else media)]


def _name_outputs(sources: Sequence[Source]) -> None:
    local = [source for source in sources if source.base is not None]
    places = dict(zip(local, mirrored([source.address for source in local], {source.base or "." for source in local})))
    # A mirrored folder must not merge with the run's own.
    files = [re.sub(r"(?i)^((crops|dataset-\w+)_*)/", r"\1_/", places.get(source, source.name)) for source in sources]
    for source, name in zip(sources, output_names(files, [source.kind != "image" for source in sources])):
        source.output = name


def find_sources(text: str, downloads: Path, as_frames: bool = False) -> list[Source]:
    """Every image, video and stream that `text` names. Files on the web are fetched into `downloads`.

    With `as_frames`, a folder's 2.jpg comes before its 10.jpg.
    """
    entries = [text]
    if text.lower().endswith((".txt", ".streams")) and os.path.isfile(listing := Path(text).expanduser()):
        from asymyolo.utils.datasets.listing import ListFile

        listed = ListFile(listing)
        entries = [line if is_url(line) or line.isdecimal() else listed.path_of(line) for line in listed.lines]
    sources = [source for entry in dict.fromkeys(entries) for source in _named_by(entry, downloads, as_frames)]
    if not sources:
        raise UserError(f"no images or videos in {text}; subfolders are searched only by a glob such as 'DIR/**/*'")
    _name_outputs(sources)
    return sources


def video_frames(source: Source, stride: int) -> Iterator[Frame | UserError]:
    """Every `stride`-th frame that can be read; then, if that was not the whole video, the error that says so."""
    from asymyolo.utils.io.video import VideoError, VideoReader

    try:
        with contextlib.closing(VideoReader(Path(source.address), source.shown)) as video:
            source.fps, source.length = video.fps / stride, max(video.length // stride, 1)
            for frame in video.frames(stride):
                yield Frame(source, max(frame.number // stride, 1), frame.image, frame.seconds)
            video.require_whole()
    except VideoError as error:
        yield error
