"""Everything that the rule may use, as frozen data. Times are seconds since boot, as in /proc/PID/stat."""

from __future__ import annotations

import os

TYPE_CHECKING = False  # Importing typing or dataclasses would double the cost of a clean hook.
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import TypeVar

    from typing_extensions import dataclass_transform

    from gpuleash.hooks.table import Moment
    from gpuleash.settings import Settings

    Self = TypeVar("Self", bound="Frozen")
else:

    def dataclass_transform(**options):
        return lambda cls: cls


Key = tuple[int, int]  # Pid and start time: a process's identity.

LONG_AGO, NEVER = float("-inf"), float("inf")
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
TASK_BITS = 16  # The low bits of a mark. The rest is the step's id: see spank_gpuleash/gpuleash.h.
STEP_NAMES = {0xFFFFFFFB: "batch", 0xFFFFFFFA: "interactive"}
NOBODY = (65534, 65535, 4294967294, 4294967295)
DYNAMIC_USERS = range(61184, 65520)  # systemd's DynamicUser=

END, SPARE, REPORT, CANNOT_SEE = "end", "spare", "report", "cannot-see"

# What says whose a process is. The log gives the number, as `row`.
PROTECTED, DESCENT, MARK, ENVIRONMENT, NO_EVIDENCE = 1, 2, 3, 4, 5

# What sweeps have done to a process, as kinds of claim.
SEEN = "seen"  # Found it to be a leftover.
SHARED, UNSHARED = "shared", "unshared"  # Spared it for running work, and later found that work gone.
WORKED = "worked"  # Saw it compute or write.
RELAYED = "relayed"  # Sent SIGTERM to a process above it, which may pass that on.
TERM, KILL = "term", "kill"


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Frozen:
    def __init__(self, **fields: object) -> None:
        self.__dict__.update(fields)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is frozen")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.__dict__ == self.__dict__

    def __repr__(self) -> str:
        return f"{type(self).__name__}(**{self.__dict__})"

    def but(self: Self, **changes: object) -> Self:
        return type(self)(**{**self.__dict__, **changes})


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
    wakes: int | None = None  # Its main thread's context switches. None where /proc does not count them.

    # The rest is read only of suspects.
    start: int | None = None  # Clock ticks since boot.
    session: int = 0
    terminal: bool = False
    forked: bool = False  # It has never exec'd.
    exiting: bool = False  # Its fds are gone, and the kernel may still be releasing what they held.
    cpu: float = 0.0  # Seconds used by all its threads.
    written: int = 0  # Bytes.
    running: bool = False  # A thread has a CPU, or waits for one.
    on_disk: bool = False  # A thread waits for a disk. A long fsync uses no CPU time.
    jammed: bool = False  # A thread is blocked on a full pipe whose other end this process holds itself.
    queued: bool = False  # It holds both ends of a pipe, and a thread waits for a pipe or a lock.
    threads: int = 1  # Those that have not ended.
    # The next four are read only of a fork. If /proc does not say which pipe, they have all that it may be.
    blocked_writing: frozenset[int] = frozenset()  # The inodes of the pipes that a thread is blocked writing to.
    blocked_reading: frozenset[int] = frozenset()
    waits_for_lock: bool = False  # A thread waits on a futex.
    main_is_blocked: bool = False  # Its main thread is one of those three.
    program: str | None = None
    script: str | None = None  # If the program is an interpreter: the script's absolute path, or the module's name.
    devices: frozenset[str] = frozenset()
    has_context: bool = False  # It shows the signs of a CUDA context of its own.
    sockets: frozenset[int] = frozenset()  # Inodes, as are the next two.
    reads: frozenset[int] = frozenset()  # Pipes.
    writes: frozenset[int] = frozenset()
    job: int | None = None  # SLURM_JOB_ID in its environment.
    job_uid: int | None = None  # SLURM_JOB_UID.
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


class Trace(Frozen):
    """What a process has done while it was watched."""

    first: Process
    latest: Process
    active: float  # When it was last seen to run at all, or first seen.
    stirred: bool = False  # It has been seen to run.
    calm: tuple[float, float]  # Since when it has had the same sockets and under a tenth of a CPU, and its CPU time.

    @staticmethod
    def after(before: Trace | None, process: Process, now: float) -> Trace:
        if before is None:
            return Trace(first=process, latest=process, active=now, calm=(now, process.cpu))
        if process.cpu == before.latest.cpu and not (process.running or process.on_disk):
            return before
        since, cpu = before.calm
        toils = (
            process.on_disk or process.sockets != before.latest.sockets or process.cpu - cpu > 0.1 * max(now - since, 1)
        )
        return before.but(latest=process, active=now, stirred=True, calm=(now, process.cpu) if toils else before.calm)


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
    by_rank: bool = False  # It asked for ReapAt=rank.
    swept: bool = False  # No sweep has work left on it until its job ends.
    gpus: str | None = None  # Slurm's indexes, if known.
    partition: str = ""
    user: str = ""
    array: str = ""  # Such as 123_4.
    output: str = ""  # A batch script's stderr.
    signals: tuple[tuple[int, float], ...] = ()  # Each that Slurm sent the tasks, and when it last did.
    orphans: frozenset[int] = frozenset()  # The node's, just before Slurm's SIGTERM. Empty if not known.
    failures: tuple[tuple[int, int, float], ...] = ()  # Task, wait status and time.

    @property
    def name(self) -> str:
        return STEP_NAMES.get(self.number, str(self.number))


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


class Records(Frozen):
    steps: Mapping[int, Step] = {}
    jobs: Mapping[int, tuple[Job, ...]] = {}  # Several slurmds can share one /proc.
    damaged: Mapping[int, int] = {}  # For a step whose record cannot be believed, the job in its name.
    rubbish: tuple[tuple[int, str], ...] = ()  # Files that say nothing here, and go with their job.
    stale: tuple[str, ...] = ()  # Files of an earlier boot. In a container, /run can outlive one.
    first_hook: float | None = None
    node: str = ""  # What slurmd told the first hook, for commands that it tells nothing.
    slurm_conf: str = ""
    gres: bool | None = None  # Slurm hands out this node's GPUs.
    problems: tuple[str, ...] = ()

    def job(self, job: int | None, node: str = "") -> Job | None:
        return next((record for record in self.jobs.get(job or 0, ()) if node in ("", record.node)), None)


class JobAnswer(Frozen):
    """What the controller said at the time `asked`. Its own times are rounded down to whole seconds."""

    state: str
    over: bool
    asked: float
    started: float | None = None
    ended: float | None = None


class Running(Frozen):
    """A job that has been on this node, and is not known to be over."""

    job: int
    uid: int
    began: float
    gpus: str  # Slurm's indexes.


class Claim(Frozen):
    time: float
    sweeper: Key = (0, 0)
    job: int | None = None
    devices: frozenset[str] = frozenset()
    owner: int = 0  # As Verdict.owner.


class Socket(Frozen):
    """A stream socket that listens, or is connected."""

    listens: bool = False
    peers: tuple[int, ...] = ()  # Inodes. Empty if the other end is on another machine, or cannot be known.
    outbound: bool = False  # This end connected to a server.
    local: bool = True


class Site(Frozen):
    """What Slurm's own files say."""

    conf: str | None = None
    cluster: str | None = None
    kill_wait: float = 30.0
    gres: bool = False  # Slurm hands out the GPUs.
    minors: tuple[int, ...] | None = None  # For each of Slurm's GPU indexes, the N of /dev/nvidiaN, if known.
    several_types: bool = False  # The Prolog's SLURM_JOB_GPUS then lists only the last type's.
    cgroup: bool = False  # proctrack/cgroup: Slurm sends SIGKILL to all of a step the moment it ends.
    serial: bool = False  # PrologFlags=Serial.
    srun_patience: float = 20.0  # How long srun waits for a Prolog.

    def gpus(self, indexes: str | None) -> frozenset[int] | None:
        """Slurm's "0,2" as minors, or None where Slurm does not say."""
        if indexes is None or not (self.gres or indexes):
            return None
        numbers, minors = slurm_indexes(indexes), self.minors or ()
        return None if any(n >= len(minors) for n in numbers) else frozenset(minors[n] for n in numbers)


class Snapshot(Frozen):
    """One look at the node."""

    now: float
    moment: Moment
    settings: Settings
    records: Records = Records()
    site: Site = Site()
    uid_min: int = 1000
    suspects: Mapping[int, Process] = {}
    tree: Mapping[int, Process] = {}  # The suspects, their clients, and the ancestors of both.
    settled: bool = True  # No suspect can have slipped past this look.
    live: frozenset[int] = frozenset()  # The ids of the steps that are not over.
    adopters: frozenset[int] = frozenset({1})  # The pids that jobs' orphans go to.
    own: frozenset[int] = frozenset()  # This gpuleash, what it was started from, and sweeps' helpers.
    bystanders: frozenset[Key] = frozenset()  # What the moment judges, and held no GPU at an earlier look.
    claims: Mapping[tuple[int, int, str], Claim] = {}
    traces: Mapping[Key, Trace] = {}
    sockets: Mapping[int, Socket] = {}  # The suspects'.
    clients: Mapping[int, tuple[int, ...]] = {}  # By inode, the pids of the same user at the other ends.
    running: Mapping[int, Running] = {}
    answers: Mapping[int, JobAnswer] = {}
    jobs_of: Mapping[int, tuple[float, Mapping[int, JobAnswer]]] = {}  # By uid: when asked, and their jobs here.
    exempt_as: Mapping[int, Mapping[str, bool | None]] = {}  # By uid and entry of ExemptUsers. None: unknown.
    real_paths: Mapping[str, str] = {}  # Of the entries of ExemptPrograms.
    blamed: frozenset[int] = frozenset()  # The pids for which NVML lists memory.
    pinned: frozenset[int] | None = None  # GPUs with memory that no live pid explains. None: NVML does not say.
    once_pinned: bool = False  # At some look, a leftover was shown to pin memory.

    def claim(self, process: Process, kind: str) -> Claim | None:
        return self.claims.get((process.pid, process.start or 0, kind))

    def marked_step(self, process: Process) -> Step | None:
        """Anyone can set any mark, so it counts only for the step's own user."""
        step = self.records.steps.get(process.step_id)
        return step if step and step.uid == process.uid else None

    def step_under(self, stepd: Process) -> Step | None:
        return next((step for step in self.records.steps.values() if step.stepd == stepd.key), None)

    def live_steps(self, job: int) -> list[Step]:
        return [step for step in map(self.records.steps.__getitem__, self.live) if step.job == job]

    def epilog_time(self, job: int, node: str, born: float) -> float | None:
        """When slurmd ran the Epilog for the run of `job` that was going on at `born`."""
        record = self.records.job(job, node)
        if record is None or record.ended is None or born > record.ended:
            return None
        outlived = any(step.born <= record.ended and step.node == record.node for step in self.live_steps(job))
        return None if outlived else record.ended

    def job_end(self, step: Step) -> float | None:
        """When the run of the job that the step was part of ended, if that is known."""
        ended, answer = self.epilog_time(step.job, step.node, step.born), self.answers.get(step.job)
        if ended is not None or answer is None or step.id in self.live:
            return ended
        if answer.over and step.born <= answer.asked and not self.live_steps(step.job):
            return LONG_AGO if answer.ended is None else answer.ended + 1
        # A requeue whose Epilog was lost. The job waits again, or the node and the controller saw a later run begin.
        if answer.state == "PENDING" and step.born <= answer.asked and not self.live_steps(step.job):
            return step.ended or answer.asked
        record = self.records.job(step.job, step.node)
        if record and record.began and answer.started and step.born < min(record.began, answer.started):
            return step.ended or record.began
        return None

    def settings_of(self, job: int | None, step: Step | None = None) -> Settings:
        """The Prolog's word on the partition comes first: a step's is from the user's environment."""
        record = self.records.job(job)
        return self.settings.of_partition((record and record.partition) or (step and step.partition) or None)

    def array_of(self, job: int | None) -> str | None:
        return next((step.array for step in self.records.steps.values() if step.job == job and step.array), None)

    def slurms_name_for(self, uid: int) -> str | None:
        """For a user whom root cannot look up."""
        records: tuple[Job | Step, ...]
        records = (*(job for each in self.records.jobs.values() for job in each), *self.records.steps.values())
        return next((each.user for each in records if each.uid == uid and each.user not in ("", "nobody")), None)

    def output_of(self, job: int | None) -> Step | None:
        """The job's latest batch step on this node, if the shim has noted its output file."""
        steps = (step for step in self.records.steps.values() if step.job == job and step.output)
        return max(steps, key=lambda step: step.born, default=None)

    def ancestors(self, process: Process) -> list[Process]:
        """Nearest first."""
        chain: dict[int, Process] = {}
        while process.ppid in self.tree and process.ppid not in chain:
            process = self.tree[process.ppid]
            chain[process.pid] = process
        return list(chain.values())


class Verdict(Frozen):
    process: Process
    action: str
    evidence: int
    reason: str  # The log's word for it.
    job: int | None = None
    step: Step | None = None
    settings: Settings  # Those of its job's partition.
    jobs: tuple[int, ...] = ()  # The other jobs that it serves, or all that it may belong to.

    # For one that is condemned.
    since: float | None = None  # When its owner ended. None: when a sweep first saw it.
    stake: frozenset[str] = frozenset()  # The devices that it holds, or that it supervises a holder of.
    crashed: bool = False  # Its task died, and not of a request to stop.
    asked: bool = False  # A request to stop may have reached it.
    had_term: bool = False  # That request was SIGTERM.
    hurry: bool = False  # It should have had SIGTERM, and has missed it.

    @property
    def owner(self) -> int:
        """What has the same owner is one leak. A step's id is above 2**46."""
        return self.step.id if self.step else ((self.job or 0) * 1_000_003 + self.process.uid) % (1 << 45)


def is_ordinary(uid: int, uid_min: int) -> bool:
    """Whether `uid` is a person's."""
    return uid >= uid_min and uid not in NOBODY and uid not in DYNAMIC_USERS


def slurm_indexes(text: str) -> frozenset[int]:
    return frozenset(int(word) for word in text.split(",") if word.isdecimal() and len(word) < 6)


def gpu_numbers(devices: frozenset[str] | set[str]) -> list[int]:
    """The N of each /dev/nvidiaN. nvidiactl, nvidia-uvm and kfd do not say which GPU they pin."""
    return sorted(int(name[6:]) for name in devices if name.startswith("nvidia") and name[6:].isdigit())
