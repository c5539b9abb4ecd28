"""Fonts for the scripts that matplotlib's own lacks, which it would draw as boxes."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text


def with_fallback_fonts(figure: Figure) -> Figure:
    for text in figure.findobj(Text):
        if not (content := text.get_text()).isascii():
            usual = font_manager.findfont(text.get_fontproperties())
            missing = (character for character in content if not _has(usual, character))
            families = dict.fromkeys(filter(None, map(_family_with, missing)))
            text.set_fontfamily([*text.get_fontfamily(), *families])
    return figure


@lru_cache(maxsize=4096)
def _family_with(character: str) -> str | None:
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        is_regular = font.style == "normal" and font.weight in (400, "normal", "regular")
        # A last-resort font has a box for every character.
        is_real = "lastresort" not in font.name.replace(" ", "").lower()
        if is_regular and is_real and _has(font.fname, character):
            return font.name
    return None


def _has(file: str, character: str) -> bool:
    with suppress(OSError, RuntimeError):  # matplotlib's list of fonts outlives their files.
        return bool(font_manager.get_font(file).get_char_index(ord(character)))
    return False
