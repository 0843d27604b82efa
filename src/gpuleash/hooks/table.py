"""Every hook. The rule is the same for each, and this table has all that differs between them."""

from __future__ import annotations

from gpuleash.kill import owner
from gpuleash.model import Hook, Snapshot, Step

NOTHING = "none"

# Which steps' processes it looks at.
NO_STEP = "no step's"
ITS_STEP = "its own step's"
UNSWEPT = "those of ended steps, unless their job runs on and they have been swept"
ENDED = "those of all ended steps"

# Which leftovers its caller waits for. The sweep then goes on in the background.
ON_ITS_GPUS = "those that pin memory on the GPUs of its job or step"
PINNING = "those that pin memory"
PINNING_OR_DUE = "those that finished jobs left pinning memory, and for a moment those that are about to go"
EVERYTHING = "all"

PROLOG = Hook(
    name="prolog",
    looks_at=UNSWEPT,
    waits_for=ON_ITS_GPUS,
    unmarked=True,
    asks_after=0,
    drains=True,
    opens_job=True,
    precedes_work=True,
)
EPILOG = Hook(
    name="epilog",
    looks_at=UNSWEPT,
    waits_for=PINNING_OR_DUE,
    unmarked=True,
    asks_after=10,
    drains=True,
    closes_job=True,
)
BEFORE_STEP = Hook(
    name="before-step", looks_at=UNSWEPT, waits_for=ON_ITS_GPUS, unmarked=True, has_stderr=True, precedes_work=True
)
AFTER_TASK = Hook(name="after-task", looks_at=ITS_STEP, waits_for=NOTHING, has_stderr=True, closes_tasks=True)
AFTER_STEP = Hook(name="after-step", looks_at=ITS_STEP, waits_for=PINNING, has_stderr=True, closes_step=True)
# It only warns the user, since all that a script leaves is the job's.
AFTER_BATCH = Hook(
    name="after-batch", looks_at=ITS_STEP, waits_for=NOTHING, ends=False, has_stderr=True, closes_step=True
)
STEP_KILLED = Hook(name="step-killed", looks_at=ITS_STEP, waits_for=NOTHING, has_stderr=True, after_sigkill=True)
DEAD_RANK = Hook(
    name="dead-rank", looks_at=ITS_STEP, waits_for=NOTHING, has_stderr=True, watches_orphans=True, takes_dead_ranks=True
)
# Beside a job's extern step, for the ranks that pam_slurm_adopt puts there. They have no mark.
ADOPTED_RANK = DEAD_RANK.but(name="adopted-rank", looks_at=NO_STEP, unmarked=True, has_stderr=False)

REAP = Hook(
    name="reap",
    looks_at=ENDED,
    waits_for=EVERYTHING,
    unmarked=True,
    asks_after=0,
    audits_records=True,
    glances_first=True,
)
REAP_ORPHANS = REAP.but(looks_at_tasks=True, daemons=True)
# slurmd kills its HealthCheckProgram after 60 s. The next run goes on where this one stopped.
HEALTH = REAP.but(
    name="health",
    looks_at_tasks=True,
    daemons=True,
    takes_dead_ranks=True,
    drains=True,
    resumes=True,
    seconds=35.0,
    glances_first=False,
)
STATUS = Hook(
    name="status",
    looks_at=ENDED,
    looks_at_tasks=True,
    unmarked=True,
    daemons=True,
    asks_after=0,
    ends=False,
    glances_first=True,
)

# By script and SLURM_SCRIPT_CONTEXT.
OF_SCRIPT = {
    "prolog": {"prolog_slurmd": PROLOG, f"gpuleash:{BEFORE_STEP.name}": BEFORE_STEP},
    "epilog": {
        "epilog_slurmd": EPILOG,
        **{
            f"gpuleash:{hook.name}": hook
            for hook in (AFTER_TASK, AFTER_STEP, AFTER_BATCH, STEP_KILLED, DEAD_RANK, ADOPTED_RANK)
        },
    },
}


def looks_at(step: Step, snapshot: Snapshot) -> bool:
    """Returns whether the hook looks at the step's processes."""
    hook = snapshot.hook
    if hook.looks_at == ITS_STEP and step.id == hook.step:
        return True
    if step.id in snapshot.live or hook.looks_at == NO_STEP:
        return False
    job_is_over = owner.job_ended_at(owner.run_of(step), snapshot) is not None
    if hook.looks_at == ITS_STEP:  # What its job's other steps left matters once the job is ending.
        return step.job == hook.job and (job_is_over or not hook.ends)
    if hook.looks_at == UNSWEPT and not job_is_over:
        return not (step.keep or step.swept) or not snapshot.live_steps(step.job)
    return True
