"""The limits that the manual states, each with its way out. They are meant, so write no code to get round one."""

import pytest

from gpuleash.hooks import table
from gpuleash.kill import on_request, rule
from gpuleash.model import Request, Socket
from lab.scene import (
    ANA,
    BEN,
    EPILOG,
    GPU1,
    HEALTH,
    NOW,
    PIPE,
    RANK_WATCH,
    WORKER,
    connect,
    decisions,
    helper,
    job,
    process,
    scene,
    schedule,
    step,
    stepd,
)

OVER = step(keep=True), job(ended=NOW, gpus="0")
SECOND_JOB = step(2, 2, None, gpus="1"), stepd(2), job(2, gpus="1")
ITS_TASK = process(200, of=2, ppid=12, devices=GPU1)
CUT_SHORT = {100: [("TERM", 30), ("KILL", 31)]}

# Job 2 leans on pid 100 in a way that shows no lasting connection from the same user.
LEANING = {
    "short connections": ([ITS_TASK], {"listening": [100]}),
    "shared memory or FUSE": ([ITS_TASK], {}),
    "another user": (
        [ITS_TASK.but(uid=BEN), step(2, 2, None, uid=BEN), job(2, uid=BEN)],
        {"listening": [100], "calls": [(200, 100)]},
    ),
}


@pytest.mark.parametrize("how", LEANING)
def test_a_finished_jobs_service_goes_though_another_job_leans_on_it(how):
    def signals(service, *more, **settings):
        things, options = connect(service, *OVER, *SECOND_JOB, *LEANING[how][0], *more, **LEANING[how][1])
        return schedule(*things, **EPILOG, **options, settings=settings).get(100)

    assert signals(helper(100))
    # The way out is Scope=gpu if it holds no GPU, and otherwise a job of its own.
    assert not signals(helper(100), scope="gpu")
    assert signals(process(), scope="gpu")
    assert not signals(process(of=3, ppid=13), step(3, 3, None), stepd(3), job(3))


def saves_for(seconds):
    return {"behave": lambda process, time: {"written": time} if time < seconds else None, "scans": (1, seconds)}


def test_a_save_that_outlasts_the_grace_is_asked_to_stop():
    assert schedule(process(), step(), **saves_for(40)) == CUT_SHORT
    # The ways out: with `wait` its step runs on, then --gpuleash=job, and GraceSeconds.
    assert schedule(process(ppid=11), step(ended=None), stepd(), **HEALTH, **saves_for(40)) == {}
    assert schedule(process(), step(keep=True), **saves_for(40)) == {}
    assert schedule(process(), step(), settings={"grace_seconds": 45}, **saves_for(40)) == {}


def silent_for_six_seconds(process, time):
    return {} if time < 6 else {"written": time} if time < 9 else None


def test_a_save_that_is_silent_for_five_seconds_looks_finished():
    options = {"behave": silent_for_six_seconds, "scans": (5, 6, 9)}
    assert schedule(process(), step(), **options) == {100: [("TERM", 5)]}
    # The way out is to `wait` for it, so that its step runs on.
    assert schedule(process(ppid=101), helper(ppid=11), step(ended=None), stepd(), **HEALTH, **options) == {}


MAY_BE_ANOTHERS = {
    "a tmux pane": [process(ppid=101, started=50), helper(program="/bin/tmux")],
    "a daemon's work on that job's GPU": [process(ppid=101, devices=GPU1), helper(sockets=frozenset({1}))],
}


@pytest.mark.parametrize("what", MAY_BE_ANOTHERS)
def test_what_may_be_another_jobs_of_the_same_user_is_spared_until_that_job_ends(what):
    things = *MAY_BE_ANOTHERS[what], *OVER, *SECOND_JOB
    second_job_ends = {40: {"things": [step(2, 2, NOW + 40), job(2, NOW + 40)]}}
    listens = {"sockets": {1: Socket(listens=True)}}
    assert schedule(*things, later=second_job_ends, scans=(5, 31), **EPILOG, **listens)[100][0] == ("TERM", 40)
    # The way out is `reap --orphans`.
    request = Request(uid=ANA, pids=frozenset({100}))
    snapshot = scene(*things, hook=table.REAP_ORPHANS, call={"step": None, "request": request}, **listens)
    (tree,) = on_request.within_reach(request, rule.decide(snapshot), snapshot)
    call = {"step": None, "request": request.but(chosen=frozenset(each.process.key for each in tree))}
    assert schedule(*things, hook=table.REAP_ORPHANS, call=call, **listens)[100][0] == ("TERM", 0)


WORKERS = {
    "polls": ({}, {"behave": lambda process, time: {"wakes": time}}),
    "keeps a connection": ({"blocked_reading": PIPE, "sockets": frozenset({1})}, {"sockets": {1: Socket(local=False)}}),
}


@pytest.mark.parametrize("what", WORKERS)
def test_reap_at_rank_leaves_a_worker_that_polls_or_keeps_a_connection(what):
    facts, options = WORKERS[what]
    worker, live = process(**WORKER, reads=PIPE, writes=PIPE), (step(ended=None, reap_at="rank"), stepd())
    assert schedule(worker.but(blocked_reading=PIPE), *live, **RANK_WATCH)
    assert schedule(worker.but(**facts), *live, scans=(1, 6, 31), **RANK_WATCH, **options) == {}
    # The way out is forks that close the GPU: such a worker stays too, and pins nothing.
    assert decisions(scene(worker, *live))[100].pins
    assert not decisions(scene(worker.but(devices=frozenset()), *live))[100].pins
