"""The slurmd that runs on this node, and the slurm.conf that it reads."""

from __future__ import annotations

import os
import re

from gpuleash.node import proc, programs

CONFIGLESS = "/run/slurm/conf/slurm.conf"
# From 23.11 a reconfigure runs slurmd anew by its real path, which on Debian is slurmd-wlm.
ROOTS_SLURMD = re.compile(r"Name:\tslurmd(-wlm)?\n.*\nUid:\t0\t0\t", re.DOTALL)


def pid() -> int | None:
    pids = sorted(int(name) for name in os.listdir("/proc") if name.isdigit())
    return next((each for each in pids if ROOTS_SLURMD.match(_text(each, "status"))), None)


class Caller:
    """The slurmd that started this Prolog or Epilog, perhaps through a site's own script."""

    def __init__(self) -> None:
        self._looked_at = 0.0

    def is_stopping(self) -> bool:
        """Returns whether it has closed its port, as it does first at SIGTERM. It looks at most once a second."""
        from gpuleash.node import sockets

        if proc.now() < self._looked_at + 1:
            return False
        self._looked_at, process = proc.now(), proc.process(os.getppid())
        while process and not ROOTS_SLURMD.match(_text(process.pid, "status")):
            process = proc.process(process.ppid)
        if process is None or (held := sockets.held_by(process.pid)) is None:
            return False
        return held.isdisjoint(sockets.listening_on_tcp(process.pid))


def given_conf(slurmd: int | None) -> str:
    """The slurm.conf that its options or its environment name, or "" if it has the built-in one."""
    if slurmd is None:
        return ""
    command = _text(slurmd, "cmdline")
    if "\0--conf-server" in command:
        return CONFIGLESS
    named = re.search(r"\0-[bcDsv]*f\0?(/[^\0]*)", command)
    named = named or re.search(r"\0SLURM_CONF=(/[^\0]*)", "\0" + _text(slurmd, "environ"))
    return named[1] if named else ""


def built_in_conf() -> str | None:
    """A Slurm that was built from source keeps slurm.conf under its own prefix."""
    if not (command := programs.find("scontrol")):
        return None
    top = os.path.dirname(os.path.dirname(os.path.realpath(command)))
    return next(filter(os.path.isfile, (f"{top}/etc/slurm.conf", f"{top}/etc/slurm/slurm.conf")), None)


def _text(process: int, name: str) -> str:
    try:
        return os.fsdecode(proc.read(f"/proc/{process}/{name}", whole=True) or b"")
    except OSError:
        return ""
