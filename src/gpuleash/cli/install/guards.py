"""The scripts that slurmd runs. Each stands in front of a Python script, so that a missing Python drains nothing."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

LOCALE = """\
# Slurm sets no locale, so Python uses UTF-8. With this it does the same, and saves the time to load one.
[ -z "${SLURM_SCRIPT_CONTEXT-}" ] || export LC_ALL=C"""
GUARDS = {
    "prolog": """\
#!/bin/sh
# gpuleash's Prolog.
{locale}
{run}
status=$?
# Slurm drains the node when a Prolog fails. Only exit code 3 may do that: a process that outlived SIGKILL
# holds the job's GPU.
[ -z "${{SLURM_SCRIPT_CONTEXT-}}" ] || [ "$status" = 3 ] || status=0
exit "$status"
""",
    "epilog": """\
#!/bin/sh
# gpuleash's Epilog. By hand: SLURM_JOB_ID=41 epilog [--dry-run]
{locale}
{run}
status=$?
# Slurm drains the node when an Epilog fails, and not even a missing interpreter may do that.
[ -z "${{SLURM_SCRIPT_CONTEXT-}}" ] || status=0
exit "$status"
""",
    "health": """\
#!/bin/sh
# `gpuleash health` for Slurm's HealthCheckProgram, which takes no arguments.
exec {run}
""",
}


def text(name: str, python: str, code: Path) -> bytes:
    """slurmd sets no PATH, so every path is whole."""
    run = shlex.join([python, "-IS", f"{code}/{name}.py"])
    return os.fsencode(GUARDS[name].format(run=f'{run} "$@"', locale=LOCALE))
