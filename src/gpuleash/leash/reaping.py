"""`gpuleash reap`, from Python."""

from __future__ import annotations

import json
import subprocess
import sys
import warnings
from typing import Any

from gpuleash.leash.launching import PACKAGE_HOME

# In a process of its own: a sweep forks, sets alarms and loads NVML, none of which belongs in a trainer.
COMMAND = """import sys
sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]
from gpuleash.cli import main
sys.exit(main())"""


def reap(orphans: bool = False) -> list[dict[str, Any]]:
    """End what your finished jobs have left on this machine's GPUs, and return once it has gone.

    With `orphans`, it does as `gpuleash reap --orphans`. It returns a dict for each process that it ended, with the
    fields of `gpuleash reap --json`, such as `pid`, `command`, `job` and `gpus`. It prints nothing. If it cannot look,
    it gives a RuntimeWarning and returns an empty list, since that is no reason to stop a run.
    """
    command = [sys.executable, "-c", COMMAND, PACKAGE_HOME, "reap", "--json", *["--orphans"] * bool(orphans)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if not done.stdout:
        warnings.warn(done.stderr.strip() or "gpuleash: reap was killed", RuntimeWarning, stacklevel=2)
        return []
    return [each for each in json.loads(done.stdout)["processes"] if each["outcome"] == "ended"]
