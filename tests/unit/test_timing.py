"""3. Has it finished? Each schedule runs the real loop on a fake clock, with the default grace of 30 s."""

import pytest

from gpuleash.hooks import table
from gpuleash.model import TERM, GpuMemory, Socket
from gpuleash.node.history import History
from lab.scene import NOW, STUCK, helper, job, process, schedule, step

CRASHED, CANCELLED = step(failures=((0, 9, NOW),)), step(signals=((18, NOW), (15, NOW)), orphans=frozenset({11}))
JOB_OVER = step(keep=True), job(ended=NOW)
PIPE = {"reads": frozenset({1}), "writes": frozenset({1})}
WITH_SOCKET = {"sockets": frozenset({1})}
LISTENS, CALLED_OUT = {"sockets": {1: Socket(listens=True)}}, {"sockets": {1: Socket(outbound=True, local=False)}}
EPILOG = {"hook": table.EPILOG}
AT_THE_END = [("TERM", 30), ("KILL", 31)]


def writes(until=99, only=None):
    return lambda p, time: (
        {"cpu": time / 1000, "written": int(time * 8)} if time < until and only in (None, p.pid) else {}
    )


def polls(process, time):
    return {"cpu": time / 1000, "wakes": int(time * 8)}


def term_at(seconds):
    return [("TERM", seconds), ("KILL", 30)]


# What pid 100 gets, if no signal but SIGKILL ends it.
TABLE = {
    "an idle holder": ([process(), step()], {}, term_at(5)),
    "a worker blocked on its own pipe": ([process(**STUCK), step()], {}, [("TERM", 0), ("KILL", 1)]),
    "an idle fork of a crashed task": ([process(forked=True), CRASHED], {}, term_at(5)),
    "an idle fork after exit 0": ([process(forked=True), step()], {}, term_at(5)),
    "a daemon of a crashed task": ([process(forked=True, session=100), CRASHED], {}, term_at(5)),
    "a program of a crashed task": ([process(), CRASHED], {}, term_at(5)),
    "a fork of a crashed task that writes": ([process(forked=True), CRASHED], {"behave": writes(2)}, AT_THE_END),
    "a fork of a crashed task that uploads": ([process(forked=True, **WITH_SOCKET), CRASHED], CALLED_OUT, AT_THE_END),
    "a worker in the queue behind a blocked one": (
        [process(forked=True, waits_for_lock=True, **PIPE), process(101, **STUCK), step()], {},
        [("TERM", 0.25), ("KILL", 1.25)],
    ),
    "a writer that pauses beside a blocked worker": (
        [process(forked=True, **PIPE), process(101, **STUCK), step()],
        {"behave": lambda p, time: {"cpu": time // 2, "written": time // 2} if p.pid == 100 else {}}, AT_THE_END,
    ),
    "one that writes": ([process(), step()], {"behave": writes()}, AT_THE_END),
    "one that wrote, and pauses": ([process(), step()], {"behave": writes(1)}, AT_THE_END),
    "one that waits for a disk": ([process(on_disk=True), step()], {}, AT_THE_END),
    "one that waits for a child": ([process(), helper(ppid=100), step()], {"behave": writes(only=101)}, AT_THE_END),
    "one that feeds a compressor": (
        [process(writes=frozenset({1})), helper(reads=frozenset({1})), step()], {"behave": writes(only=101)},
        AT_THE_END,
    ),
    "one that only shares its output with a monitor": (
        [process(writes=frozenset({1})), helper(writes=frozenset({1})), step()], {"behave": writes(only=101)},
        term_at(5),
    ),
    "one that waits for a peer": ([process(**WITH_SOCKET), step()], CALLED_OUT, AT_THE_END),
    "a forgotten server": ([helper(100, **WITH_SOCKET), *JOB_OVER], EPILOG | LISTENS | {"behave": polls}, term_at(3)),
    "a server that writes": (
        [helper(100, **WITH_SOCKET), *JOB_OVER], EPILOG | LISTENS | {"behave": writes()}, AT_THE_END,
    ),
    "a server that pins memory": ([process(**WITH_SOCKET), step()], LISTENS | {"behave": polls}, AT_THE_END),
    "one that NVML shows to pin none": (
        [process(**WITH_SOCKET), step()], LISTENS | {"behave": polls, "memory": GpuMemory()}, term_at(3),
    ),
    "one that acts on Slurm's SIGTERM": ([process(), CANCELLED], {"behave": writes()}, [("KILL", 30)]),
    "a rank in a session of its own": ([process(session=100), CANCELLED], {}, [("KILL", 30)]),
    "one that may have had it": ([process(), CANCELLED.but(orphans=frozenset())], {}, AT_THE_END),
    "a daemon that Slurm's SIGTERM missed": ([process(), CANCELLED.but(orphans=frozenset({11, 100}))], {}, term_at(5)),
    "an old leak": ([process(), step(keep=True), job(ended=NOW - 60, began=1.0)], EPILOG, [("TERM", 0), ("KILL", 1)]),
    "a log filter, after the holders": (
        [helper(100), process(101), *JOB_OVER], EPILOG | {"dies_of_term": {101}}, term_at(8),
    ),
    "the child of a parent with no handler": ([process(ppid=101), helper(), step()], {}, term_at(5)),
    "the child of a launcher that stays": (
        [process(ppid=101), helper(handles_term=True), step()], {}, [("TERM", 30), ("KILL", 31)],
    ),
    "the child of a launcher that exits and passes nothing on": (
        [process(ppid=101), helper(handles_term=True), step()], {"dies_of_term": {101}}, term_at(5.25),
    ),
    "the child of one that exits and has passed it on": (
        [process(ppid=101), helper(handles_term=True), step()],
        {"dies_of_term": {101}, "behave": lambda p, time: {"wakes": 2} if time > 5 else {}}, AT_THE_END,
    ),
    "the helper of a handler": ([helper(100, ppid=101, started=NOW + 6), process(101), step()], {}, AT_THE_END),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLE)
def test_schedule(name):
    things, options, expected = TABLE[name]
    assert schedule(*things, **options)[100] == expected


def test_one_that_finishes_within_its_grace_gets_no_signal():
    assert schedule(process(), step(), behave=lambda p, time: writes()(p, time) if time < 29 else None) == {}


def test_a_jobs_daemon_has_its_grace_from_the_jobs_end_and_not_its_steps():
    things = process(), step(ended=NOW - 60), job(ended=NOW)
    assert schedule(*things, behave=writes(), **EPILOG) == {100: AT_THE_END}


def test_what_is_born_after_the_grace_gets_none_of_its_own():
    things = process(), process(101, started=NOW + 30.5), *JOB_OVER
    assert schedule(*things, behave=writes(), **EPILOG) == {100: AT_THE_END, 101: [("KILL", 31)]}


@pytest.mark.parametrize("mode", ["audit", "warn", "off"])
def test_only_enforce_signals(mode):
    assert schedule(process(), step(), settings={"mode": mode}) == {}


def test_a_note_is_never_older_than_the_scan_before_it():
    """Or a child that sleeps on would seem to have been woken by its parent's SIGTERM, and keep its whole grace."""
    look = NOW + 0.0004
    history = History(shared=False, clock=lambda: look + 0.0001)
    history.add((100, 1), TERM)
    assert history.get((100, 1), TERM).time >= look


def test_a_servers_idle_time_starts_when_its_last_client_goes():
    def behave(process, time):
        return polls(process, time) | {"sockets": frozenset({1, 2} if time < 2 else {1})}

    assert schedule(helper(100, **WITH_SOCKET), *JOB_OVER, behave=behave, **EPILOG, **LISTENS)[100] == term_at(5)
