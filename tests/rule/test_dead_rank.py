"""ReapAt=rank: what the watcher of a running step may end."""

import pytest

from gpuleash.hooks import table
from gpuleash.model import SEEN, TERM, Settings
from lab.scene import (
    ANA,
    HEALTH,
    PIPE,
    RANK_WATCH,
    STUCK,
    WORKER,
    helper,
    job,
    noted,
    process,
    scene,
    schedule,
    step,
    stepd,
    verdicts,
)

LIVE = step(ended=None), stepd()
STUCK_WORKER = process(**WORKER | STUCK)
BY_RANK = {"settings": {"reap_at": "rank"}}
EXITING = helper(100, forked=True, exiting=True)
SIGNALLED = BY_RANK | {"history": noted(SEEN, process()) | noted(TERM, process())}
ENDS, STAYS = "end dead-rank", "spare dead-rank-worker"

# What pid 100 is to the watcher.
TABLE = {
    "a stuck worker": ([STUCK_WORKER, *LIVE], BY_RANK, ENDS),
    "one of a step that asked for it": ([STUCK_WORKER, step(ended=None, reap_at="rank"), stepd()], {}, ENDS),
    "one under ReapAt=step": ([STUCK_WORKER, *LIVE], {}, STAYS),
    "one that an audit counts": ([STUCK_WORKER, *LIVE], {"settings": {"mode": "audit"}}, ENDS),
    "one of a partition with ReapAt=step": (
        [STUCK_WORKER, *LIVE, job(partition="calm")],
        {"settings": {"reap_at": "rank", "partitions": {"calm": Settings()}}}, STAYS,
    ),
    "an exempt user's": (
        [STUCK_WORKER, *LIVE],
        {"settings": {"reap_at": "rank", "exempt_users": ("a",)}, "exempt_as": {ANA: {"a": True}}}, "spare exempt",
    ),
    "one that the timer finds": ([STUCK_WORKER, *LIVE], BY_RANK | HEALTH, ENDS),
    "one that another hook finds": ([STUCK_WORKER, *LIVE], BY_RANK | {"hook": table.BEFORE_STEP}, STAYS),
    "one of a step that asked to keep what it starts": (
        [STUCK_WORKER, step(ended=None, reap_at="job"), stepd()], BY_RANK | HEALTH, STAYS,
    ),
    "one that is not stuck": ([process(**WORKER), *LIVE], BY_RANK, STAYS),
    "one that was, until it had SIGTERM": (
        [process(**WORKER), *LIVE], BY_RANK | {"history": noted(SEEN, process())}, ENDS,
    ),
    "one that is exiting after its SIGTERM": ([EXITING, *LIVE], SIGNALLED, ENDS),
    "one that is exiting by itself": ([EXITING, *LIVE], BY_RANK, "spare step-live"),
    "one that has closed its GPU since": ([EXITING.but(exiting=False), *LIVE], SIGNALLED, "spare step-live"),
    "one that has become another program": ([EXITING.but(forked=False), *LIVE], SIGNALLED, "spare step-live"),
    "a task that is exiting": ([EXITING.but(ppid=11), *LIVE], SIGNALLED, "spare step-live"),
    "one that has yet to be shown a dead end": ([STUCK_WORKER.but(threads=2), *LIVE], BY_RANK, STAYS),
    "one with a context of its own": ([STUCK_WORKER.but(has_context=True), *LIVE], BY_RANK, "spare orphan"),
    "one whose rank lives": ([STUCK_WORKER.but(ppid=101), process(101, ppid=11), *LIVE], BY_RANK, "spare step-live"),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLE)
def test_verdict(name):
    things, options, expected = TABLE[name]
    assert verdicts(scene(*things, **RANK_WATCH | options))[100] == expected


def test_a_running_steps_process_that_has_adopted_a_dead_ranks_worker_stays():
    adopter = helper(program="/bin/bash", session=50)
    snapshot = scene(STUCK_WORKER.but(ppid=101), adopter, *LIVE, adopters=frozenset({1, 101}), **RANK_WATCH, **BY_RANK)
    assert verdicts(snapshot) == {100: ENDS, 101: "spare step-live"}


def test_a_worker_with_threads_goes_once_it_has_been_idle_for_a_moment():
    sent = schedule(STUCK_WORKER.but(threads=2), *LIVE, **RANK_WATCH, **BY_RANK)
    assert sent == {100: [("TERM", 0.25), ("KILL", 1.25)]}


def test_a_worker_that_its_sigterm_sets_saving_has_a_grace_from_when_it_was_found():
    def behave(process, time):
        return {"blocked_writing": PIPE if time == 2 else frozenset(), "waits_for_work": time > 2}

    assert schedule(STUCK_WORKER, *LIVE, behave=behave, **RANK_WATCH, **BY_RANK) == {100: [("TERM", 2), ("KILL", 32)]}


def test_a_forked_writer_whose_maker_has_exited_is_left_to_finish():
    writer = process(**WORKER, reads=PIPE, writes=PIPE)
    assert schedule(writer, *LIVE, behave=lambda p, time: {"written": time}, **RANK_WATCH, **BY_RANK) == {}


@pytest.mark.parametrize(("reap_at", "expected"), [("step", {}), ("rank", {100: [("TERM", 1), ("KILL", 2)]})])
def test_a_watcher_that_an_audit_began_ends_nothing_once_the_site_enforces_by_step(reap_at, expected):
    enforce = {1: {"settings": {"mode": "enforce", "reap_at": reap_at}}}
    assert schedule(STUCK_WORKER, *LIVE, settings={"mode": "audit"}, later=enforce, **RANK_WATCH) == expected


def test_nor_does_another_hook_end_what_that_audit_noted():
    later = {1: {"settings": {}} | HEALTH, 2: {"hook": table.AFTER_TASK, "call": {"tasks": frozenset({1})}}}
    assert schedule(STUCK_WORKER, *LIVE, settings={"mode": "audit"}, later=later, **RANK_WATCH) == {}
