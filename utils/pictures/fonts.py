"""Legible class names in any script, from the fonts that are installed. Nothing is downloaded."""

import contextlib
from functools import cache


@cache
def legible(text: str) -> tuple[str, str]:
    """The text and a font file that has all its characters; failing that, the text in Latin letters."""
    from matplotlib import font_manager, ft2font

    default = str(font_manager.findfont("DejaVu Sans"))
    installed = sorted(font_manager.fontManager.ttflist, key=lambda font: (font.style != "normal", font.weight != 400))
    for path in [default, *(font.fname for font in installed if "Last Resort" not in font.name)]:
        with contextlib.suppress(OSError, RuntimeError):
            font = ft2font.FT2Font(path)
            if font.scalable and all(font.get_char_index(ord(character)) for character in text):
                return text, path
    from anyascii import anyascii

    return anyascii(text), default
