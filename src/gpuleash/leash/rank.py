"""A rank dies with its launcher."""

from __future__ import annotations

import os
import signal

from gpuleash.leash import origin, timing
from gpuleash.leash.tie import give_up, tie
from gpuleash.node import proc

ADOPTERS = ("systemd", "init", "tini", "docker-init", "dumb-init")
TORCHRUN = "TORCHELASTIC_RUN_ID"

_NOHUP_AT_IMPORT = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # A framework may install a handler later.


def tie_to_launcher(grace: float = 0) -> bool:
    """Get this process SIGKILLed `grace` seconds after the one that started it ends.

    Returns False, and does nothing, under nohup or where the launcher is outside this PID namespace.
    If the launcher is known to have ended already, this process exits with status 1.
    """
    grace = timing.seconds("grace", grace)
    if _NOHUP_AT_IMPORT or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN or os.getppid() == 0:
        return False
    launcher = origin.starter() or origin.PARENT_AT_IMPORT
    if TORCHRUN in os.environ and _is_adopter(launcher):
        give_up("the torchrun that started it has already ended")
    tie(launcher, "launcher", grace)
    return True


def _is_adopter(pid: int) -> bool:
    """Nothing records who an orphan's parent was. But an init is no torchrun, unless torchrun started that too."""
    try:
        parent = proc.process(pid)
    except PermissionError:
        return False
    if parent is None or parent.name not in ADOPTERS:
        return False
    try:
        return f"{TORCHRUN}=".encode() not in (proc.read(f"/proc/{pid}/environ", whole=True) or b"")
    except PermissionError:
        return True
