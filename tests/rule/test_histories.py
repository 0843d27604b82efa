"""The real rule and loop, over random histories of a node. What may be signalled is tracked apart."""

import itertools
import signal
from types import SimpleNamespace

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from gpuleash.hooks import table
from gpuleash.model import TICKS_PER_SECOND, JobAnswer
from lab.scene import ANA, BEN, GPU0, Disk, FakeSweep, job, process, scene, step, stepd

any_one = st.integers(0, 11)
GRACE = 6


def pick(things, number):
    things = list(things)
    return things[number % len(things)] if things else None


class Node(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.ids, self.disk = 10.0, itertools.count(1), Disk()
        self.jobs, self.steps, self.stepds, self.processes = {}, {}, {}, {}  # The truth.
        self.step_records, self.job_records, self.sweeps = {}, {}, []

    def new_pid(self):
        """The lowest that is free, so that pids are reused all the time."""
        self.now += 0.125
        return next(pid for pid in itertools.count(11) if pid not in self.processes and pid not in self.stepds)

    def running(self):
        return [id for id, truth in self.jobs.items() if truth.ended is None]

    @initialize(user=st.sampled_from([ANA, BEN]), keep=st.booleans())
    def begin(self, user, keep):
        self.start_job(user)
        self.start_step(0, keep, True, True)

    @rule(user=st.sampled_from([ANA, BEN]))
    def start_job(self, user):
        id = next(self.ids)
        self.jobs[id] = self.job_records[id] = job(id, uid=user, began=self.now)

    @rule(which=any_one, keep=st.booleans(), recorded=st.sampled_from([True, True, False]), gpu=st.booleans())
    def start_step(self, which, keep, recorded, gpu):
        if (owner := pick(self.running(), which)) is None:
            return
        id, pid, uid = next(self.ids), self.new_pid(), self.jobs[owner].uid
        self.stepds[pid] = stepd().but(pid=pid, start=int(self.now * TICKS_PER_SECOND))
        self.steps[id] = step(id, owner, None, uid=uid, born=self.now, keep=keep, stepd=self.stepds[pid].key)
        self.step_records.update({id: self.steps[id]} if recorded else {})
        task = self.add(pid, id, gpu, stubborn=False, doomed=False)
        for holds in {gpu, False}:
            self.fork(list(self.processes).index(task), holds, True, False)

    def add(self, parent, id, gpu, stubborn, doomed, **facts):
        pid, of = self.new_pid(), self.steps[id]
        seen = process(pid, id, started=self.now, ppid=parent, uid=of.uid, job=of.job, handles_term=stubborn, **facts)
        seen = seen.but(devices=GPU0 if gpu else frozenset())
        self.processes[pid] = SimpleNamespace(seen=seen, step=id, stubborn=stubborn, doomed=doomed, terms=[])
        return pid

    @rule(which=any_one, gpu=st.booleans(), stubborn=st.booleans(), forked=st.booleans())
    def fork(self, which, gpu, stubborn, forked):
        parent = pick(self.processes.values(), which)
        if parent and (parent.step in self.step_records or parent.seen.job in self.running()):
            self.add(parent.seen.pid, parent.step, gpu, stubborn, parent.doomed, forked=forked)

    @rule(which=any_one, opens=st.booleans())
    def work(self, which, opens):
        if each := pick(self.processes.values(), which):
            each.seen = each.seen.but(cpu=each.seen.cpu + 1, devices=GPU0 if opens else each.seen.devices)

    @rule()
    def daemons_open_gpus(self):
        for each in (each for each in self.processes.values() if each.seen.ppid == 1):
            each.seen = each.seen.but(devices=GPU0)

    @rule(which=any_one)
    def exit(self, which):
        if pid := pick(self.processes, which):
            self.remove(pid)

    def remove(self, pid):
        del self.processes[pid]
        for child in (each for each in self.processes.values() if each.seen.ppid == pid):
            child.seen = child.seen.but(ppid=1)

    def line(self, each):
        return [each, *(self.line(self.processes[each.seen.ppid]) if each.seen.ppid in self.processes else ())]

    @rule(which=any_one, swept=st.sampled_from([True, True, False]), failed=st.booleans())
    def end_step(self, which, swept, failed):
        if live := pick((each for each in self.steps.values() if each.ended is None), which):
            self.close(live, swept, failed)

    def close(self, live, swept, failed):
        """What holds a GPU at this moment is the step's, with what is above it and all below those."""
        for task in [pid for pid, each in self.processes.items() if each.seen.ppid == live.stepd[0]]:
            self.remove(task)
        del self.stepds[live.stepd[0]]
        self.steps[live.id] = live.but(ended=self.now, failures=((0, 9, self.now),) * failed)
        self.step_records.update({live.id: self.steps[live.id]} if live.id in self.step_records else {})
        own = [each for each in self.processes.values() if each.step == live.id and not live.keep]
        tops = [self.line(each)[-1] for each in own if each.seen.devices]
        for each in own:
            each.doomed = any(self.line(each)[-1] is top for top in tops)
        if swept:
            self.sweep(table.AFTER_STEP, live.job, live.id)

    @rule(which=any_one, has_epilog=st.sampled_from([True, True, False]))
    def end_job(self, which, has_epilog):
        if (id := pick(self.running(), which)) is None:
            return
        for live in [each for each in self.steps.values() if each.job == id and each.ended is None]:
            self.close(live, True, False)
        self.now += 0.125
        self.jobs[id] = self.jobs[id].but(ended=self.now)
        if has_epilog:
            self.job_records[id] = self.jobs[id]
            self.sweep(table.EPILOG, id)

    @rule(which=any_one, of_job=st.booleans())
    def lose_a_record(self, which, of_job):
        records = self.job_records if of_job else self.step_records
        records.pop(pick(records, which), None)

    @rule()
    def health(self):
        answers = {
            id: JobAnswer(state="?", over=bool(each.ended), asked=self.now, started=each.began, ended=each.ended)
            for id, each in self.jobs.items()
        }
        self.sweep(table.HEALTH, None, answers=answers)

    def sweep(self, kind, job, step=None, **facts):
        options = {"hook": kind, "call": {"job": job, "step": step, "time": self.now}, **facts}
        self.sweeps.append((FakeSweep(self.disk, lambda: self.now, self.send), options))
        self.turn(self.sweeps[-1])

    @rule(which=any_one)
    def kill_a_sweep(self, which):
        if each := pick(self.sweeps, which):
            self.retire(each)

    def retire(self, each):
        each[0].history.die()
        self.sweeps.remove(each)

    @rule(seconds=st.sampled_from([0.25, 1, 3, 7]))
    def wait(self, seconds):
        self.now += seconds
        for each in list(self.sweeps):
            self.turn(each)

    def turn(self, each):
        things = (*self.stepds.values(), *self.step_records.values(), *self.job_records.values())
        seen = [truth.seen for truth in self.processes.values()]
        if not each[0].turn(scene(*seen, *things, now=self.now, settings={"grace_seconds": GRACE}, **each[1])):
            self.retire(each)

    def send(self, pid, start, number, *wake):
        each = self.processes.get(pid)
        if each is None or each.seen.start != start:
            return False
        assert each.doomed or each.seen.job not in self.running(), "signalled while its owner runs"
        if number == signal.SIGTERM:
            assert not each.terms, "a second SIGTERM"
            each.terms.append(self.now)
        else:
            assert self.now >= max(each.terms, default=0) + 1, "no second between SIGTERM and SIGKILL"
        if number == signal.SIGKILL or not each.stubborn:
            self.remove(pid)
        return True

    def teardown(self):
        """Every leak of a finished job goes. One whose record was lost is known only if it holds a GPU."""
        self.health()
        self.wait(GRACE + 1)
        while self.running():
            self.end_job(0, True)
            while len(self.sweeps) > 1:  # They would all do the same work.
                self.kill_a_sweep(0)
        self.health()
        for _ in range(12):
            self.wait(GRACE + 1)
        assert not [each for each in self.processes.values() if each.seen.devices and not self.is_unknowable(each)]
        assert not [each for each in self.processes.values() if each.step in self.step_records]

    def is_unknowable(self, each):
        top = self.line(each)[-1].seen
        return each.step not in self.step_records and top.started > self.jobs[top.job].ended


TestHistories = Node.TestCase
TestHistories.settings = settings(
    derandomize=True, database=None, deadline=None, max_examples=300, stateful_step_count=40,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
