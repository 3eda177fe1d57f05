"""Text and tables in Graphviz's HTML, and the colours of all figures."""

import html
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import matplotlib
from PIL import ImageFont

FONT = "DejaVu Sans"
FONT_FOLDER = Path(matplotlib.get_data_path(), "fonts", "ttf")

INK, GREY, RULE, PAPER = "#1b1f24", "#59636e", "#c3cad2", "#f6f8fa"
GREEN, BLUE, PALE_BLUE, RED = "#14863d", "#1558b0", "#eaf1fb", "#cf222e"


def printable(words: str) -> str:
    """Put spaces for what XML cannot hold, such as control characters and the undecodable bytes of a file's name."""
    return re.sub(r"[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]", " ", words)


def text(words: str, size: float = 12, colour: str = INK, bold: bool = False) -> str:
    """Give markup that shows `words` as typed."""
    # Graphviz expands \N and its kin even in HTML labels.
    shown = html.escape(printable(words) or " ").replace("\\", "\\\\")
    return f'<FONT POINT-SIZE="{size}" COLOR="{colour}">{f"<B>{shown}</B>" if bold else shown}</FONT>'


def width_of(words: str, size: float, bold: bool = False) -> float:
    """Measure text in points, with room for Graphviz's rounding of each letter."""
    font = _font(bold)
    # The font that stands in for scripts that ours lacks is about one em a letter.
    return 1.06 * size * sum(font.getlength(letter) / font.size if ord(letter) < 0x2E80 else 1.1 for letter in words)


def shorten(words: str, width: float, size: float, bold: bool = False) -> str:
    """Cut text to a width, and mark the cut."""
    if width_of(words, size, bold) <= width:
        return words
    return words[: _fitting(words, width - size * 1.1, size, bold)].rstrip() + "…"


def wrap(words: str, width: float, size: float, bold: bool = False) -> list[str]:
    """Break text into lines, after a space or a dot where there is one."""
    lines = []
    while (end := _fitting(words, width, size, bold)) < len(words):
        end = max(words.rfind(" ", 1, end + 1), words.rfind(".", 1, end)) + 1 or end
        lines.append(words[:end].rstrip())
        words = words[end:]
    return [*lines, words] if words or not lines else lines


def paragraph(
    words: str, width: float, size: float = 12, colour: str = INK, bold: bool = False, align: str = "LEFT"
) -> list[str]:
    """Give the table rows of wrapped text, each `line_height(size)` high."""
    lines = wrap(words, width, size, bold)
    return [cell(text(line, size, colour, bold), width, line_height(size), align) for line in lines]


def line_height(size: float) -> int:
    return round(1.25 * size) + 1


def percent(share: float) -> str:
    """Round a share, but never a small one to nothing."""
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share:.1%}" if 0 < share < 0.0995 else f"{share:.0%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def class_mix(classes: Sequence[tuple[str, float]], width: float, size: float) -> str:
    """List the commonest classes on one line, as many as fit, down to 1%."""
    if not classes:
        return ""
    (name, share), *others = classes
    line = f"{shorten(name, width - width_of(': 100%', size), size)}: {percent(share)}"
    for name, share in others:
        room = width - width_of(f"{line}, : {percent(share)}", size)
        if share < 0.01 or room < min(width_of(name, size), 5 * size):
            break
        line += f", {shorten(name, room, size)}: {percent(share)}"
    return line


def cell(content: str, width: float = 0, height: float = 0, align: str = "LEFT") -> str:
    return f'<TD WIDTH="{width:.0f}" HEIGHT="{height:.0f}" ALIGN="{align}">{content}</TD>'


def beside(*cells: str) -> str:
    """Give one cell that holds these side by side, whatever the other rows of its table hold."""
    return f"<TD>{table([''.join(cells)])}</TD>"


def table(rows: Sequence[str]) -> str:
    body = "".join(f"<TR>{row}</TR>" for row in rows)
    return f'<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0">{body}</TABLE>'


def card(rows: Sequence[str], margin: int, border: str = RULE, fill: str = PAPER) -> str:
    """Frame rows in a box that is `margin` points larger than they are on each side."""
    style = f'BORDER="1" CELLBORDER="0" CELLSPACING="0" CELLPADDING="{margin - 1}" COLOR="{border}" BGCOLOR="{fill}"'
    return f"<TABLE {style}><TR><TD>{table(rows)}</TD></TR></TABLE>"


def _fitting(words: str, width: float, size: float, bold: bool) -> int:
    """Count the letters that fit, and at least one."""
    used = 0.0
    for index, letter in enumerate(words):
        used += width_of(letter, size, bold)
        if used > width and index:
            return index
    return len(words)


@cache
def _font(bold: bool) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT_FOLDER / ("DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"), 100)
