"""Snapshots made by hand, and a node on a fake clock, for the tests of the rule and of the loop."""

import signal

from gpuleash import rule
from gpuleash.hooks import table as moments
from gpuleash.hooks.table import Moment
from gpuleash.kill import custody
from gpuleash.kill.loop import Ending
from gpuleash.model import END, TASK_BITS, TICKS_PER_SECOND, Job, Process, Records, Site, Snapshot, Step, Trace
from gpuleash.node.claims import Claims
from gpuleash.scan.running import RunningWork
from gpuleash.settings import Settings

ANA, BEN = 1000, 1001
NOW = 100.0
SESSION = 7  # Of every step's tasks.
GPU0, GPU1 = frozenset({"nvidia0"}), frozenset({"nvidia1"})


def step(id=1, job=1, ended=NOW, **facts):
    """Step 1 of ana's job 1, which has just ended. Its slurmstepd has pid 10 + id."""
    plain = Step(id=id, job=job, number=id, uid=ANA, stepd=(10 + id, 5), born=10.0, session=SESSION, gpus="")
    return plain.but(ended=ended, **facts)


def stepd(id=1, start=5):
    return Process(pid=10 + id, ppid=1, uid=0, name="slurmstepd", start=start)


def process(pid=100, of=1, task=0, started=20.0, **facts):
    """An orphan of ana's with the mark of step `of`, on GPU 0."""
    plain = Process(pid=pid, ppid=1, uid=ANA, name="python", program="/bin/python", session=SESSION, devices=GPU0)
    return plain.but(mark=of << TASK_BITS | task if of else 0, start=int(started * TICKS_PER_SECOND)).but(**facts)


def helper(pid=101, **facts):
    return process(pid, devices=frozenset(), **facts)


def job(job=1, ended=None, **facts):
    return Job(job=job, uid=ANA, began=5.0, ended=ended).but(**facts)


def scene(*things, kind=moments.AFTER_STEP, moment=None, settings=None, **facts):
    """Processes, steps and jobs as a snapshot. A step is live if it has not ended and its slurmstepd is there."""
    tree = {thing.pid: thing for thing in things if isinstance(thing, Process)}
    steps = {thing.id: thing for thing in things if isinstance(thing, Step)}
    jobs = {thing.job: (thing,) for thing in things if isinstance(thing, Job)}
    keys = {each.key for each in tree.values()}
    snapshot = Snapshot(
        now=NOW, moment=Moment(kind=kind, time=NOW, job=1, step=1).but(**moment or {}),
        settings=Settings(**settings or {}), records=Records(steps=steps, jobs=jobs, first_hook=1.0),
        site=Site(gres=True, minors=(0, 1, 2, 3)), tree=tree,
        live=frozenset(id for id, each in steps.items() if each.ended is None and each.stepd in keys),
    ).but(**facts)  # fmt: skip
    suspects = {pid: each for pid, each in tree.items() if not each.is_stepd}
    traces = {each.key: Trace.after(None, each, snapshot.now) for each in suspects.values()}
    return snapshot.but(running=RunningWork().jobs(snapshot), suspects=suspects, traces=traces)


def verdicts(snapshot):
    return {verdict.process.pid: f"{verdict.action} {verdict.reason}" for verdict in rule.decide(snapshot)}


class Disk:
    """What sweeps share through /run."""

    def __init__(self):
        self.claims, self.locks = {}, {}


class FakeClaims(Claims):
    def __init__(self, disk, clock):
        super().__init__(shared=False, clock=clock)
        self.known, self._disk = disk.claims, disk

    def own(self, owner):
        return self._disk.locks.setdefault(owner, self) is self and super().own(owner)

    def die(self):
        self._disk.locks = {owner: holder for owner, holder in self._disk.locks.items() if holder is not self}


class FakeSweep:
    """The sweep's own rule, custody and loop, fed with snapshots. `send` stands in for the one that signals."""

    def __init__(self, disk, clock, send):
        self.claims = FakeClaims(disk, clock)
        self._ending = Ending(self.claims, send)
        self._traces, self._bystanders = {}, frozenset()

    def turn(self, snapshot):
        """Returns whether there is more to do."""
        suspects, moment = snapshot.suspects.values(), snapshot.moment
        self._traces = {p.key: Trace.after(self._traces.get(p.key), p, snapshot.now) for p in suspects}
        snapshot = snapshot.but(traces=self._traces, claims=dict(self.claims.known), bystanders=self._bystanders)
        self._bystanders |= {p.key for p in suspects if moment.judges(p) and not p.devices}
        found = [verdict for verdict in rule.decide(snapshot) if custody.concerns(verdict, moment)]
        custody.take(found, snapshot, self.claims, in_background=False)
        orders = self._ending.plan([v for v in found if v.action != END or custody.acts_on(v, moment)], snapshot)
        mine = [order for order in orders if order.verdict.owner in self.claims.owned]
        self._ending.signal(self._ending.due(mine, snapshot), snapshot)
        return bool(orders)


def schedule(*things, behave=None, dies_of_term=(), seconds=45, **options):
    """Sweep a scene on a fake clock. Returns each pid's signals, with the seconds after the scene's moment.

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
        born = [each for each in alive.values() if each.started <= NOW + elapsed]
        sweep.turn(scene(*born, *records, now=NOW + elapsed, **options))
    return sent
