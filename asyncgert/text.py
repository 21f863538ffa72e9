"""Small pieces of the text that people read."""

import re
from collections.abc import Callable, Iterable

# What is invisible but belongs to a symbol: the joiners inside an emoji or a Persian word, and a flag's tags.
_JOINING = re.compile(
    r"((?<=[^\0-\xff])[\u200c\u200d](?=[^\0-\xff])|(?<=\U0001f3f4)[\U000e0020-\U000e007f]{1,8})"
)


def printable(text: str) -> str:
    """Spell out control characters, which would break a line or drive a terminal."""
    if text.isprintable():
        return text
    pieces = _JOINING.split(text)
    pieces[::2] = [
        "".join(char if char.isprintable() else repr(char)[1:-1] for char in piece) for piece in pieces[::2]
    ]
    return "".join(pieces)


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def columns(
    rows: Iterable[Iterable[object]], figures: int = 0, width: Callable[[str], int] = len
) -> list[str]:
    """The lines of a table. The last `figures` columns are aligned to the right."""
    lines = [[printable(str(cell)) for cell in row] for row in rows]
    for index, column in enumerate(zip(*lines, strict=True)):
        widest = max(map(width, column))
        for line, cell in zip(lines, column, strict=True):
            gap = " " * (widest - width(cell))
            line[index] = cell + gap if index < len(line) - figures else gap + cell
    return ["  ".join(line).rstrip() for line in lines]
