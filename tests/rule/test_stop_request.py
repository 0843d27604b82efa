"""How did a leftover's owner end: after a request to stop, in a crash, or neither? And when does its grace begin?"""

from signal import SIGCONT, SIGHUP, SIGKILL, SIGRTMIN, SIGSEGV, SIGTERM, SIGUSR1, SIGWINCH

import pytest

from gpuleash.hooks import table
from gpuleash.model import GRACE_BEGAN, NEVER, SEEN, Command
from lab.scene import (
    BATCH,
    CRASH,
    EPILOG,
    HEALTH,
    KILLED,
    NOW,
    RANK_WATCH,
    STUCK,
    WORKER,
    answer,
    decisions,
    helper,
    job,
    noted,
    process,
    scene,
    step,
    stepd,
)

NEITHER, REQUEST, CRASHED, MISSED = (
    {},
    {"may_have_had_request": True},
    {"owner_crashed": True},
    {"missed_request": True},
)


def sent(*numbers, **facts):
    return step(signals=frozenset(numbers), **facts)


def died(status, task=0, **facts):
    return step(failures=((task, status, NOW),), **facts)


def run(**pids):
    facts = {name: frozenset(each) if isinstance(each, list) else each for name, each in pids.items()}
    return {"command": Command(**{"pid": 50, "ended_at": 99.0} | facts)}


# What is known of pid 100's owner.
ENDS = {
    "a step that ended by itself": ([process(), step()], {}, NEITHER),
    "no step": ([process(of=0, job=1), job(ended=NOW)], EPILOG, NEITHER),

    "a cancelled step": ([process(), sent(SIGCONT, SIGTERM)], {}, REQUEST),
    "a daemon, which Slurm's signal may have missed": ([process(session=100), sent(SIGTERM)], {}, REQUEST),
    "one born since": ([process(started=NOW), sent(SIGTERM)], {}, REQUEST),
    "sbatch --signal=USR1": ([process(), sent(SIGUSR1)], {}, REQUEST),
    "a real-time signal": ([process(), sent(SIGRTMIN + 1)], {}, REQUEST),
    "a signal that asks nothing": ([process(), sent(SIGWINCH, SIGCONT)], {}, NEITHER),
    "a step that is still being cancelled": ([process(), sent(SIGTERM, ended=None), stepd()], CRASH, REQUEST),
    "a step whose slurmstepd died": ([process(), step(ended=None), job(ended=NOW)], EPILOG, REQUEST),

    "its task died of SIGTERM": ([process(), died(SIGTERM)], {}, REQUEST),
    "or of SIGQUIT, with a core": ([process(), died(0x83)], {}, REQUEST),
    "or exited as a shell does after one": ([process(), died((128 + SIGTERM) << 8)], {}, REQUEST),
    "or after SIGHUP": ([process(), died((128 + SIGHUP) << 8)], {}, REQUEST),
    "another task died of SIGTERM": ([process(), died(SIGTERM, task=1)], {}, REQUEST),
    "its task died of SIGTERM in a running step": ([process(), died(SIGTERM, ended=None), stepd()], CRASH, REQUEST),

    "its task died of SIGSEGV": ([process(), died(SIGSEGV)], {}, CRASHED),
    "in a running step": ([process(), died(SIGSEGV, ended=None), stepd()], CRASH, CRASHED),
    "it exited as a shell does after SIGKILL": ([process(), died((128 + SIGKILL) << 8)], {}, CRASHED),
    "it exited 15": ([process(), died(15 << 8)], {}, NEITHER),
    "it exited as `timeout` does": ([process(), died(124 << 8)], {}, NEITHER),
    "it exited 255": ([process(), died(255 << 8)], {}, NEITHER),
    "another task died of SIGSEGV": ([process(), died(SIGSEGV, task=1)], {}, NEITHER),
    "Slurm's SIGKILL after its SIGTERM": ([process(), died(SIGKILL, signals=frozenset({SIGTERM}))], {}, REQUEST),
    "the batch script was killed": ([process(), died(SIGKILL, number=BATCH), job(ended=NOW)], EPILOG, CRASHED),
    "a step that its job outlived was": ([process(), died(SIGKILL, keep=True), job(ended=NOW)], EPILOG, NEITHER),

    "a dead rank's worker in a step that was warned": (
        [process(**WORKER | STUCK, handles_term=True), sent(SIGUSR1, ended=None, reap_at="rank"), stepd()],
        RANK_WATCH, NEITHER,
    ),
    "a task that Slurm's SIGKILL missed": ([process(ppid=11, name="a b"), step(ended=None), stepd()], KILLED, MISSED),

    "under run, with no request": ([process()], run(), NEITHER),
    "after a crash": ([process()], run(crashed=True), CRASHED),
    "one that had its SIGTERM": ([process()], run(had_sigterm=[100]), {"sigterm_at": 99}),
    "one that may have had a request": ([process()], run(may_have_had_request=[100]), REQUEST),
    "a holder that missed one": ([process()], run(missed_request=[100], left_a_holder=True), MISSED),
    "a filter for its output that did": ([helper(100)], run(missed_request=[100], left_a_holder=True), NEITHER),
    "the command itself": ([helper(100)], run(missed_request=[100], left_a_holder=True, pid=100), MISSED),
    "anything, where there is no holder": ([helper(100)], run(missed_request=[100]), MISSED),
}  # fmt: skip


@pytest.mark.parametrize("name", ENDS)
def test_how_its_owner_ended(name):
    things, options, expected = ENDS[name]
    found = decisions(scene(*things, **options))[100]
    assert found.action == "end"
    facts = ("sigterm_at", "may_have_had_request", "missed_request", "owner_crashed")
    assert {fact: getattr(found, fact) for fact in facts if getattr(found, fact)} == expected


WARNED = sent(SIGUSR1, ended=60.0), job(gpus="0,1")


def next_step(gpus):
    return [step(2, ended=None, gpus=gpus), stepd(2)], {
        "hook": table.BEFORE_STEP,
        "call": {"step": 2},
        "waiting_job": 1,
    }


# When the grace begins for pid 100, which is on GPU 0, and whose step ended at 60 after a warning.
GRACES = {
    "not at its step's end": ([], {}, NEVER),
    "nor at the timer's run": ([], HEALTH | {"answers": {1: answer("RUNNING")}}, NEVER),
    "nor when a step wants another GPU": (*next_step("1"), NEVER),
    "when a step wants its GPU": (*next_step("0"), NOW),
    "and not again for the step after": (
        next_step("0")[0], next_step("0")[1] | {"history": noted(GRACE_BEGAN, process(), 70.0)}, 70,
    ),
    "when its job ends": ([job(ended=90.0)], EPILOG, 90),
    "at its step's end, if the job is being cancelled": ([], {"answers": {1: answer("COMPLETING")}}, 60),
}  # fmt: skip


@pytest.mark.parametrize("name", GRACES)
def test_a_save_after_a_warning_has_as_long_as_nobody_needs_its_gpu(name):
    things, options, expected = GRACES[name]
    seen = noted(SEEN, process(), 60.0)
    found = decisions(scene(process(), *WARNED, *things, **options | {"history": seen | options.get("history", {})}))[
        100
    ]
    assert (found.action, found.since) == ("end", expected)
