"""What the leash says to its user."""

from __future__ import annotations

import contextlib
import sys


def say(text: str) -> None:
    """A stderr that is closed or broken is no reason to stop cleaning up."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # The last, in a signal handler that cut into a write.
        if sys.stderr:
            sys.stderr.write(f"gpuleash: {text}\n")
            sys.stderr.flush()
