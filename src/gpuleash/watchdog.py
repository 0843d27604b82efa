"""Nothing can hang a hook: the work runs in a child, and this process does nothing but keep its deadline."""

from __future__ import annotations

import os
import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Allow = Callable[[float], None]  # Sets the deadline to so many seconds from now.

FIRST_SECONDS = 20.0  # To read the settings and the records, and to scan once.
EXIT_SECONDS = 0.5  # A thread that is stuck in the kernel keeps a finished child from exiting.
SIGKILL = 9  # The signal module imports enum, which a clean hook cannot afford.


def run(work: Callable[[Allow], int]) -> int | None:
    """Return what `work` returns, or None if it crashed or passed its deadline."""
    messages, to_parent = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.close(messages)
            code = work(lambda seconds: _say(to_parent, f"allow {seconds}"))
            _say(to_parent, f"exit {code}")
        finally:
            os._exit(0)
    os.close(to_parent)
    result, deadline = None, time.monotonic() + FIRST_SECONDS
    try:
        while select.select([messages], [], [], max(0, deadline - time.monotonic()))[0]:
            if not (lines := os.read(messages, 4096).splitlines()):
                os.waitpid(child, 0)
                child = 0
                break
            kind, value = lines[-1].split()
            result = int(value) if kind == b"exit" else None
            deadline = time.monotonic() + (EXIT_SECONDS if kind == b"exit" else float(value))
    except ChildProcessError:  # The caller ignores SIGCHLD, so the kernel has reaped it.
        child = 0
    finally:
        os.close(messages)
        if child:
            os.kill(child, SIGKILL)  # An unreaped child keeps its pid.
    return result


def _say(fd: int, message: str) -> None:
    try:  # noqa: SIM105  (contextlib is too slow to import for a clean hook)
        os.write(fd, f"{message}\n".encode())
    except BrokenPipeError:
        pass
