"""Has a leftover had a request to stop already? A SIGTERM counts only where it is known to have arrived."""

from signal import SIGCONT, SIGHUP, SIGKILL, SIGRTMIN, SIGSEGV, SIGTERM, SIGUSR1, SIGWINCH

import pytest

from gpuleash.model import Command
from lab.scene import (
    CRASH,
    EPILOG,
    KILLED,
    NOW,
    RANK_WATCH,
    STUCK,
    WORKER,
    decisions,
    helper,
    job,
    process,
    scene,
    step,
    stepd,
)

KNOWN, MAYBE, NONE, MISSED = (99, False, False), (None, True, False), (None, False, False), (None, False, True)
CANCELLED = step(signals=((SIGCONT, 98.0), (SIGTERM, 99.0)), orphans=frozenset({11, 50}))
DAEMON = process(session=100)


def sent(number, time=99.0, **facts):
    return step(signals=((number, time),), **facts)


def died(status, task=0, **facts):
    return step(failures=((task, status, NOW),), **facts)


def run(**pids):
    facts = {name: frozenset(each) if isinstance(each, list) else each for name, each in pids.items()}
    return {"command": Command(**{"pid": 50, "ended_at": 99.0} | facts)}


# For pid 100: when it had a SIGTERM, whether it may have had a request, and whether it missed one.
TABLE = {
    "a step that ended by itself": ([process(), step()], {}, NONE),
    "no step": ([process(of=0, job=1), job(ended=NOW)], EPILOG, NONE),

    "a cancelled step": ([process(), CANCELLED], {}, KNOWN),
    "one born as it was cancelled": ([process(started=99), CANCELLED], {}, KNOWN),
    "one born since": ([process(started=99.5), CANCELLED], {}, NONE),
    "one that was an orphan by then": ([process(), CANCELLED.but(orphans=frozenset({11, 100}))], {}, NONE),
    "the child of one": ([process(ppid=50), helper(50), CANCELLED], {}, NONE),
    "one that linuxproc cannot see": ([process(name="a b"), CANCELLED], {}, NONE),
    "the child of such a one": ([process(ppid=101), helper(name="tmux: server"), CANCELLED], {}, NONE),
    "with no list of the orphans": ([process(), CANCELLED.but(orphans=frozenset({50}))], {}, MAYBE),
    "with a list from an earlier SIGCONT": (
        [process(), CANCELLED.but(signals=((SIGCONT, 97.0), (SIGTERM, 99.0)))], {}, MAYBE,
    ),
    "scancel --signal=TERM, which sends no SIGCONT": ([process(), sent(SIGTERM, orphans=frozenset({11}))], {}, MAYBE),

    "sbatch --signal=USR1": ([process(), sent(SIGUSR1)], {}, MAYBE),
    "a real-time signal": ([process(), sent(SIGRTMIN + 1)], {}, MAYBE),
    "a signal that asks nothing": ([process(), sent(SIGWINCH)], {}, NONE),
    "one from a whole grace before": ([process(), sent(SIGUSR1, 69.5)], {}, NONE),
    "one from within it": ([process(), sent(SIGUSR1, 70.0)], {}, MAYBE),
    "one within a second, with no grace": ([process(), sent(SIGUSR1, 99.0)], {"settings": {"grace_seconds": 0}}, MAYBE),
    "one from before that second": ([process(), sent(SIGUSR1, 98.5)], {"settings": {"grace_seconds": 0}}, NONE),
    "a fork": ([process(forked=True), sent(SIGUSR1)], {}, NONE),
    "a daemon": ([DAEMON, sent(SIGUSR1)], {}, NONE),
    "one that handles SIGTERM": ([DAEMON.but(handles_term=True), sent(SIGUSR1)], {}, MAYBE),
    "or may": ([DAEMON.but(handles_term=None), sent(SIGUSR1)], {}, MAYBE),
    "one that handles it, when none was sent": ([process(handles_term=True), step()], {}, NONE),
    "where the step's session is not known": ([DAEMON, sent(SIGUSR1, session=0)], {}, MAYBE),

    "its task died of SIGTERM": ([process(), died(SIGTERM)], {}, MAYBE),
    "or of SIGQUIT, with a core": ([process(), died(0x83)], {}, MAYBE),
    "or exited as a shell does after one": ([process(), died((128 + SIGTERM) << 8)], {}, MAYBE),
    "or after SIGHUP": ([process(), died((128 + SIGHUP) << 8)], {}, MAYBE),
    "or after SIGKILL": ([process(), died((128 + SIGKILL) << 8)], {}, NONE),
    "its task died of SIGSEGV": ([process(), died(SIGSEGV)], {}, NONE),
    "its task exited 15": ([process(), died(15 << 8)], {}, NONE),
    "another task died of SIGTERM": ([process(), died(SIGTERM, task=1)], {}, NONE),
    "its task did, long before the job's end": ([process(), died(SIGTERM, ended=60.0), job(ended=NOW)], EPILOG, NONE),
    "or within a grace of it": ([process(), died(SIGTERM, ended=70.0), job(ended=NOW)], EPILOG, MAYBE),

    "its task died of SIGTERM in a running step": ([process(), died(SIGTERM, ended=None), stepd()], CRASH, MAYBE),
    "or of SIGSEGV": ([process(), died(SIGSEGV, ended=None), stepd()], CRASH, NONE),
    "a step that is still being cancelled": ([process(), CANCELLED.but(ended=None), stepd()], CRASH, MAYBE),
    "a dead rank's worker in a step that was warned": (
        [process(**WORKER | STUCK, handles_term=True), sent(SIGUSR1, ended=None, by_rank=True), stepd()],
        RANK_WATCH, NONE,
    ),
    "a task that Slurm's SIGKILL missed": ([process(ppid=11, name="a b"), step(ended=None), stepd()], KILLED, MISSED),

    "under run, with no request": ([process()], run(), NONE),
    "one that had its SIGTERM": ([process()], run(had_sigterm=[100]), KNOWN),
    "one that may have had a request": ([process()], run(may_have_had_request=[100]), MAYBE),
    "a holder that missed one": ([process()], run(missed_request=[100], left_a_holder=True), MISSED),
    "a filter for its output that did": ([helper(100)], run(missed_request=[100], left_a_holder=True), NONE),
    "the command itself": ([helper(100)], run(missed_request=[100], left_a_holder=True, pid=100), MISSED),
    "anything, where there is no holder": ([helper(100)], run(missed_request=[100]), MISSED),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLE)
def test_requests(name):
    things, options, expected = TABLE[name]
    found = decisions(scene(*things, **options))[100]
    assert found.action == "end"
    assert (found.sigterm_at, found.may_have_had_request, found.missed_request) == expected
