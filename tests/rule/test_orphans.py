"""What an orphan is, and what ReapAt=parent makes of it. Ana's step 1 is running."""

import pytest

from gpuleash.hooks import table
from gpuleash.kill import orphans
from gpuleash.model import COMMAND_RUNS, SEEN, Command
from lab.scene import (
    ALL_GPUS,
    ANA,
    BEN,
    NOW,
    RANK_WATCH,
    STUCK,
    WORKER,
    connect,
    decisions,
    helper,
    job,
    noted,
    nvml,
    process,
    scene,
    schedule,
    step,
    stepd,
    verdicts,
)

LIVE = step(ended=None), stepd(), job()
BY_PARENT = RANK_WATCH | {"settings": {"reap_at": "parent"}}
CUDA = WORKER["devices"]


def roots(pid, **facts):
    return process(pid, of=0, uid=0, session=50, devices=frozenset()).but(**facts)


# The pids of each orphan's tree, with the orphan first.
TREES = {
    "a holder": ([process()], {}, [[100]]),
    "with all below it": ([helper(102, ppid=101), process(101, ppid=100), process()], {}, [[100, 101, 102]]),
    "a launcher above its ranks": ([process(ppid=101), process(102, ppid=101), helper()], {}, [[101, 100, 102]]),
    "two": ([process(), process(101)], {}, [[100], [101]]),
    "not one with no GPU": ([helper(), helper(102, ppid=101)], {}, []),
    "nor a monitor": ([process(devices=ALL_GPUS)], nvml(), []),
    "nor a task": ([process(ppid=11)], {}, []),
    "nor a login's command": ([process(of=0, ppid=101), helper(of=0, ppid=9), roots(9, name="sshd")], {}, []),
    "nor what gpuleash was started from": ([process(ppid=101), helper()], {"own": frozenset({101})}, []),
    "nor what runs in a tmux pane": (
        [process(ppid=102), helper(102, ppid=101, session=102, terminal=True), helper(program="/bin/tmux")], {}, [],
    ),
    "nor in a container": ([process(ppid=101, contained=True), helper()], {}, []),
    "a pane is no part of an orphan": (
        [process(), helper(ppid=100, session=101, terminal=True), helper(102, ppid=100, session=102)], {}, [[100, 102]],
    ),
    "nor is another user's process": ([process(), helper(ppid=100, uid=BEN)], {}, [[100]]),
    "one that systemd --user has adopted": ([helper(9, of=0, name="systemd"), process(ppid=9)], {}, [[100]]),

    "root's engine": ([roots(100, devices=CUDA, session=100)], {}, [[100]]),
    "root's launcher": ([roots(101), roots(100, ppid=101, devices=CUDA)], {}, [[101, 100]]),
    "root's worker that is blocked for good": ([process(of=0, uid=0, **STUCK)], {}, [[100]]),
    "not DCGM, which uses no CUDA": ([process(of=0, uid=0)], {}, []),
    "nor sshd, above root's trainer": ([roots(101, session=101), roots(100, ppid=101, devices=CUDA)], {}, []),
    "a person's launcher may lead a session": ([helper(session=101), process(ppid=101)], {}, [[101, 100]]),
}  # fmt: skip


@pytest.mark.parametrize("name", TREES)
def test_trees(name):
    things, options, expected = TREES[name]
    snapshot = scene(*LIVE, *things, **RANK_WATCH | options)
    trees = orphans.find(decisions(snapshot), snapshot)
    assert sorted([each.process.pid for each in tree] for tree in trees) == expected


def asked(reap_at):
    return step(ended=None, reap_at=reap_at), stepd(), job()


ENDS, STAYS = "end parent-gone", "spare orphan"
UNDER_RUN = {"command": Command(pid=50, ended_at=COMMAND_RUNS), "adopters": frozenset({40})}

# What pid 100 is.
VERDICTS = {
    "by the site's setting": ([process(), *LIVE], BY_PARENT, ENDS),
    "by its step's wish": ([process(), *asked("parent")], RANK_WATCH, ENDS),
    "a wish for rank takes nothing away": ([process(), *asked("rank")], BY_PARENT, ENDS),
    "a wish to keep does": ([process(), *asked("job")], BY_PARENT, STAYS),
    "not under ReapAt=rank": ([process(), *asked("rank")], RANK_WATCH, STAYS),
    "nor by default": ([process(), *LIVE], RANK_WATCH, STAYS),
    "a launcher": ([helper(100), process(101, ppid=100), *LIVE], BY_PARENT, ENDS),
    "an engine's helper": ([helper(100, ppid=101), process(101), *LIVE], BY_PARENT, ENDS),
    "or a gone engine's": ([helper(100), *LIVE], BY_PARENT | {"history": noted(SEEN, process())}, ENDS),
    "not a daemon with no GPU": ([helper(100), *LIVE], BY_PARENT, "spare step-live"),
    "nor a task": ([process(ppid=11), *LIVE], BY_PARENT | {"history": noted(SEEN, process())}, "spare step-live"),
    "nor what an ended step keeps": ([process(), step(keep=True), job()], BY_PARENT, "spare kept-for-job"),
    "nor one of no job": ([process(of=0), *LIVE], BY_PARENT, "report unowned"),
    "nor an exempt user's": (
        [process(), *LIVE],
        RANK_WATCH | {"settings": {"reap_at": "parent", "exempt_users": ("a",)}, "exempt_as": {ANA: {"a": True}}},
        "spare exempt",
    ),
    "a dead rank's worker keeps its own reason": ([process(**WORKER | STUCK), *LIVE], BY_PARENT, "end dead-rank"),
    "under run, the keeper's child": ([process(of=0, ppid=40)], UNDER_RUN, ENDS),
    "root's too": ([process(of=0, ppid=40, uid=0)], UNDER_RUN, ENDS),
    "but not the command's": ([process(of=0, ppid=50), helper(50, of=0, ppid=40)], UNDER_RUN, "spare step-live"),
}  # fmt: skip


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict(name):
    things, options, expected = VERDICTS[name]
    assert verdicts(scene(*things, **options))[100] == expected


def test_a_connection_spares_none():
    things, options = connect(*LIVE, process(), process(101, ppid=11), calls=[(101, 100)], **BY_PARENT)
    assert verdicts(scene(*things, **options))[100] == ENDS


def test_one_that_works_gets_sigterm_at_once_and_its_grace_from_then():
    orphaned = {"later": {7: {"things": [process(waits_for_work=True, started=NOW)]}}}
    assert schedule(helper(ppid=11), *LIVE, **orphaned, **BY_PARENT) == {100: [("TERM", 7), ("KILL", 37)]}


@pytest.mark.parametrize(
    ("facts", "options", "expected"),
    [
        (WORKER, {}, True),
        (WORKER | {"forked": False}, {}, False),
        (WORKER | {"has_context": True}, {}, False),
        (WORKER, nvml({100: [0]}), False),
        ({"forked": True}, {}, False),
    ],
)
def test_whether_it_only_inherited_its_gpu(facts, options, expected):
    snapshot = scene(process(**facts), *LIVE, hook=table.STATUS, **options)
    assert orphans.only_inherited_its_gpu(decisions(snapshot)[100], snapshot) is expected
