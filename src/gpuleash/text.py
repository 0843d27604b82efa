"""Wording shared by everything that people read."""

from __future__ import annotations


def decode(raw: bytes) -> str:
    """Users' bytes as text that any log or terminal can encode."""
    return raw.decode("utf-8", "backslashreplace")


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so it cannot move a cursor or forge a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def processes(count: int) -> str:
    return "1 process" if count == 1 else f"{count} processes"
