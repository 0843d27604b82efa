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


def job_id(typed: str) -> int:
    if not (typed.isascii() and typed.strip().isdigit() and 0 < int(typed) < 1 << 32):
        hint = ". An array task's own id is what `squeue -o %A` shows" * ("_" in typed)
        raise ValueError(f"'{printable(typed)}' is not a job id, such as 41{hint}")
    return int(typed)
