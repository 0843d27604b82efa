"""Slurm's hostlists, such as `gpu[08-10,12],rack[1-2]-n[1-4]`. Hooks match them, so this does without the re module."""

from __future__ import annotations

MOST_DIGITS = 18
ADVICE = "Give names or ranges as in slurm.conf, such as gpu[01-16],login1"


def contains(hostlist: str, node: str) -> bool:
    """No range is expanded. Raises ValueError for a malformed list, whatever the node."""
    found, empty = False, True
    reached = {0}  # The lengths of those starts of `node` that the current name matches so far.
    for index, piece in enumerate(f"{hostlist},".split("[")):
        if index:
            spans, closed, piece = piece.partition("]")
            if not closed:
                raise ValueError(f"a [ is not closed. {ADVICE}")
            reached, empty = _past_a_number(node, reached, [_span(span) for span in spans.split(",")]), False
        for position, text in enumerate(piece.split(",")):
            if position:
                found, reached, empty = found or len(node) in reached, {0}, True
            text = text.strip() if empty else text.rstrip()
            if not all(char.isalnum() or char in "-_.+" for char in text):
                raise ValueError(f"'{text[:60]}' is not part of a node's name. {ADVICE}")
            reached, empty = {at + len(text) for at in reached if node.startswith(text, at)}, empty and not text
    return found


def _span(text: str) -> tuple[range, int]:
    """The numbers, and the width to which they are padded with zeros."""
    first, dash, last = (part.strip() for part in text.partition("-"))
    last = last if dash else first
    if not all(_is_number(end) for end in (first, last)) or int(first) > int(last):
        raise ValueError(f"[{text[:60]}] is not a range. {ADVICE}")
    return range(int(first), int(last) + 1), len(first)


def _past_a_number(node: str, starts: set[int], spans: list[tuple[range, int]]) -> set[int]:
    return {
        end
        for start in starts
        for end in range(start + 1, len(node) + 1)
        if _is_number(digits := node[start:end])
        and any(int(digits) in numbers and digits == f"{int(digits):0{width}}" for numbers, width in spans)
    }


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= MOST_DIGITS
