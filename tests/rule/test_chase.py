"""A SIGKILL that misses a fork goes on to its program's new forks only if none of them can be running work."""

import pytest

from gpuleash.kill import chase
from gpuleash.model import KILL, TERM, Signal
from lab.scene import BEN, NOW, decisions, helper, process, scene, step, stepd

FORK = {"forked": True, "stack": 7}
MISSED, OVER = process(**FORK), step(ended=50.0)

# The scene, the signals that were due, those that arrived, and the pid whose forks are followed.
TABLE = {
    "a fork of a step that is over": ([MISSED, OVER], {100: KILL}, [], 100),
    "one that the signal reached": ([MISSED, OVER], {100: KILL}, [100], None),
    "one that was due only SIGTERM": ([MISSED, OVER], {100: TERM}, [], None),
    "a program that is no fork": ([MISSED.but(forked=False), OVER], {100: KILL}, [], None),
    "a fork whose stack is not shown": ([MISSED.but(stack=0), OVER], {100: KILL}, [], None),
    "a fork in a step that runs on": ([MISSED, step(ended=None), stepd()], {100: KILL}, [], None),
    "a fork with no mark": ([process(of=0, **FORK), OVER], {100: KILL}, [], None),
    "a fork with the mark of another user's step": ([MISSED.but(uid=BEN), OVER], {100: KILL}, [], None),
    "beside its maker, which stays": ([MISSED, helper(stack=7), OVER], {100: KILL}, [], None),
    "beside a sibling that has time left": ([MISSED, process(101, **FORK), OVER], {100: KILL, 101: TERM}, [101], None),
    "beside a process that could not be read": ([MISSED, helper(unseen="hangs"), OVER], {100: KILL}, [], None),
    "beside a sibling that got SIGKILL": ([MISSED, process(101, **FORK), OVER], {100: KILL, 101: KILL}, [101], 100),
    "beside a sibling that is exiting": ([MISSED, helper(exiting=True, **FORK), OVER], {100: KILL}, [], 100),
    "beside another program of its task": ([MISSED, helper(stack=8), OVER], {100: KILL}, [], 100),
    "beside another task's with the same address": ([MISSED, helper(task=1, stack=7), OVER], {100: KILL}, [], 100),
}


@pytest.mark.parametrize("row", TABLE)
def test_which_missed_signal_is_followed(row):
    things, kinds, arrived, expected = TABLE[row]
    snapshot = scene(*things)
    due = {pid: Signal(leftover=decisions(snapshot)[pid], kind=kind, due=NOW) for pid, kind in kinds.items()}
    followed = chase.one_to_follow(list(due.values()), [due[pid] for pid in arrived], snapshot)
    assert followed is due.get(expected)
