"""Keeping users' names as text wherever they are shown."""


def printable(text: str) -> str:
    """Spell out control characters, which would break a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
