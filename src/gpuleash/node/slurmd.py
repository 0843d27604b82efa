"""The slurmd that runs on this node, and the slurm.conf that it reads."""

from __future__ import annotations

import os
import re
from pathlib import Path

from gpuleash.node import programs

CONFIGLESS = "/run/slurm/conf/slurm.conf"
# From 23.11 a reconfigure runs slurmd anew by its real path, which on Debian is slurmd-wlm.
ROOTS_SLURMD = re.compile(r"Name:\tslurmd(-wlm)?\n.*\nUid:\t0\t0\t", re.DOTALL)


def pid() -> int | None:
    pids = sorted(int(name) for name in os.listdir("/proc") if name.isdigit())
    return next((each for each in pids if ROOTS_SLURMD.match(_text(each, "status"))), None)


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
    top = Path(command).resolve().parents[1]
    return next(filter(os.path.isfile, (f"{top}/etc/slurm.conf", f"{top}/etc/slurm/slurm.conf")), None)


def _text(process: int, name: str) -> str:
    try:
        return os.fsdecode(Path(f"/proc/{process}/{name}").read_bytes())
    except OSError:
        return ""
