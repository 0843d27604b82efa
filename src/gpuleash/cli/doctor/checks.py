"""Running the checks, all at once and each in a process of its own, so that one that hangs hides no other."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable

from gpuleash.cli.doctor import (
    Finding,
    Findings,
    choices,
    error,
    hooks,
    installed,
    machine,
    plugin,
    schedule,
    timeouts,
    warning,
)
from gpuleash.cli.doctor.node_setup import NodeSetup
from gpuleash.node.child import Child, NoAnswer

SECONDS = 30.0
SETTINGS = "settings"
PLUGIN = "shim"  # Its name in the JSON.

Check = Callable[[NodeSetup], Findings]

CHECKS: dict[str, Check] = {
    "slurm": hooks.slurm,
    "installation": installed.installation,
    "hooks": hooks.hooks,
    "controller": hooks.in_force,
    PLUGIN: plugin.listed,
    "ownership": installed.ownership,
    SETTINGS: choices.the_file,
    "timeouts": timeouts.timeouts,
    "limits": machine.limits,
    "capabilities": machine.capabilities,
    "devices": machine.devices,
    "nvml": machine.nvml,
    "pyslurm": machine.pyslurm,
    "health": schedule.health,
}


def run(prefix: str | None) -> dict[str, list[Finding]]:
    """By the name of the check."""
    deadline = time.monotonic() + SECONDS
    with contextlib.ExitStack() as stack:
        children = {}
        for name, check in CHECKS.items():
            children[name] = stack.enter_context(contextlib.closing(Child(functools.partial(_findings, check))))
            children[name].ask(prefix)
        return {name: _answer(child, deadline) for name, child in children.items()}


def _findings(check: Check, prefix: str | None) -> list[Finding]:
    findings: list[Finding] = []
    try:
        findings.extend(check(NodeSetup(prefix)))
    except OSError as failure:
        unread = f"cannot read {failure.filename or 'a file'}: {failure.strerror}"
        if isinstance(failure, PermissionError) and os.geteuid() != 0:
            findings.append(warning(f"not checked, as this user {unread}", "run doctor as root"))
        else:
            findings.append(error(unread, "mend that file, or the line that names it"))
    return list(dict.fromkeys(findings))


def _answer(child: Child, deadline: float) -> list[Finding]:
    try:
        return [Finding(*fields) for fields in child.answer(deadline - time.monotonic())]
    except TimeoutError:
        return [error(f"the check did not finish in {SECONDS:g} s", "look for a dead mount or directory service")]
    except NoAnswer as failure:
        return [error(f"the check failed: {failure}", "report this as a bug in gpuleash")]
