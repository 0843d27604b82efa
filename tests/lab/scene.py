"""Snapshots made by hand, and a node on a fake clock, for the tests of the rule and of the loop."""

import signal

from gpuleash.hooks import table
from gpuleash.kill import loop, rule
from gpuleash.model import TASK_BITS, TICKS_PER_SECOND, Job, Process, Records, Settings, Site, Snapshot, Step
from gpuleash.node.history import History

ANA, BEN = 1000, 1001
NOW = 100.0
SESSION = 7  # Of every step's tasks.
GPU0, GPU1 = frozenset({"nvidia0"}), frozenset({"nvidia1"})
ALL_GPUS = frozenset({"nvidiactl", "nvidia-uvm", "nvidia0", "nvidia1", "nvidia2", "nvidia3"})
SITE = Site(gres=True, minors=(0, 1, 3, 2))
PIPE = frozenset({1})
# A fork that is blocked writing to a pipe of which it has both ends.
STUCK = {"forked": True, "reads": PIPE, "writes": PIPE, "blocked_writing": PIPE, "main_is_blocked": True}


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
    return plain.but(mark=mark, start=int(started * TICKS_PER_SECOND), wakes=1).but(**facts)


def helper(pid=101, **facts):
    return process(pid, devices=frozenset(), **facts)


def job(job=1, ended=None, **facts):
    return Job(job=job, uid=ANA, began=5.0, ended=ended).but(**facts)


def scene(*things, hook=table.AFTER_STEP, call=None, settings=None, **facts):
    """Processes, steps and jobs as a snapshot. A step is live if it has not ended and its slurmstepd is there.

    `call` has what this call of the hook is about, where that is not step 1 of job 1, now.
    """
    tree = {thing.pid: thing for thing in things if isinstance(thing, Process)}
    steps = {thing.id: thing for thing in things if isinstance(thing, Step)}
    jobs = {thing.job: (thing,) for thing in things if isinstance(thing, Job)}
    keys = {each.key for each in tree.values()}
    return Snapshot(
        now=NOW,
        hook=hook.but(time=NOW, job=1, step=1).but(**call or {}),
        settings=Settings(**settings or {}),
        records=Records(steps=steps, jobs=jobs, first_hook=1.0),
        site=SITE,
        tree=tree,
        processes={pid: each for pid, each in tree.items() if not each.is_stepd},
        live=frozenset(id for id, each in steps.items() if each.ended is None and each.stepd in keys),
    ).but(**facts)


def decisions(snapshot):
    return {decision.process.pid: decision for decision in rule.decide(snapshot)}


def verdicts(snapshot):
    return {pid: f"{decision.action} {decision.reason}" for pid, decision in decisions(snapshot).items()}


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

    def turn(self, snapshot):
        """Returns whether there is more to do."""
        self._snapshot = snapshot
        self.pause = self.loop.turn()
        return bool(self.last.planned)

    def scan(self):
        return self._snapshot

    def after_signals(self, turn):
        self.last = turn
        return 60.0


def schedule(*things, behave=None, dies_of_term=(), seconds=45, **options):
    """Sweep a scene on a fake clock. Returns each pid's signals, with the seconds after the hook was called.

    `behave` takes a process and the time, and returns what has changed in it, or None once it has exited.
    """
    alive = {thing.pid: thing for thing in things if isinstance(thing, Process)}
    records, sent, elapsed = [thing for thing in things if not isinstance(thing, Process)], {}, 0.0

    def send(pid, start, number, *wake):
        sent.setdefault(pid, []).append((number.name[3:], elapsed))
        if number == signal.SIGKILL or pid in dies_of_term:
            del alive[pid]
        return True

    sweep = FakeSweep(Disk(), lambda: NOW + elapsed, send)
    for tick in range(seconds * 4):
        elapsed = tick / 4
        changes = {pid: behave(each, elapsed) if behave else {} for pid, each in alive.items()}
        alive = {pid: each.but(**changes[pid]) for pid, each in alive.items() if changes[pid] is not None}
        alive = {pid: each if each.ppid in alive else each.but(ppid=1) for pid, each in alive.items()}
        if not alive:
            break
        born = [each for each in alive.values() if each.started <= NOW + elapsed]
        sweep.turn(scene(*born, *records, now=NOW + elapsed, **options))
    return sent
