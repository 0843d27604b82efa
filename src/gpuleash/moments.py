"""Why a sweep runs. The kill rule is the same at every moment: they differ in whose leftovers they attend to."""

from __future__ import annotations

PROLOG, EPILOG = "prolog", "epilog"
BEFORE_STEP, AFTER_STEP, AFTER_TASK, STEP_KILLED = "before-step", "after-step", "after-task", "step-killed"
AFTER_BATCH = "after-batch"  # It ends nothing. It is the last chance to write to the job's output.
HEALTH, REAP, STATUS = "health", "reap", "status"

OF_ONE_STEP = (AFTER_STEP, AFTER_TASK, AFTER_BATCH, STEP_KILLED)
MAY_ASK_ABOUT_JOBS = (PROLOG, HEALTH, REAP, STATUS)
MAY_DRAIN = (PROLOG, EPILOG, HEALTH)
COMMANDS = (HEALTH, REAP, STATUS)


class Moment:
    def __init__(self, name: str, **facts: object) -> None:
        self.name = name
        vars(self).update(facts)

    node = ""
    cluster: str | None = None
    job: int | None = None  # The job that begins or ends, or the only one to reap.
    gpus = ""  # The Prolog's SLURM_JOB_GPUS.
    dry_run = False
    only_uid: int | None = None  # Without root: the caller, whose processes alone are looked at.

    # What the shim says.
    step: int | None = None
    task: int | None = None
    gentle = False
    time = 0.0
    limit = 0.0  # How long the shim waits. For STEP_KILLED, how long Slurm can wait without draining.
