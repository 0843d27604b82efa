"""The one line on a step's stderr. The shim passes a hook's stdout on to it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from gpuleash.node.claims import Claims
from gpuleash.node.gpus import label
from gpuleash.rule.decide import Verdict
from gpuleash.text import processes

TOLD = "told"
HOW_TO_KEEP = "To keep them until the job ends, use --gpuleash=job."


def tell(verdicts: Sequence[Verdict], claims: Claims, task: int | None, seconds_left: float | None = None) -> None:
    """With `seconds_left`, they are not all gone, and the step cannot wait for them."""
    verdicts = [verdict for verdict in verdicts if claims.take(verdict.process.key, TOLD)]
    if not verdicts or not (step := verdicts[0].step):
        return
    count, name = processes(len(verdicts)), f"step {step.job}.{step.name}"
    devices = frozenset().union(*(verdict.process.devices for verdict in verdicts))
    where = f" ({label(devices)})" if devices else ""
    if verdicts[0].reason == "hidden-task":
        line = (
            f"ended {count} of {name} that Slurm's signals could not reach{where}. "
            "Slurm cannot see a process with a space in its name: rename the script."
        )
    elif verdicts[0].reason == "task-crashed":
        line = (
            f"ended {count} that task {task} on {step.node} of {name} left behind when it failed{where}. {HOW_TO_KEEP}"
        )
    elif seconds_left is None:
        line = f"ended {count} that {name} left behind{where}. {HOW_TO_KEEP}"
    else:
        line = (
            f"{count} that {name} left behind{where} will be ended, "
            f"after up to {max(1, round(seconds_left))} s more to finish. {HOW_TO_KEEP}"
        )
    _say(line)


def warn_of_job_end(verdicts: Sequence[Verdict], grace: float) -> None:
    """A batch script's leftovers are ended by the Epilog, when the job's output is closed."""
    if holders := [v for v in verdicts if v.reason == "kept-for-job" and v.process.devices]:
        devices = frozenset().union(*(verdict.process.devices for verdict in holders))
        _say(
            f"{processes(len(holders))} that the script of job {holders[0].job} left behind ({label(devices)}) "
            f"will be ended with the job, after up to {grace:g} s to finish. For longer, make the script wait for them."
        )


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # The step may be gone.
        os.write(1, f"gpuleash: {line}\n".encode())
