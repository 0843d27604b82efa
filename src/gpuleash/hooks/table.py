"""Why a sweep runs. The rule is the same at every moment. This table has all that differs between them."""

from __future__ import annotations

from gpuleash.model import NEVER, Frozen, Process

# Whose processes it looks at.
ITS_STEP = "its step's"
UNSETTLED = "those of ended steps, unless their job runs on and they have been swept"
ENDED = "those of all ended steps"
EVERY_STEP = "those of running steps too"

# Which leftovers its caller waits for. The sweep then goes on in the background.
NOTHING = "none"
ON_ITS_GPUS = "those that pin memory on the GPUs of its job or step"
PINNING = "those that pin memory"
PINNING_OR_DUE = "those that finished jobs left pinning memory, and for a moment those that are about to go"
EVERYTHING = "all"


class Kind(Frozen):
    name: str  # As in the log.
    seeks: str
    waits_for: str = NOTHING
    strangers: bool = False  # It also looks at ordinary users' processes that have no mark.
    daemons: bool = False  # And at system accounts'.
    asks_after: float = NEVER  # It asks the controller about a holder's job that has had no step for this long.
    audits_records: bool = False  # And about every job that has records and no step.
    ends: bool = True
    drains: bool = False
    resumes: bool = False  # It lifts drains, and sets the gauges.
    tells: bool = False  # Its stdout is the step's stderr.
    forewarns: bool = False  # It says what will go with the job, if that cannot be said when it happens.
    closes_step: bool = False  # The step is over, and the GPU holders that it finds are the step's.
    closes_tasks: bool = False  # The same for the tasks that have failed.
    closes_job: bool = False
    opens_job: bool = False
    precedes_work: bool = False  # A job or a step waits to start.
    after_sigkill: bool = False  # Slurm has sent the step SIGKILL.
    watches_ranks: bool = False
    seconds: float = NEVER  # How long it may go on ending processes.


PROLOG = Kind(
    name="prolog", seeks=UNSETTLED, waits_for=ON_ITS_GPUS, strangers=True, asks_after=0, drains=True, opens_job=True,
    precedes_work=True,
)  # fmt: skip
EPILOG = Kind(
    name="epilog", seeks=UNSETTLED, waits_for=PINNING_OR_DUE, strangers=True, asks_after=10, drains=True,
    closes_job=True,
)  # fmt: skip
BEFORE_STEP = Kind(
    name="before-step", seeks=UNSETTLED, waits_for=ON_ITS_GPUS, strangers=True, tells=True, precedes_work=True
)
AFTER_TASK = Kind(name="after-task", seeks=ITS_STEP, tells=True, closes_tasks=True)
AFTER_STEP = Kind(name="after-step", seeks=ITS_STEP, waits_for=PINNING, tells=True, forewarns=True, closes_step=True)
AFTER_BATCH = Kind(name="after-batch", seeks=ITS_STEP, ends=False, tells=True, forewarns=True, closes_step=True)
STEP_KILLED = Kind(name="step-killed", seeks=ITS_STEP, tells=True, after_sigkill=True)
DEAD_RANK = Kind(name="dead-rank", seeks=ITS_STEP, tells=True, watches_ranks=True)
SETTINGS = Kind(name="settings", seeks=NOTHING, ends=False)  # The shim only wants the settings read.
REAP = Kind(name="reap", seeks=ENDED, waits_for=EVERYTHING, strangers=True, asks_after=0, audits_records=True)
REAP_ORPHANS = REAP.but(seeks=EVERY_STEP)
# slurmd kills its HealthCheckProgram after 60 s. The next run goes on where this one stopped.
HEALTH = REAP.but(name="health", seeks=EVERY_STEP, daemons=True, drains=True, resumes=True, seconds=35.0)
STATUS = Kind(name="status", seeks=EVERY_STEP, strangers=True, daemons=True, asks_after=0, ends=False)
RUN = Kind(name="run", seeks=NOTHING, waits_for=EVERYTHING)  # `gpuleash run` finds its own leftovers.

# By script and SLURM_SCRIPT_CONTEXT.
OF_SCRIPT = {
    "prolog": {"prolog_slurmd": PROLOG, **{f"gpuleash:{kind.name}": kind for kind in (BEFORE_STEP, SETTINGS)}},
    "epilog": {
        "epilog_slurmd": EPILOG,
        **{f"gpuleash:{kind.name}": kind for kind in (AFTER_TASK, AFTER_STEP, AFTER_BATCH, STEP_KILLED, DEAD_RANK)},
    },
}


class Moment(Frozen):
    kind: Kind
    time: float = 0.0
    node: str = ""
    cluster: str | None = None
    job: int | None = None  # The job that begins or ends.
    gpus: str | None = None  # Those that Slurm gave it.
    step: int | None = None
    tasks: frozenset[int] = frozenset()  # Those that have just failed.
    limit: float = NEVER  # How long the shim waits. After SIGKILL, how long Slurm can wait without draining.

    # For a command.
    only_job: int | None = None
    only_uid: int | None = None  # Without root: the caller.
    orphans_of: tuple[int, int | None] | None = None  # The uid and job whose orphans the user wants ended.
    dry_run: bool = False

    @property
    def writes(self) -> bool:
        return self.only_uid is None and not self.dry_run

    def judges(self, process: Process) -> bool:
        """Whether the owner of the process's mark is what has just ended."""
        if process.step_id != self.step:
            return False
        return self.kind.closes_step or (self.kind.closes_tasks and process.task in self.tasks)
