"""Everything that the rule may use, as frozen records. Times are seconds since boot, as in /proc/PID/stat."""

from __future__ import annotations

import os

TYPE_CHECKING = False  # Importing typing or dataclasses would double the cost of a clean hook.
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any, TypeVar

    from typing_extensions import dataclass_transform

    Self = TypeVar("Self", bound="Frozen")
else:

    def dataclass_transform(**options):
        return lambda cls: cls


Key = tuple[int, int]  # Pid and start time: a process's identity.

LONG_AGO, NEVER = float("-inf"), float("inf")
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
TASK_BITS = 16  # The low bits of a mark. The rest is the step's id: see spank_gpuleash/gpuleash.h.
STEP_NAMES = {0xFFFFFFFB: "batch", 0xFFFFFFFA: "interactive"}
NOBODY_UIDS = (65534, 65535, 4294967294, 4294967295)
DYNAMIC_USERS = range(61184, 65520)  # systemd's DynamicUser=
COMMAND_RUNS = NEVER  # In place of the time at which the command of `gpuleash run` ended.
UNKNOWN_GPUS = "?"  # In place of Slurm's indexes.
UNKNOWN_PID = 0  # In place of a client's.

# What the rule decides to do with a process. The log gives it as `action`.
END, SPARE, REPORT, CANNOT_SEE = "end", "spare", "report", "cannot-see"

# What says whose a process is. The log gives the number, as `row`.
EXEMPT, DESCENT, MARK, ENVIRONMENT, NO_EVIDENCE = 1, 2, 3, 4, 5

# What the history can note of a process. These are part of file names under /run.
SEEN = "seen"  # It was found to be a leftover.
IN_USE, NO_LONGER_IN_USE = "shared", "unshared"
CLAIMED = "claimed"  # Another user's job has been given a GPU that it pins. The note names that job.
GRACE_BEGAN = "grace"  # Its grace had been put off while its job ran.
WORKED = "worked"
TERM, KILL = "term", "kill"  # gpuleash sent it that signal.
TERM_ABOVE = "relayed"  # gpuleash sent SIGTERM to a process above it, which may pass that on.
TRESPASS = "trespass"  # Its running job was found on a GPU that it was not given.


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Frozen:
    """A record whose fields are the names that its class annotates."""

    _fields = frozenset[str]()

    def __init_subclass__(cls) -> None:
        cls._fields = frozenset(cls.__annotations__)

    def __init__(self, **fields: object) -> None:
        if not self._fields.issuperset(fields):
            raise TypeError(f"a {type(self).__name__} has no field {min(fields.keys() - self._fields)}")
        self.__dict__.update(fields)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is frozen")

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return False
        if self.__dict__.keys() == other.__dict__.keys():
            return self.__dict__ == other.__dict__
        return all(getattr(self, name) == getattr(other, name) for name in self._fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(**{self.__dict__})"

    def but(self: Self, **changes: object) -> Self:
        return type(self)(**{**self.__dict__, **changes})


# What the admin has chosen

CHOICES = {  # The gentlest comes last.
    "mode": ["enforce", "warn", "audit", "off"],
    "reap_at": ["parent", "rank", "step", "job"],
    "scope": ["all", "gpu"],
    "unowned": ["reap", "adopt", "report"],
}


class Settings(Frozen):
    """The defaults. docs/settings.md explains each."""

    mode: str = "enforce"
    reap_at: str = "step"
    scope: str = "gpu"
    unowned: str = "report"
    exempt_users: tuple[str, ...] = ()
    exempt_programs: tuple[str, ...] = ()
    grace_seconds: float = 30.0
    kill_wait_seconds: float = 60.0
    drain: bool = True
    devices: tuple[str, ...] = ()
    log_file: str = "/var/log/gpuleash.jsonl"
    metrics_file: str = ""
    partitions: Mapping[str, Settings] = {}
    hostlists: tuple[str, ...] = ()  # Those of the NodeName lines, for `doctor` to check.

    @property
    def is_off(self) -> bool:
        return all(each.mode == "off" for each in (self, *self.partitions.values()))

    def of_partition(self, name: str | None) -> Settings:
        """A job that was submitted to `a,b` gets only what both allow, and one with no name what all allow."""
        if not self.partitions:
            return self
        if name:
            rivals = [self.partitions.get(each, self) for each in name.split(",")]
        else:
            rivals = [self, *self.partitions.values()]
        if len(rivals) == 1:
            return rivals[0]
        fields = self._fields - {"partitions", "hostlists"}
        return Settings(**gentlest([{field: getattr(each, field) for field in fields} for each in rivals]))


def gentlest(rivals: list[dict[str, Any]]) -> dict[str, Any]:
    """Of each setting that any of them has, the value that does least."""
    blend: dict[str, Any] = {}
    for field in {field for rival in rivals for field in rival}:
        values = [rival[field] for rival in rivals if field in rival]
        if field in CHOICES:
            blend[field] = max(values, key=CHOICES[field].index)
        elif field == "drain":
            blend[field] = all(values)
        elif field.endswith("_seconds"):
            blend[field] = max(values)
        elif field.startswith("exempt_"):
            blend[field] = tuple(dict.fromkeys(entry for entries in values for entry in entries))
        else:  # It is for the whole node, so they agree.
            blend[field] = values[0]
    return blend


# Why gpuleash is looking


class Request(Frozen):
    """`gpuleash reap --orphans`."""

    uid: int  # Who asks.
    job: int | None = None  # The one that they name, or else the one that they are in.
    pids: frozenset[int] = frozenset()
    gpus: frozenset[int] | None = None  # Those that --gpu or CUDA_VISIBLE_DEVICES confines it to.
    names_a_gpu: bool = False  # By --gpu.
    gpus_unknown: bool = False  # CUDA_VISIBLE_DEVICES confines it, and nothing says to which.
    yes: bool = False

    # What all this turned out to mean.
    chosen: frozenset[Key] = frozenset()
    chosen_if_dead_ends: frozenset[Key] = frozenset()
    chosen_at: float = NEVER  # The holders that those start later are meant too.

    def is_about_the_gpus_of(self, decision: Decision) -> bool:
        """Returns whether the process may pin a GPU that the request is confined to. Some devices name no GPU."""
        pinned = gpu_numbers(decision.pins)
        return self.gpus is None or (not self.gpus.isdisjoint(pinned) if pinned else bool(decision.pins))


class Command(Frozen):
    """The command of `gpuleash run`, and how it ended."""

    pid: int
    ended_at: float  # Or COMMAND_RUNS.
    failed: bool = False  # And not of a request to stop.
    crashed: bool = False  # It died of a signal that is no request to stop.
    left_a_holder: bool = False
    had_sigterm: frozenset[int] = frozenset()  # Pids, as are the next three.
    may_have_had_request: frozenset[int] = frozenset()
    missed_request: frozenset[int] = frozenset()  # The run was told to stop, and these were not.
    in_other_runs: frozenset[int] = frozenset()  # Clients whose own `gpuleash run` is still running its command.


class Hook(Frozen):
    """When gpuleash looks, and how long its caller waits. hooks/table.py has every hook."""

    name: str  # As in the log.
    looks_at: str = ""  # Which steps.
    looks_at_tasks: bool = False  # It also looks into running steps.
    waits_for: str = ""  # Which leftovers.
    unmarked: bool = False  # It also looks at ordinary users' processes that have no mark.
    daemons: bool = False  # And at system accounts'.
    asks_after: float = NEVER  # It asks the controller about a holder's job that has had no step for this long.
    audits_records: bool = False  # And about every job that has records and no step.
    ends: bool = True  # False if it only looks.
    drains: bool = False
    resumes: bool = False  # It lifts drains, and sets the gauges.
    has_stderr: bool = False  # Its stdout is the step's stderr.
    opens_job: bool = False
    precedes_work: bool = False  # A job or a step waits to start.
    closes_tasks: bool = False  # Some tasks have failed.
    closes_step: bool = False
    closes_job: bool = False
    after_sigkill: bool = False  # Slurm has sent the step SIGKILL.
    watches_orphans: bool = False  # It runs beside a step, and sweeps whenever one of its orphans has a GPU.
    glances_first: bool = False  # Of what runs, it looks closely only at holders and what is around them.
    takes_dead_ranks: bool = False  # Their workers are leftovers for it, under ReapAt=rank or in an audit.
    seconds: float = NEVER  # How long it may go on.

    # What this call is about.
    time: float = 0.0
    node: str = ""
    cluster: str | None = None
    job: int | None = None  # The job that begins or ends.
    gpus: str | None = None  # Slurm's indexes of that job's.
    step: int | None = None
    tasks: frozenset[int] = frozenset()  # Those that have just failed.
    limit: float = NEVER  # How long the shim waits. After SIGKILL, how long Slurm can wait without draining.
    came_late: bool = False  # The shim had let its step end before the first scan was over.

    # For a command.
    only_job: int | None = None
    only_step: int | None = None
    only_uid: int | None = None  # Without root: the caller.
    request: Request | None = None
    force: bool = False
    dry_run: bool = False

    @property
    def writes(self) -> bool:
        """Whether it may write under /run and to the log."""
        return self.only_uid is None and not self.dry_run

    @property
    def needs_the_controller(self) -> bool:
        """Whether only the controller's word ends an owner, as it does for a user without root."""
        return self.only_uid is not None and self.ends


class Occasion(Frozen):
    """What the call of a hook or a command tells the rule, beyond what is on record."""

    time: float = 0.0
    node: str = ""
    cluster: str | None = None

    # Which owners have just ended.
    job: int | None = None  # The job and the step that the call is about.
    step: int | None = None
    step_has_ended: bool = False
    failed_tasks: frozenset[int] = frozenset()
    came_late: bool = False  # srun had returned before the first scan was over.
    seconds_to_drain: float | None = (
        None  # Slurm has sent the step SIGKILL, and drains the node if a task stays longer.
    )
    takes_dead_ranks: bool = False  # A dead rank counts as an owner, under ReapAt=rank or in an audit.
    needs_the_controller: bool = False  # Only its word ends an owner, as for a user without root.

    # What the caller wants, and may do.
    user: int | None = None  # Without root: the caller.
    request: Request | None = None
    only_job: int | None = None
    only_step: int | None = None
    only_looks: bool = False
    signals_under: tuple[str, ...] = ("enforce",)  # The values of Mode.

    def has_just_ended(self, process: Process) -> bool:
        """Returns whether the step or the task whose mark the process has is the one that has just ended."""
        return process.step_id == self.step and (self.step_has_ended or process.task in self.failed_tasks)


# What is on the node


class Process(Frozen):
    pid: int
    ppid: int
    uid: int  # The real uid or, in a rootless container, that of the user who owns it.
    name: str
    gid: int = 0
    mark: int = 0  # The soft RLIMIT_LOCKS, or 0 for unlimited.
    zombie: bool = False  # Its first thread has ended. Others may live.
    dead: bool = False
    is_thread: bool = False
    contained: bool = False  # It is in a PID namespace below this one.
    handles_term: bool | None = False  # It catches or blocks SIGTERM. None where /proc does not say.
    ignores_hangup: bool = False  # SIGHUP, as under nohup.
    wakes: int | None = None  # Its main thread's context switches. None where /proc does not count them.

    # The rest is read only of the processes that a scan is about, and not of their ancestors.
    start: int | None = None  # Clock ticks since boot.
    session: int = 0
    terminal: bool = False
    forked: bool = False  # It has never exec'd.
    stack: int = 0  # Its address, which a fork inherits. 0 where /proc does not say.
    exiting: bool = False  # Its fds are gone, and the kernel may still be releasing what they held.
    cpu: float = 0.0  # Seconds used by all its threads.
    written: int = 0  # Bytes.
    running: bool = False  # A thread has a CPU, or waits for one.
    waits_for_work: bool = False  # A thread waits for a disk or the like. A long fsync uses no CPU time.
    rests: bool = True  # Each thread is known to wait only for a pipe, input, a lock, a child or a time.
    threads: int = 1  # Those that have not ended.
    # If /proc does not say which pipe, the next two have all that it may be.
    blocked_writing: frozenset[int] = frozenset()  # The inodes of the pipes that a thread is blocked writing to.
    blocked_reading: frozenset[int] = frozenset()
    waits_for_lock: bool = False  # A thread waits on a futex, with no timeout.
    main_is_blocked: bool = False  # Its main thread is one of those three.
    sleeps: bool = False  # A thread will go on by itself, when its time is up.
    program: str | None = None
    script: str | None = None  # If the program is an interpreter: the script's absolute path, or the module's name.
    devices: frozenset[str] = frozenset()  # The GPU files that it has open or mapped, by their names under /dev.
    has_context: bool = False  # It shows the signs of a CUDA context of its own.
    sockets: frozenset[int] = frozenset()  # Inodes, as are the next two.
    reads: frozenset[int] = frozenset()  # Pipes.
    writes: frozenset[int] = frozenset()
    cgroup: str = ""  # For one with no mark: the name of the job's cgroup that it is in, such as job_15.
    job: int | None = None  # That job, or else SLURM_JOB_ID in its environment.
    job_uid: int | None = None  # SLURM_JOB_UID.
    restarts: int = 0  # SLURM_RESTART_COUNT.
    cluster: str | None = None
    gpus: str = ""  # SLURM_JOB_GPUS or SLURM_STEP_GPUS.
    unseen: str = ""  # What could not be read, and why.

    @property
    def program_name(self) -> str:
        """Debian's slurmstepd is a link to slurmstepd-wlm."""
        return self.program.rpartition("/")[2].partition("-wlm")[0] if self.program else self.name

    @property
    def is_stepd(self) -> bool:
        """A user can give a process this name, but not this real uid."""
        return self.uid == 0 and self.program_name == "slurmstepd"

    @property
    def is_multiplexer(self) -> bool:
        """tmux or screen. Whoever fakes this only keeps their own processes."""
        return self.program_name.lower().replace(":", "-").partition("-")[0] in ("tmux", "screen")

    @property
    def leads_session(self) -> bool:
        """As a daemon does, and a worker does not."""
        return self.session == self.pid

    @property
    def key(self) -> Key:
        return self.pid, self.start or 0

    @property
    def started(self) -> float:
        return (self.start or 0) / TICKS_PER_SECOND

    @property
    def step_id(self) -> int:
        return self.mark >> TASK_BITS

    @property
    def task(self) -> int:
        return self.mark & ((1 << TASK_BITS) - 1)


class Activity(Frozen):
    """What a process has done while this sweep has watched it. kill/activity.py says what counts."""

    first: Process
    latest: Process
    first_seen_at: float
    seen_at: float
    idle_since: float  # It has neither worked nor woken its main thread.
    only_polls_since: float  # It has neither worked nor changed its sockets.
    cpu_sample: tuple[float, float]  # A recent time, and its CPU seconds then.
    has_worked: bool = False
    opened_gpu_at: float = LONG_AGO


class Socket(Frozen):
    """A stream socket that listens, or is connected."""

    listens: bool = False
    peers: tuple[int, ...] = ()  # Inodes. Empty if the other end is on another machine, or cannot be known.
    outbound: bool = False  # This end connected to a server.
    local: bool = True


class GpuMemory(Frozen):
    """What NVML says. A GPU is the N of /dev/nvidiaN."""

    listed: Mapping[int, frozenset[int]] = {}  # By pid, the GPUs on which it lists a holder, even an exiting one.
    unexplained: frozenset[int] = frozenset()  # The GPUs on which it lists a pid that is no live holder here.
    unread: frozenset[int] = frozenset()  # Those for which it has no list.


class Step(Frozen):
    """What the shim recorded."""

    id: int
    job: int
    number: int
    uid: int
    stepd: Key
    born: float
    node: str = ""
    socket: str = ""
    session: int = 0  # Its tasks', if known.
    ended: float | None = None
    keep: bool = False  # Its leftovers belong to the job.
    reap_at: str = ""  # The ReapAt that its user asked for, if any.
    swept: bool = False  # No sweep has work left on it until its job ends.
    gpus: str = UNKNOWN_GPUS  # Slurm's indexes.
    partition: str = ""
    user: str = ""
    array: str = ""  # Such as 123_4.
    output: str = ""  # A batch script's stderr.
    signals: frozenset[int] = frozenset()  # Those that Slurm sent the tasks.
    failures: tuple[tuple[int, int, float], ...] = ()  # Task, wait status and time.

    @property
    def name(self) -> str:
        return STEP_NAMES.get(self.number, str(self.number))

    @property
    def is_whole_job(self) -> bool:
        """The batch script and salloc's shell have all of the job's GPUs."""
        return self.number in STEP_NAMES


class Job(Frozen):
    """What the Prolog and Epilog recorded. After a requeue, `ended` is of the run before."""

    job: int
    node: str = ""
    began: float | None = None
    ended: float | None = None
    keep: bool = False
    uid: int | None = None
    user: str = ""
    gpus: str = ""  # Slurm's indexes.
    partition: str = ""
    sluid: str = ""  # From Slurm 26.05, the name of its cgroup.

    @property
    def awaits_epilog(self) -> bool:
        return (self.began or 0) > (self.ended or 0)


class Records(Frozen):
    steps: Mapping[int, Step] = {}
    jobs: Mapping[int, tuple[Job, ...]] = {}  # Several slurmds can share one /proc.
    damaged: Mapping[int, int] = {}  # For a step whose record cannot be believed, the job in its name.
    rubbish: tuple[tuple[int, str], ...] = ()  # Files that say nothing here, and go with their job.
    stale: tuple[str, ...] = ()  # Files of an earlier boot. In a container, /run can outlive one.
    first_hook: float | None = None
    node: str = ""  # What slurmd told the first hook, for commands that it tells nothing.
    slurm_conf: str = ""
    problems: tuple[str, ...] = ()

    def job(self, job: int | None, node: str = "") -> Job | None:
        return next((record for record in self.jobs.get(job or 0, ()) if node in ("", record.node)), None)

    def every_job(self) -> list[Job]:
        return [record for records in self.jobs.values() for record in records]

    def steps_of(self, job: int | None) -> list[Step]:
        return [step for step in self.steps.values() if step.job == job]


class JobAnswer(Frozen):
    """What the controller said at the time `asked`. Its own times are rounded down to whole seconds."""

    state: str
    over: bool
    asked: float
    started: float | None = None
    ended: float | None = None
    restarts: int = 0  # How often it has been requeued.


class Running(Frozen):
    """A job that has been on this node, and is not known to be over."""

    job: int
    uid: int
    began: float
    gpus: str = ""  # For one with no records: Slurm's indexes, from a task's environment.


class Note(Frozen):
    """One entry in a process's history."""

    time: float
    sweeper: Key = (0, 0)
    job: int | None = None
    devices: frozenset[str] = frozenset()
    owner_id: int = 0


class Site(Frozen):
    """What Slurm's own files say."""

    conf: str | None = None
    cluster: str | None = None
    kill_wait: float = 30.0
    unkillable_timeout: float = 60.0
    prolog_timeout: float = NEVER  # Slurm drains the node if the script takes longer.
    epilog_timeout: float = NEVER
    gres: bool = False  # Slurm hands out the GPUs.
    minors: tuple[int, ...] | None = None  # For each of Slurm's GPU indexes, the N of /dev/nvidiaN, if known.
    several_types: bool = False  # The Prolog's SLURM_JOB_GPUS then lists only the last type's.
    cgroup: bool = False  # proctrack/cgroup: Slurm sends SIGKILL to all of a step the moment it ends.
    serial: bool = False  # PrologFlags=Serial.
    srun_patience: float = 20.0  # How long srun waits for a Prolog.


class Snapshot(Frozen):
    """One scan of the node."""

    now: float
    hook: Hook
    occasion: Occasion = Occasion()
    settings: Settings
    records: Records = Records()
    site: Site = Site()
    uid_min: int = 1000
    processes: Mapping[int, Process] = {}  # Those that the hook looks at.
    tree: Mapping[int, Process] = {}  # Those, their clients, and the ancestors of both.
    settled: bool = True  # No process that the hook looks at can have slipped past this scan.
    live: frozenset[int] = frozenset()  # The ids of the steps that are not over.
    adopters: frozenset[int] = frozenset({1})  # The pids that jobs' orphans go to.
    own: frozenset[int] = frozenset()  # This gpuleash, what it was started from, and sweeps' helpers.
    sockets: Mapping[int, Socket] = {}  # By inode.
    clients: Mapping[int, tuple[int, ...]] = {}  # By inode, the same user's pids that hold the other ends.
    devices: frozenset[str] = frozenset()  # The node's GPU files, by their names under /dev.
    smi_numbers: Mapping[int, int] = {}  # By the N of /dev/nvidiaN, the number that people know from nvidia-smi.
    memory: GpuMemory | None = None  # None where NVML does not say.
    waiting_job: int | None = None  # Its Prolog, or one of its steps, cannot go on until this sweep lets it.
    unrecorded: tuple[Running, ...] = ()  # Jobs with a task under a slurmstepd that has no record.
    answers: Mapping[int, JobAnswer] = {}  # By job.
    job_gpus: Mapping[int, str] = {}  # By job: Slurm's indexes, from the controller.
    jobs_of: Mapping[int, frozenset[int]] = {}  # By uid: the jobs that the controller has, or lately had, here.
    jobs_asked_at: float = LONG_AGO
    exempt_as: Mapping[int, Mapping[str, bool | None]] = {}  # By uid and entry of ExemptUsers. None: unknown.
    real_paths: Mapping[str, str] = {}  # Of the entries of ExemptPrograms.
    command: Command | None = None  # Under `gpuleash run`, all of `processes` are this command's.

    # What is remembered from earlier scans.
    history: Mapping[tuple[int, int, str], Note] = {}
    activity: Mapping[Key, Activity] = {}
    # Of the step or task that the hook closes: what the first scan found holding a GPU, and what has pinned none.
    held_at_first: frozenset[Key] = frozenset()
    had_no_gpu: frozenset[Key] = frozenset()

    def note(self, process: Process, kind: str) -> Note | None:
        return self.history.get((process.pid, process.start or 0, kind))

    def marked_step(self, process: Process) -> Step | None:
        """Anyone can set any mark, so it counts only for the step's own user."""
        step = self.records.steps.get(process.step_id)
        return step if step and step.uid == process.uid else None

    def step_under(self, stepd: Process) -> Step | None:
        return next((step for step in self.records.steps.values() if step.stepd == stepd.key), None)

    @property
    def hook_step(self) -> Step | None:
        return self.records.steps.get(self.hook.step or 0)

    @property
    def callers_indexes(self) -> frozenset[int]:
        """Slurm's indexes of the GPUs of the step or the job that the hook is about."""
        return slurm_indexes((self.hook_step.gpus if self.hook_step else self.hook.gpus) or "")

    def live_steps(self, job: int | None) -> list[Step]:
        return [step for step in map(self.records.steps.__getitem__, self.live) if step.job == job]

    def settings_of(self, job: int | None, step: Step | None = None) -> Settings:
        """The Prolog's word on the partition comes first: a step's is from the user's environment."""
        record = self.records.job(job)
        return self.settings.of_partition((record and record.partition) or (step and step.partition) or None)

    def array_of(self, job: int | None) -> str | None:
        return next((step.array for step in self.records.steps_of(job) if step.array), None)

    def slurms_name_for(self, uid: int) -> str | None:
        """For a user whom root cannot look up."""
        records: tuple[Job | Step, ...] = (*self.records.every_job(), *self.records.steps.values())
        return next((each.user for each in records if each.uid == uid and each.user not in ("", "nobody")), None)

    def output_of(self, job: int | None) -> Step | None:
        """The job's latest batch step on this node, if the shim has noted its output file."""
        steps = (step for step in self.records.steps_of(job) if step.output)
        return max(steps, key=lambda step: step.born, default=None)

    def ancestors(self, process: Process) -> list[Process]:
        """Nearest first."""
        chain: dict[int, Process] = {}
        while process.ppid in self.tree and process.ppid not in chain:
            process = self.tree[process.ppid]
            chain[process.pid] = process
        return list(chain.values())

    def with_ancestors(self, process: Process) -> list[Process]:
        return [process, *self.ancestors(process)]

    def is_a_person(self, uid: int) -> bool:
        return is_ordinary(uid, self.uid_min)


# What the rule makes of it


class JobRun(Frozen):
    """The run of a job that was going on at the time `during`. A requeue starts another run."""

    job: int
    during: float
    node: str = ""
    restarts: int | None = None  # How often the job had been requeued by then, if that is known.


class Owner(Frozen):
    """Whose a process is. kill/owner.py has the kinds."""

    kind: str
    evidence: int
    job: int | None = None
    step: Step | None = None
    task: int = 0
    runs: tuple[JobRun, ...] = ()  # It has ended once all of these have, if not before.


class Use(Frozen):
    """Why running work needs a leftover."""

    reason: str  # The log's word for it.
    job: int | None = None  # The one that uses it, if that is known.


class Decision(Frozen):
    process: Process
    owner: Owner
    settings: Settings  # Those of its job's partition.
    action: str
    reason: str  # The log's word for it. It steers nothing.
    evidence: int
    jobs: tuple[int, ...] = ()  # The other jobs that it serves, or all that it may belong to.
    devices: frozenset[str] = frozenset()  # Those that it holds. For a leftover, also those of the holders below it.
    pins: frozenset[str] = frozenset()  # Those on which it pins memory, or may.
    ended: str = ""  # The kind of owner that has ended. It is empty for an orphan whose owner still runs.
    use: Use | None = None  # It is spared for this.
    is_out_of_scope: bool = False  # It is spared only because it holds no GPU.
    is_in_a_running_step: bool = False  # By its mark or its cgroup, and not by descent.
    is_dead_ranks_worker: bool = False
    dead_end_at: float = NEVER  # When it will have been shown to be a dead end.

    # For a leftover.
    since: float = NEVER  # When its grace began. That is put off after a request to stop, while its job runs.
    sigterm_at: float | None = None  # When the SIGTERM for `gpuleash run` reached it.
    may_have_had_request: bool = False  # Some request to stop may have reached it.
    missed_request: bool = False  # It was meant to get one, and did not.
    owner_crashed: bool = False
    asked_for: bool = False  # By `reap --orphans`, or by ReapAt=parent.
    lost_use: Use | None = None  # It would be spared for this, but another user has been given its GPU.
    claimed_by: int | None = None  # That user's job.
    enforced: bool = False  # This hook may signal it.

    @property
    def job(self) -> int | None:
        return self.owner.job

    @property
    def step(self) -> Step | None:
        return self.owner.step

    @property
    def known_pins(self) -> frozenset[str]:
        """Without those of an exiting process that nobody has seen hold a GPU."""
        return self.pins if self.devices else frozenset()

    @property
    def grace_ends(self) -> float:
        return self.since + self.settings.grace_seconds

    @property
    def owner_id(self) -> int:
        """The leftovers that have the same one are one leak, with one lock. A step's id is above 2**46."""
        return self.step.id if self.step else ((self.job or 0) * 1_000_003 + self.process.uid) % (1 << 45)


class Signal(Frozen):
    """The next signal for a leftover, as things stand."""

    leftover: Decision
    kind: str  # TERM or KILL.
    due: float


class Turn(Frozen):
    """One turn of the loop."""

    snapshot: Snapshot
    decisions: tuple[Decision, ...]
    owned: tuple[Decision, ...]  # The leftovers that this sweep has the lock for.
    planned: tuple[Signal, ...]  # One for each leftover that is enforced, whichever sweep has its lock.
    due: tuple[Signal, ...]  # Those that this sweep is about to send.
    put_off: bool = False  # Getting ready took so long that they wait for the next turn.
    sent: tuple[Signal, ...] = ()
    notices: tuple[str, ...] = ()  # What MPS said.
    awaited: tuple[Signal, ...] = ()  # Of `planned`, those whose leftovers may yet go.
    survivors: tuple[Decision, ...] = ()  # They have outlived SIGKILL by KillWaitSeconds.


def is_ordinary(uid: int, uid_min: int) -> bool:
    """Returns whether `uid` is a person's."""
    return uid >= uid_min and uid not in NOBODY_UIDS and uid not in DYNAMIC_USERS


def slurm_indexes(text: str) -> frozenset[int]:
    return frozenset(int(word) for word in text.split(",") if word.isdecimal() and len(word) < 6)


_device_sets: dict[frozenset[str], frozenset[str]] = {}


def device_set(*parts: Iterable[str]) -> frozenset[str]:
    """All of these devices. A thousand workers hold the same ten, so equal sets are one object."""
    union = frozenset[str]().union(*parts)
    return _device_sets.setdefault(union, union)


def gpu_numbers(devices: Iterable[str]) -> list[int]:
    """The N of each /dev/nvidiaN. nvidiactl, nvidia-uvm and kfd do not say which GPU they pin."""
    return sorted(int(name[6:]) for name in devices if name.startswith("nvidia") and name[6:].isdigit())
