"""Reading and writing images. In memory an image is BGR bytes (H, W, 3), upright."""

import contextlib
import io
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image, TiffImagePlugin

from asymyolo.utils import limits
from asymyolo.utils.errors import UserError, first_line, optional_module
from asymyolo.utils.io.output_folder import OutputFolder
from asymyolo.utils.io.pixel_depth import to_bytes

IMAGE_SUFFIXES = (
    *(".bmp", ".dng", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp", ".pfm"),
    *(".avif", ".heic", ".heif", ".jfif", ".jpe", ".jp2", ".pgm", ".ppm"),
)
UNSUPPORTED_SUFFIXES = (".jxl", ".psd", ".svg")  # named, not read
PICTURES = IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES
VIDEO_SUFFIXES = (".asf", ".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv")
USUAL_FPS = 30.0  # for still images in a row, and a video or stream that states no believable rate
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")  # by content, since downloads are often misnamed
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_ORIENTATION_TAG = 0x0112
_TURN = Image.Transpose
_UPRIGHT = {
    2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM, 5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_90,
}  # fmt: skip

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # IMAGE_PIXELS is the limit here


class ImageError(UserError):
    """One image cannot be read. Callers with many images name it and go on."""


@contextlib.contextmanager
def _reading(path: str | Path, size: int | None = None) -> Iterator[None]:
    """Checks a file, and turns whatever goes wrong with it into an ImageError."""
    try:
        if str(path).lower().endswith(UNSUPPORTED_SUFFIXES):
            raise OSError("this format is not supported; save it as JPEG or PNG")
        if (size := os.path.getsize(path) if size is None else size) == 0:
            raise OSError("the file is empty")
        limits.require_within(size, limits.IMAGE_BYTES, "bytes")
        yield
    except Image.UnidentifiedImageError as error:
        raise ImageError(f"{path}: not an image in a supported format") from error
    except Image.DecompressionBombError as error:
        raise ImageError(f"{path}: its pixels are past the limit of {limits.IMAGE_PIXELS:,}") from error
    except (OSError, SyntaxError, ValueError, UserError) as error:
        raise ImageError(f"{path}: {getattr(error, 'strerror', None) or first_line(error)}") from None


def _open_less_common(file: str | Path | BinaryIO) -> Image.Image:
    """AVIF and JPEG 2000, whose plugins take time to import, and HEIC, which needs an extra."""
    with contextlib.suppress(Image.UnidentifiedImageError):
        return Image.open(file, formats=("AVIF", "JPEG2000"))
    with open(file, "rb") if isinstance(file, str | Path) else contextlib.nullcontext(file) as stream:
        stream.seek(0)
        if stream.read(12)[8:] not in _HEIF_BRANDS:
            raise Image.UnidentifiedImageError
    optional_module("pillow_heif", "a HEIC image", extra="heic").register_heif_opener()
    return Image.open(file, formats=("HEIF",))


def has_image_content(path: str) -> bool:
    """Return whether a file of any name starts as an image does."""
    with contextlib.suppress(OSError, UserError, Image.DecompressionBombError), _open(path):
        return True
    return False


def _open(file: str | Path | BinaryIO) -> Image.Image:
    try:
        image: Image.Image = Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        image = _open_less_common(file)
    limits.require_within(image.width * image.height, limits.IMAGE_PIXELS, "pixels")
    return image


def _orientation(image: Image.Image) -> int:
    """What is left to us to turn: Pillow's TIFF reader turns images itself."""
    if image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info):
        return 1  # asking a PNG that shows no EXIF in its header would decode all of it
    orientation: int = image.getexif().get(_ORIENTATION_TAG, 1)
    return orientation


def _upright_shape(image: Image.Image) -> tuple[int, int]:
    return (image.width, image.height) if _orientation(image) in (5, 6, 7, 8) else (image.height, image.width)


def from_pillow(image: Image.Image) -> np.ndarray:
    if (turn := _UPRIGHT.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these to 255 instead of scaling them
        return cv2.cvtColor(to_bytes(np.asarray(image)), cv2.COLOR_GRAY2BGR)
    if image.mode != "RGB":
        image = image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")
    return np.frombuffer(image.tobytes("raw", "BGR"), np.uint8).reshape(image.height, image.width, 3)


def is_deep(image: Image.Image) -> bool:
    """Whether an image that has not been read yet has colours of 16 bits, of which Pillow would keep the upper 8."""
    return image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))


def _read_deep_colour(content: bytes) -> np.ndarray:
    """Through OpenCV, which turns it upright and drops its alpha."""
    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if values is None:
        raise OSError("the file is damaged, or its kind of pixels is not supported")
    return to_bytes(values)


def _read_float_colour(content: bytes) -> np.ndarray:
    """A TIFF or PFM whose colours are floats, which Pillow does not open. Its size is checked first all the same."""
    with io.BytesIO(content) as file:
        header = file.read(64)
        if sides := re.match(rb"PF\s+(\d+)\s+(\d+)", header):
            pixels = int(sides[1]) * int(sides[2])
        elif header.startswith((b"II*\0", b"MM\0*")):
            tags = TiffImagePlugin.ImageFileDirectory_v2(header[:8])
            file.seek(tags.next)
            tags.load(file)
            pixels = tags.get(TiffImagePlugin.IMAGEWIDTH, 0) * tags.get(TiffImagePlugin.IMAGELENGTH, 0)
        else:
            raise Image.UnidentifiedImageError
    limits.require_within(pixels, limits.IMAGE_PIXELS, "pixels")
    return _read_deep_colour(content)


def _read_unended_jpeg(content: bytes) -> np.ndarray:
    """A JPEG that lacks only its end marker decodes alike whatever follows it. One that lacks pixels does not."""
    content = content.removesuffix(b"\xff")
    first, second = (
        from_pillow(_open(io.BytesIO(content + filler * 64 + _ENDINGS["JPEG"]))) for filler in (b"\0", b"Z")
    )
    # The filler is skipped where the cut falls between two parts. After a restart marker the rest is then flat grey,
    # and after a scan that is not a progressive file's last, its header shows coefficients or bits still to come.
    header = content[content.rfind(b"\xff\xda") + 2 :]
    last_coefficient, bits = header[int.from_bytes(header[:2]) - 2 :][:2].ljust(2, b"\0")
    has_grey_end = b"\xff\xdd\0\4" in content and any((first[y, x] == 128).all() for y in (0, -1) for x in (0, -1))
    if not np.array_equal(first, second) or has_grey_end or last_coefficient != 63 or bits & 0x0F:
        raise OSError("the file is truncated")
    return first


def _decode(source: str | Path | bytes, at_least: int | None) -> np.ndarray:
    def content() -> bytes:
        return source if isinstance(source, bytes) else Path(source).read_bytes()

    try:
        image = _open(io.BytesIO(source) if isinstance(source, bytes) else source)
    except Image.UnidentifiedImageError:
        return _read_float_colour(content())
    with image:
        if is_deep(image):
            return _read_deep_colour(content())
        if at_least:
            width, height = (max(1, side * at_least // max(image.size)) for side in image.size)
            image.draft(None, (width, height))
        try:
            return from_pillow(image)
        except OSError as error:
            if image.format not in ("JPEG", "MPO") or "truncated" not in str(error):
                raise
    return _read_unended_jpeg(content())


def read_image(path: str | Path, at_least: int | None = None) -> np.ndarray:
    """The image, read-only. A JPEG may be decoded smaller, for speed, while its long side stays `at_least`."""
    with _reading(path):
        return _decode(path, at_least)


def decode_image(content: bytes) -> np.ndarray:
    """As `read_image`, from a file's content."""
    with _reading("the image's bytes", len(content)):
        return _decode(content, None)


def probe_image(path: str | Path) -> tuple[int, int]:
    """The upright height and width. The image is decoded only if its last bytes do not show it to be whole."""
    with _reading(path):
        with contextlib.suppress(Image.UnidentifiedImageError), open(path, "rb") as file:
            image = _open(file)
            shape = _upright_shape(image)
            file.seek(max(0, os.fstat(file.fileno()).st_size - 8))
            if image.format in _ENDINGS and file.read().endswith(_ENDINGS[image.format]):
                return shape
        height, width = _decode(path, None).shape[:2]
        return height, width


def encode_image(name: str, image: np.ndarray) -> memoryview:
    """The content of a file of this name: in the format of its suffix, or JPEG if OpenCV cannot write that."""
    suffix = Path(name).suffix.lower()
    suffix = suffix if suffix in (".bmp", ".png", ".tif", ".tiff", ".webp") else ".jpg"
    encoded, content = cv2.imencode(suffix, image)
    if not encoded:
        raise ImageError(f"{name}: cannot encode an image of {image.shape[1]}x{image.shape[0]} as {suffix}")
    return content.data


def save_image(folder: OutputFolder, name: str, image: np.ndarray) -> None:
    folder.write(name, encode_image(name, image))
