"""The kill rule over random nodes. Each property is stated from the generated facts, not through the rule's code."""

import copy

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuleash import moments
from gpuleash.model import JobAnswer, Snapshot
from gpuleash.moments import Moment
from gpuleash.node.proc import Process
from gpuleash.node.state import Job, Records, Step
from gpuleash.rule.decide import END, decide
from gpuleash.settings import Settings

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)
USERS, JOBS, SYSTEM = (1000, 1001), (1, 2, 3), (0, 117, 65534, 62000)
NOT_OF_ONE_TASK = [moments.PROLOG, moments.EPILOG, moments.BEFORE_STEP, moments.AFTER_STEP, *moments.COMMANDS]
NOW = 100


def make_step(number, job, uid, ended=0, keep=False, interactive=False):
    fields = {"node": "n", "job": job, "step": number, "uid": uid, "stepd": 10 + number, "stepd_start": 1, "socket": ""}
    flags = {"keep": int(keep), "interactive": int(interactive), "gentle": 0}
    return Step(number, {key: str(value) for key, value in (fields | flags | {"born": 5000, "ended": ended}).items()})


@st.composite
def nodes(draw, names=NOT_OF_ONE_TASK):
    def one(*choices):
        return draw(st.sampled_from(choices))

    recorded = Records()
    recorded.first_hook = one(None, 1.0, 50.0)
    recorded.jobs = [Job(job, "n", one(None, 2.0, 90.0), one(False, False, True)) for job in JOBS if one(True, False)]
    moment = Moment(one(*names), node="n", job=one(*JOBS), step=one(1, 2, 3, 4), task=0, time=NOW)
    snapshot = Snapshot(moment, recorded, 1000)
    snapshot.tree[1] = Process(1, 0, 0, "init")
    for number in range(1, 5):
        state = one("live", "ended", "ended", "killed")
        step = make_step(number, one(*JOBS), one(0, *USERS), 80000 * (state == "ended"), one(0, 0, 1), one(0, 0, 1))
        recorded.steps[number] = step
        if state == "live":
            snapshot.live.add(number)
        if state == "live" or (state == "ended" and one(True, False)):
            snapshot.stepds[step.stepd] = step
            snapshot.tree[step.stepd] = Process(step.stepd, 1, 0, "slurmstepd")
    snapshot.answers = {job: JobAnswer("?", one(True, False), NOW, one(None, 90.0)) for job in JOBS if one(True, False)}
    snapshot.jobless = {uid: NOW for uid in USERS if one(True, False)}
    for pid in range(100, 100 + draw(st.integers(1, 10))):
        snapshot.suspects[pid] = snapshot.tree[pid] = Process(
            pid, one(1, 1, *snapshot.tree), one(*USERS, *USERS, *SYSTEM), one("python", "tmux: server", "systemd"),
            mark=one(0, 0, 1, 2, 3, 4, 99) << 16 | one(0, 1), start=one(1000, 9500, None), job=one(None, *JOBS),
            devices=one(frozenset(), frozenset({"nvidia0"})), terminal=one(False, False, True), program="/bin/x",
        )  # fmt: skip
    chosen = Settings(reap_at=one("step", "step", "job"), scope=one("all", "gpu"), unowned=one("report", "reap"))
    return snapshot, chosen


def condemned(snapshot, chosen):
    return [verdict.process for verdict in decide(snapshot, chosen) if verdict.action == END]


def line_of(process, snapshot):
    return [process, *(line_of(snapshot.tree[process.ppid], snapshot) if process.ppid else [])]


def owner(process, snapshot):
    under = [snapshot.stepds[p.pid] for p in line_of(process, snapshot) if p.pid in snapshot.stepds]
    marked = snapshot.records.steps.get(process.mark >> 16)
    return under[0] if under else marked if marked and marked.uid == process.uid else None


def may_be_over(job, snapshot):
    had_epilog = any(record.job == job and record.ended for record in snapshot.records.jobs)
    return had_epilog or (job in snapshot.answers and snapshot.answers[job].over)


@seeded
@given(nodes())
def test_nothing_of_a_live_step_is_condemned(node):
    snapshot, _ = node
    assert not [p for p in condemned(*node) if (step := owner(p, snapshot)) and step.id in snapshot.live]


@seeded
@given(nodes([moments.AFTER_TASK]))
def test_a_crash_condemns_only_that_tasks_orphans(node):
    snapshot, _ = node
    for process in condemned(*node):
        if (step := owner(process, snapshot)) and step.id in snapshot.live:
            assert process.mark == snapshot.moment.step << 16 | snapshot.moment.task
            assert not any(p.pid in snapshot.stepds for p in line_of(process, snapshot))


@seeded
@given(nodes())
def test_nothing_is_condemned_without_evidence(node):
    snapshot, chosen = node
    for process in condemned(*node):
        assert process.start is not None
        if owner(process, snapshot):
            continue
        assert process.uid in USERS
        by_environment = any(p.uid == process.uid and may_be_over(p.job, snapshot) for p in line_of(process, snapshot))
        unowned = chosen.unowned == "reap" and process.devices and process.uid in snapshot.jobless
        assert (by_environment and not process.terminal) or unowned


@seeded
@given(nodes())
def test_what_belongs_to_a_job_outlives_its_step(node):
    snapshot, chosen = node
    for process in condemned(*node):
        if (step := owner(process, snapshot)) and (step.keep or chosen.reap_at == "job"):
            assert may_be_over(step.job, snapshot)


@seeded
@given(nodes())
def test_an_exempt_user_is_never_condemned(node):
    node[0].exempt_uids = {USERS[0]}
    assert USERS[0] not in [process.uid for process in condemned(*node)]


@seeded
@given(nodes())
def test_a_plain_leak_is_condemned_whatever_else_is_there(node):
    """Without this, a rule that spared everything would pass the others."""
    snapshot, chosen = node
    snapshot.records.steps[9] = make_step(9, 9, USERS[0], ended=80000)
    snapshot.records.jobs.append(Job(9, "n", 90.0))
    leak = Process(999, 1, USERS[0], "python", mark=9 << 16, start=1000, devices=frozenset({"nvidia1"}))
    snapshot.suspects[999] = snapshot.tree[999] = leak
    assert leak in condemned(snapshot, chosen)


@seeded
@given(nodes())
def test_it_gives_one_verdict_per_process_and_changes_nothing(node):
    snapshot, _ = node
    before = copy.deepcopy([vars(process) for process in snapshot.tree.values()])
    assert [verdict.process.pid for verdict in decide(*node)] == list(snapshot.suspects)
    assert [vars(process) for process in snapshot.tree.values()] == before
