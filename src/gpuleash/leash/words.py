"""What the leash says to its user."""

from __future__ import annotations

import contextlib
import math
import sys


def say(text: str) -> None:
    """A stderr that is closed or broken is no reason to stop cleaning up."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # The last, in a signal handler that cut into a write.
        if sys.stderr:
            sys.stderr.write(f"gpuleash: {text}\n")
            sys.stderr.flush()


def seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number of seconds, 0 or more, not {value!r}")
    return float(value)
