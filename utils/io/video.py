"""Reading and writing video, through PyAV. Frames are BGR bytes, upright."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from asymyolo.utils import limits
from asymyolo.utils.augmentations import letterbox, resize
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.images import USUAL_FPS
from asymyolo.utils.parallel import cores

TICK = Fraction(1, 90_000)  # of the clock in the videos that we write
MOST_READ_ERRORS = 100  # in a row; a file is then taken to have ended
UNEXPLAINED_BYTES = 1024  # between two packets; a container's own notes take fewer
NOT_VIDEO_FORMATS = ("tty", "bin", "xbin", "idf", "adf", "concat", "hls", "dash", "image2", "ico")
CLOCK_RESET = 2.0  # seconds; a frame that is older than the last by more starts a new clock


class VideoError(UserError):
    """One video cannot be read, or not all of it. Callers with many sources name it and go on."""


class VideoFrame(NamedTuple):
    number: int  # its place in the source, from 1. Frames that were lost keep theirs
    seconds: float  # from the first frame
    image: np.ndarray


class VideoReader:
    """A file, or with a string for an address, a stream."""

    def __init__(self, address: Path | str, shown: str, timeout: float | None = None) -> None:
        self.shown, self.is_file = shown, isinstance(address, Path)
        if isinstance(address, Path):
            options = {"protocol_whitelist": "file"}  # a playlist that is named like a video must not reach the network
        else:
            options = {"analyzeduration": "500000"} | (
                {"rtsp_flags": "prefer_tcp"} if address.startswith("rtsp") else {}
            )
        try:
            self._container = av.open(address, timeout=timeout, container_options=options)
        except (av.FFmpegError, OSError) as error:
            raise VideoError(f"{shown}: not a video that can be read ({error.strerror})") from None
        stream: Any = self._container.streams.best("video")
        if stream is None or stream.codec_context is None:
            self.close()
            raise VideoError(f"{shown}: it holds no video that can be read")
        self._stream, decoder = stream, stream.codec_context
        self._pixel_aspect = stream.sample_aspect_ratio or 1
        if decoder.width * max(self._pixel_aspect, 1) * decoder.height > limits.IMAGE_PIXELS:
            self.close()
            raise VideoError(f"{shown}: its frames' pixels are past the limit of {limits.IMAGE_PIXELS:,}")
        decoder.options = {"max_pixels": str(limits.IMAGE_PIXELS)}
        if self.is_file:  # decoding several frames at once would delay a stream's
            decoder.thread_type, decoder.thread_count = "AUTO", max(cores() // 2, 1)
        rate = float(stream.average_rate or stream.guessed_rate or 0)
        self.fps = rate if 0 < rate <= 1000 else USUAL_FPS
        start = (self._container.start_time or 0) / av.time_base
        self.length = stream.frames or max(round((self._stated_end - start) * self.fps), 0)  # 0 if it is unknown
        self.decoded = self._lost = self._packets = 0
        self._damaged = False
        self._end = 0.0  # of the last frame, in seconds from the first
        self._reached = 0.0  # the latest time of any packet, sound included
        self._converter = VideoReformatter()

    def close(self) -> None:
        self._container.close()

    @property
    def _stated_end(self) -> float:
        return (self._container.duration or 0) / av.time_base

    @property
    def is_recording(self) -> bool:
        return self._stated_end > 0

    def _demux(self) -> Iterator[av.Packet]:
        """The packets of every stream, on past damage."""
        errors = 0
        while errors < (MOST_READ_ERRORS if self.is_file else 1):
            try:
                for packet in self._container.demux():
                    if packet.size:
                        errors = 0
                        yield packet
                return
            except (av.FFmpegError, OSError):
                errors, self._damaged = errors + 1, True

    def _video_packets(self) -> Iterator[av.Packet | None]:
        """None comes last, and empties the decoder."""
        # Matroska's reader finds its way past damage without a word. What shows is bytes and time that both go missing.
        is_silent, position = "matroska" in self._container.format.name, None
        for packet in self._demux():
            if packet.pts is not None:
                time = float(packet.pts * packet.time_base)
                if is_silent and position and packet.pos and packet.pos - position > UNEXPLAINED_BYTES:
                    self._damaged |= time > self._reached + 1 / self.fps
                self._reached = max(self._reached, time + float((packet.duration or 0) * packet.time_base))
            position = packet.pos and packet.pos + packet.size
            if packet.stream_index == self._stream.index:
                self._packets += 1
                self._damaged |= packet.is_corrupt
                yield packet
        yield None

    def _decode(self) -> Iterator[av.VideoFrame]:
        for packet in self._video_packets():
            try:
                frames = self._stream.codec_context.decode(packet)
            except av.FFmpegError:
                self._damaged = True
                continue
            for frame in frames:
                self._damaged |= frame.is_corrupt
                self.decoded += 1
                yield frame

    def _timed(self) -> Iterator[tuple[av.VideoFrame, float]]:
        """Each frame with its seconds from the first, which always rise."""
        step, shift = 1 / self.fps, None
        seconds = -step
        for frame in self._decode():
            stamp = frame.best_effort_timestamp
            stated = None if stamp is None else float(stamp * self._stream.time_base)
            if stated is not None and (shift is None or stated + shift < seconds - CLOCK_RESET):
                shift = seconds + step - stated
            due = seconds if stated is None or shift is None else stated + shift
            seconds = due if due > seconds else seconds + step
            yield frame, seconds

    def _pixels(self, frame: av.VideoFrame) -> np.ndarray:
        """Return the frame as a player displays it: with square pixels, rotated and mirrored."""
        width = round(frame.width * self._pixel_aspect)
        image = self._converter.reformat(frame, width=width, format="bgr24").to_ndarray()
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return np.ascontiguousarray(image)
        # The matrix takes a stored (x, y) to (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        if abs(b) > abs(a):
            image = image.swapaxes(0, 1)
            a, d = c, b
        return np.ascontiguousarray(image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])

    def frames(self, stride: int = 1) -> Iterator[VideoFrame]:
        """Every `stride`-th frame; of a video that is shorter than that, the last."""
        last, number, given, seconds = None, 0, 0, 0.0
        for last, seconds in self._timed():
            if self._damaged:  # otherwise a gap is only a video whose rate varies
                self._lost += max(round((seconds - self._end) * self.fps), 0)
            number, self._end = self.decoded + self._lost, seconds + 1 / self.fps
            if number // stride > given:
                given = number // stride
                yield VideoFrame(number, seconds, self._pixels(last))
        if last is not None and not given:
            yield VideoFrame(number, seconds, self._pixels(last))

    def require_whole(self) -> None:
        """After the last frame of a file."""
        if counted := self._stream.frames:  # it may include frames that only repeat the one before, so time must agree
            cut_short = self._packets < counted and self._end < (counted - 3) / self.fps
        else:
            cut_short = self._reached < self._stated_end - max(3 / self.fps, 0.5)
        if not self.decoded:
            raise VideoError(f"{self.shown}: not a video that can be read")
        if self._lost or cut_short:
            whole = max(self.length, self.decoded + self._lost)
            raise VideoError(f"{self.shown} is damaged or truncated: {self.decoded} of its {whole} frames were read")
        if self._damaged:
            raise VideoError(f"{self.shown} is damaged: {self.decoded} frames were read, but not all of them whole")


def has_video_content(path: str) -> bool:
    """Return whether a file of any name holds a video. Text, playlists and an audio file's cover do not count."""
    with contextlib.suppress(VideoError), contextlib.closing(VideoReader(Path(path), path)) as video:
        is_cover = video._stream.disposition & av.stream.Disposition.attached_pic
        return (
            not is_cover
            and video._container.format.name not in NOT_VIDEO_FORMATS
            and video._stream.codec_context.width > 0
        )
    return False


class VideoWriter:
    """H.264 that browsers play. It is written a second at a time, so that after a crash all but the last one plays."""

    def __init__(self, file: BinaryIO, fps: float, shape: tuple[int, ...]) -> None:
        self._file, self._step = file, max(round(1 / fps / TICK), 1)
        self._shape = (shape[0] + shape[0] % 2, shape[1] + shape[1] % 2)  # the codec needs even sides
        self._first: float | None = None
        self._last_tick = -1
        # On closing, FFmpeg turns the fragments into an ordinary MP4 in place.
        options = {"movflags": "hybrid_fragmented", "frag_duration": "1000000", "flush_packets": "1"}
        nameless = SimpleNamespace(write=file.write, seek=file.seek, tell=file.tell)  # a name need not be UTF-8
        self._container: Any = av.open(nameless, "w", format="mp4", container_options=options)
        settings = {"preset": "ultrafast", "tune": "zerolatency", "crf": "23", "threads": str(max(cores() // 4, 1))}
        self._stream = self._container.add_stream("libx264", Fraction(fps).limit_denominator(10_000), settings)
        encoder = self._stream.codec_context
        encoder.height, encoder.width = self._shape
        encoder.pix_fmt, encoder.gop_size = "yuv420p", max(round(2 * fps), 1)
        encoder.time_base = self._stream.time_base = TICK
        encoder.colorspace, encoder.color_range = 6, 1  # BT.601 in limited range, which is what OpenCV converts to

    def add(self, picture: np.ndarray, seconds: float) -> None:
        """A picture of another size than the first is fitted into that."""
        if np.abs(np.subtract(picture.shape[:2], self._shape)).max() > 1:
            picture = letterbox(picture, self._shape, (0, 0, 0), auto=False)[0]
        planes = cv2.cvtColor(resize(picture, self._shape), cv2.COLOR_BGR2YUV_I420)
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        self._first = seconds if self._first is None else self._first
        self._last_tick = max(round((seconds - self._first) / TICK), self._last_tick + 1)
        frame.pts, frame.time_base = self._last_tick, TICK
        self._encode(frame)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        try:
            for packet in self._stream.encode(frame):
                packet.duration = self._step
                self._container.mux(packet)
            if frame is None:
                self._container.close()
            self._file.flush()
        except (av.FFmpegError, OSError) as error:
            raise UserError(f"cannot write {self._file.name}: {error.strerror}") from error

    def close(self) -> None:
        self._encode(None)
