"""Snapshots made by hand, and a node on a fake clock, for the tests of the rule and of the loop."""

import math
import signal

from gpuleash.hooks import table
from gpuleash.kill import loop, rule
from gpuleash.model import (
    NEVER,
    TASK_BITS,
    TICKS_PER_SECOND,
    GpuMemory,
    Job,
    JobAnswer,
    Note,
    Process,
    Records,
    Settings,
    Site,
    Snapshot,
    Socket,
    Step,
)
from gpuleash.node.history import History
from gpuleash.scan.occasion import seen_by

ANA, BEN = 1000, 1001
NOW = 100.0
SESSION = 7  # Of every step's tasks.
GPU0, GPU1 = frozenset({"nvidia0"}), frozenset({"nvidia1"})
ALL_GPUS = frozenset({"nvidiactl", "nvidia-uvm", "nvidia0", "nvidia1", "nvidia2", "nvidia3"})
SITE = Site(gres=True, minors=(0, 1, 3, 2))
PIPE = frozenset({1})
# A fork that is blocked writing to a pipe of which it has both ends.
STUCK = {"forked": True, "reads": PIPE, "writes": PIPE, "blocked_writing": PIPE, "main_is_blocked": True}
# A fork of a rank: it has the rank's GPU files open, and no CUDA context of its own.
WORKER = {"forked": True, "devices": frozenset({"nvidia0", "nvidia-uvm"})}
BATCH = 0xFFFFFFFB  # The batch script's step number.
LONGEST_SCHEDULE = 60  # Seconds.
TICK = 1 / TICKS_PER_SECOND

# Options for `scene`: the hook that is looking. Without one, it is that of the end of step 1.
HEALTH = {"hook": table.HEALTH, "call": {"step": None}}
EPILOG = {"hook": table.EPILOG, "call": {"step": None}}
CRASH = {"hook": table.AFTER_TASK, "call": {"tasks": frozenset({0})}}
KILLED = {"hook": table.STEP_KILLED, "call": {"limit": 30}}
RANK_WATCH = {"hook": table.DEAD_RANK}


def step(id=1, job=1, ended=NOW, **facts):
    """Step 1 of ana's job 1, which has just ended. Its slurmstepd has pid 10 + id."""
    plain = Step(id=id, job=job, number=id, uid=ANA, stepd=(10 + id, 5), born=10.0, session=SESSION, gpus="")
    return plain.but(ended=ended, **facts)


def stepd(id=1, start=5):
    return Process(pid=10 + id, ppid=1, uid=0, name="slurmstepd", start=start)


def process(pid=100, of=1, task=0, started=20.0, **facts):
    """An orphan of ana's with the mark of step `of`, on GPU 0."""
    plain = Process(pid=pid, ppid=1, uid=ANA, name="python", program="/bin/python", session=SESSION, devices=GPU0)
    mark = of << TASK_BITS | task if of else 0
    return plain.but(mark=mark, start=round(started * TICKS_PER_SECOND), wakes=1).but(**facts)


def helper(pid=101, **facts):
    return process(pid, devices=frozenset(), **facts)


def job(job=1, ended=None, **facts):
    return Job(job=job, uid=ANA, began=5.0, ended=ended).but(**facts)


def answer(state, started=5.0, ended=None, asked=NOW):
    """What the controller says of a job."""
    over = state not in ("PENDING", "RUNNING", "SUSPENDED", "COMPLETING")
    return JobAnswer(state=state, over=over, asked=asked, started=started, ended=ended)


def noted(kind, of, time=NOW, job=1, **facts):
    """A history that has one note on the process."""
    return {(*of.key, kind): Note(time=time, job=job, **facts)}


def nvml(listed=(), unexplained=(), unread=()):
    """Options for `scene`, with the fields of GpuMemory."""
    by_pid = {pid: frozenset(gpus) for pid, gpus in dict(listed).items()}
    return {"memory": GpuMemory(listed=by_pid, unexplained=frozenset(unexplained), unread=frozenset(unread))}


def connect(*things, calls=(), listening=(), **options):
    """The things and options for a scene, with a connection for each (client, server) pair of pids in `calls`."""
    sockets, clients = dict(options.get("sockets", {})), dict(options.get("clients", {}))
    for number, (client, server) in enumerate(calls):
        near, far = 1000 + 2 * number, 1001 + 2 * number
        sockets |= {near: Socket(peers=(far,), outbound=True), far: Socket(peers=(near,))}
        clients |= {near: (client,), far: (server,)}
    for pid in listening:
        sockets[2000 + pid], clients[2000 + pid] = Socket(listens=True), (pid,)

    def with_sockets(each):
        return each.but(sockets=each.sockets | {inode for inode, pids in clients.items() if each.pid in pids})

    things = [with_sockets(thing) if isinstance(thing, Process) else thing for thing in things]
    return things, options | {"sockets": sockets, "clients": clients}


def scene(*things, hook=table.AFTER_STEP, call=None, settings=None, recorded=None, passed_over=(), **facts):
    """Processes, steps and jobs as a snapshot. A step is live if it has not ended and its slurmstepd is there.

    `call` has what this call of the hook is about, where that is not step 1 of job 1, now. `recorded` has more of
    the records. The pids in `passed_over` are known only as ancestors or clients. Unless `settings` says
    otherwise it has Scope=all, under which what holds no GPU is a leftover too.
    """
    tree = {thing.pid: thing for thing in things if isinstance(thing, Process)}
    steps = {thing.id: thing for thing in things if isinstance(thing, Step)}
    jobs = {}
    for record in {(thing.job, thing.node): thing for thing in things if isinstance(thing, Job)}.values():
        jobs[record.job] = (*jobs.get(record.job, ()), record)
    keys = {each.key for each in tree.values()}
    snapshot = Snapshot(
        now=NOW,
        settings=Settings(**{"scope": "all", **(settings or {})}),
        records=Records(steps=steps, jobs=jobs, first_hook=1.0).but(**recorded or {}),
        site=SITE,
        devices=ALL_GPUS,
        tree=tree,
        processes={pid: each for pid, each in tree.items() if not each.is_stepd and pid not in passed_over},
        live=frozenset(id for id, each in steps.items() if each.ended is None and each.stepd in keys),
    )
    return seen_by(hook.but(time=NOW, job=1, step=1).but(**call or {}), snapshot).but(**facts)


def decisions(snapshot):
    return {decision.process.pid: decision for decision in rule.decide(snapshot)}


def verdicts(snapshot):
    return {pid: f"{decision.action} {decision.reason}" for pid, decision in decisions(snapshot).items()}


def fields(decision, names):
    """These fields of a decision, or of its owner."""
    return {name: getattr(decision if hasattr(decision, name) else decision.owner, name) for name in names}


class Disk:
    """What sweeps share through /run."""

    def __init__(self):
        self.notes, self.locks = {}, {}


class FakeHistory(History):
    def __init__(self, disk, clock):
        super().__init__(shared=False, clock=clock)
        self.notes, self._disk = disk.notes, disk

    def lock(self, owner):
        return self._disk.locks.setdefault(owner, self) is self and super().lock(owner)

    def die(self):
        self._disk.locks = {owner: holder for owner, holder in self._disk.locks.items() if holder is not self}


class FakeSweep(loop.Caller):
    """The real loop, fed with snapshots. `send` stands in for the function that signals."""

    def __init__(self, disk, clock, send):
        self.history = FakeHistory(disk, clock)
        self.loop = loop.Loop(self, self.history, clock, send)
        self.last = None

    def turn(self, snapshot, reread=None):
        """Returns whether there is more to do. `reread` is what the last check finds, if that is something else."""
        self._snapshot, self._reread = snapshot, reread
        self.pause = self.loop.turn()
        return bool(self.last.planned)

    def scan(self):
        return self._snapshot

    def reread(self, snapshot):
        if self._reread is None:
            return snapshot
        return self._reread.but(history=snapshot.history, activity=snapshot.activity)

    def after_signals(self, turn):
        self.last = turn
        return 60.0


def schedule(*things, behave=None, dies_of_term=(), later=None, scans=(0.25, 1, 2), history=(), **options):
    """Sweep a scene on a fake clock. Returns each pid's signals, with the seconds after the hook was called.

    `behave` takes a process and the time, and returns what has changed in it, or None once it has exited.
    `later` has, by time, the options that change then. Its "things" are new, or take the place of the old.
    There is a scan at each of `scans`, and otherwise only when something happens or is due, to a quarter of a second.
    """
    alive, records, sent, elapsed, later = {}, [], {}, 0.0, {0: {"things": things}, **(later or {})}

    def send(pid, start, number, *wake):
        sent.setdefault(pid, []).append((number.name[3:], elapsed))
        if number == signal.SIGKILL or pid in dies_of_term:
            del alive[pid]
        return True

    disk = Disk()
    disk.notes.update(history)
    sweep = FakeSweep(disk, lambda: NOW + elapsed, send)
    while elapsed <= LONGEST_SCHEDULE:
        options |= later.get(elapsed, {})
        for thing in options.pop("things", ()):
            if isinstance(thing, Process):
                alive[thing.pid] = thing
            else:
                records.append(thing)
        alive = _after(alive, behave, elapsed)
        born = [each for each in alive.values() if each.started <= NOW + elapsed]
        sweep.turn(scene(*born, *records, now=NOW + elapsed, **options))
        if not alive:
            break
        births = (each.started - NOW for each in alive.values())
        elapsed = _next_scan(elapsed, sweep.last, (*scans, *later, *births))
    return sent


def _after(alive, behave, elapsed):
    """The processes that are still there, as they are now."""
    changes = {pid: behave(each, elapsed) if behave else {} for pid, each in alive.items()}
    left = {pid: each.but(**changes[pid]) for pid, each in alive.items() if changes[pid] is not None}
    return {pid: each if each.ppid in left or each.ppid < 2 else each.but(ppid=1) for pid, each in left.items()}


def _next_scan(elapsed, turn, planned):
    due = [each.due - NOW for each in turn.planned] + [each.dead_end_at - NOW for each in turn.decisions]
    just_after_a_signal = [elapsed + 0.25] if turn.sent else []
    soonest = min((time for time in (*planned, *due, *just_after_a_signal) if time > elapsed), default=NEVER)
    return soonest if soonest == NEVER else math.ceil(soonest * 4) / 4
