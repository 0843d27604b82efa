"""`ReapAt=rank` and `parent`: for as long as a step runs, start a sweep whenever one of its orphans has a GPU."""

from __future__ import annotations

import contextlib
import os
import select
from collections.abc import Callable

from gpuleash.model import TASK_BITS, Hook
from gpuleash.node import proc, settings_file
from gpuleash.scan.lookout import Lookout
from gpuleash.settings import SettingsError


def watch(hook: Hook, sweep: Callable[[Hook], object]) -> None:
    lookout = Lookout(proc.adopter(), lambda pid: _is_the_steps(pid, hook), _more_devices(hook))
    closed = select.poll()
    closed.register(1, 0)  # slurmstepd has the other end of stdout.
    while not closed.poll(lookout.pause * 1000):
        if lookout.is_time_to_sweep():
            sweep(hook.but(time=proc.now()))
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    continue


def _more_devices(hook: Hook) -> tuple[str, ...]:
    try:
        return settings_file.load(node=hook.node).devices
    except SettingsError:  # Each sweep says so.
        return ()


def _is_the_steps(pid: int, hook: Hook) -> bool:
    if hook.unmarked:
        return b"/step_extern" in (proc.read(f"/proc/{pid}/cgroup") or b"")
    return (proc.mark_of(pid) or 0) >> TASK_BITS == hook.step
