"""Small pieces of the text that people read."""

from collections.abc import Callable, Iterable


def printable(text: str) -> str:
    """Spell out control characters, which would break a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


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
