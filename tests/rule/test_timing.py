"""When is each signal due? Each schedule runs the real loop on a fake clock, with the default grace of 30 s."""

import pytest

from gpuleash.kill import rule
from gpuleash.kill.timing import Timing
from gpuleash.model import KILL, TERM, TERM_ABOVE, WORKED, Command, Settings, Socket
from gpuleash.node.history import History
from lab.scene import (
    ANA,
    BEN,
    CRASH,
    EPILOG,
    GPU0,
    KILLED,
    NOW,
    PIPE,
    STUCK,
    helper,
    job,
    noted,
    nvml,
    process,
    scene,
    schedule,
    step,
    stepd,
)

CRASHED, CANCELLED = step(failures=((0, 9, NOW),)), step(signals=frozenset({18, 15}))
JOB_OVER = step(keep=True), job(ended=NOW)
BOTH_ENDS = {"reads": PIPE, "writes": PIPE}
WITH_SOCKET = {"sockets": frozenset({1})}
LISTENS, CALLED_OUT = {"sockets": {1: Socket(listens=True)}}, {"sockets": {1: Socket(outbound=True, local=False)}}
AT_THE_END, AT_ONCE = [("TERM", 30), ("KILL", 31)], [("TERM", 0), ("KILL", 1)]
WITH_TIME_TO_SAVE = [("TERM", 30), ("KILL", 40)]
TRAINER = process(handles_term=True)
BENS = job(2, uid=BEN, began=NOW, gpus="0")
ASKED_ABOUT_ANA = {"jobs_of": {ANA: frozenset()}, "jobs_asked_at": NOW}


def writes(until=99, only=None):
    return lambda p, time: (
        {"cpu": time / 1000, "written": int(time * 8)} if time < until and only in (None, p.pid) else {}
    )


def polls(process, time):
    return {"cpu": time / 1000, "wakes": int(time * 8)}


def child_saves_for_eight_seconds(process, time):
    return None if process.pid == 101 and time >= 8 else writes(only=101)(process, time)


def opens_its_gpu(process, time):
    return writes()(process, time) | {"devices": GPU0 if time >= 2 and process.pid == 100 else frozenset()}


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
        [process(forked=True, waits_for_lock=True, **BOTH_ENDS), process(101, **STUCK), step()], {},
        [("TERM", 0.25), ("KILL", 1.25)],
    ),
    "a blocked worker beside a saver of the same step": (
        [process(**STUCK), process(101), step()], {"behave": writes(only=101)}, AT_ONCE,
    ),
    "a writer that pauses beside a blocked worker": (
        [process(forked=True, **BOTH_ENDS), process(101, **STUCK), step()],
        {"behave": lambda p, time: {"cpu": time // 2, "written": time // 2} if p.pid == 100 else {}}, AT_THE_END,
    ),
    "one that writes": ([process(), step()], {"behave": writes()}, AT_THE_END),
    "one that wrote, and pauses": ([process(), step()], {"behave": writes(1)}, AT_THE_END),
    "one that waits for a disk": ([process(waits_for_work=True), step()], {}, AT_THE_END),
    "one that waits for a child": ([process(), helper(ppid=100), step()], {"behave": writes(only=101)}, AT_THE_END),
    "one that feeds a compressor": (
        [process(writes=frozenset({1})), helper(reads=frozenset({1})), step()], {"behave": writes(only=101)},
        AT_THE_END,
    ),
    "one that only shares its output with a monitor": (
        [process(writes=frozenset({1})), helper(writes=frozenset({1})), step()], {"behave": writes(only=101)},
        term_at(5),
    ),
    "one whose worker is blocked on a pipe to it": (
        [process(reads=PIPE), process(101, ppid=100, **STUCK), step()], {}, term_at(5),
    ),
    "one blocked on a pipe to a stranger": ([process(writes=PIPE, blocked_writing=PIPE), step()], {}, AT_THE_END),
    "one that waits for a peer": ([process(**WITH_SOCKET), step()], CALLED_OUT, AT_THE_END),
    "a forgotten server": ([helper(100, **WITH_SOCKET), *JOB_OVER], EPILOG | LISTENS | {"behave": polls}, term_at(3)),
    "a server that writes": (
        [helper(100, **WITH_SOCKET), *JOB_OVER], EPILOG | LISTENS | {"behave": writes()}, AT_THE_END,
    ),
    "a server that pins memory": ([process(**WITH_SOCKET), step()], LISTENS | {"behave": polls}, AT_THE_END),
    "one that has a GPU open, whatever NVML shows": (
        [process(**WITH_SOCKET), *JOB_OVER], EPILOG | LISTENS | {"behave": polls} | nvml(), AT_THE_END,
    ),
    "one that acts on Slurm's SIGTERM": (
        [process(), CANCELLED, job(ended=NOW)], EPILOG | {"behave": writes()}, AT_THE_END,
    ),
    "an idle one that may have had it": ([process(), CANCELLED, job(ended=NOW)], EPILOG, AT_THE_END),
    "one with a handler that may have had it": ([TRAINER, CANCELLED, job(ended=NOW)], EPILOG, WITH_TIME_TO_SAVE),
    "a trainer whose launcher crashed": ([TRAINER, CRASHED], {"behave": writes()}, term_at(0)),
    "not one with no handler": ([process(), CRASHED], {"behave": writes()}, AT_THE_END),
    "nor a fork, which only inherited one": (
        [TRAINER.but(forked=True), CRASHED], {"behave": writes()}, WITH_TIME_TO_SAVE,
    ),
    "nor one whose launcher exited": ([TRAINER, step()], {"behave": writes()}, WITH_TIME_TO_SAVE),
    "a trainer whose command crashed": (
        [TRAINER.but(mark=0)], {"command": Command(pid=50, ended_at=NOW, crashed=True), "behave": writes()}, term_at(0),
    ),
    "a handler with a grace shorter than ten seconds": (
        [TRAINER, step()], {"behave": writes(), "settings": {"grace_seconds": 4}}, [("TERM", 4), ("KILL", 8)],
    ),
    "a handler that is born after the grace": (
        [TRAINER.but(start=process(started=NOW + 30.5).start), process(101), *JOB_OVER], EPILOG | {"behave": writes()},
        [("TERM", 30.5), ("KILL", 40.5)],
    ),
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
    "a child, while a SIGTERM from a launcher that has gone may yet show": (
        [process(), step()], {"history": noted(TERM_ABOVE, process(), NOW + 5)}, term_at(5.25),
    ),
    "the child of a parent whose handlers cannot be read": (
        [process(ppid=101), helper(handles_term=None), step()], {}, AT_THE_END,
    ),
    "the child of a launcher that got its SIGTERM as the grace ended": (
        [process(ppid=101), helper(handles_term=True), step()], {"behave": writes()}, [("TERM", 40), ("KILL", 41)],
    ),
    "the child of a launcher that is no leftover": (
        [process(ppid=101), helper(of=0, handles_term=True), step()], {}, term_at(5),
    ),

    # Dead ends
    "a dead end with other threads": ([process(**STUCK, threads=3), step()], {}, [("TERM", 0.25), ("KILL", 1.25)]),
    "one whose helper thread wakes": (
        [process(**STUCK, threads=3), step()], {"behave": lambda p, time: {"cpu": time / 100}},
        [("TERM", 0.25), ("KILL", 1.25)],
    ),
    "one that its SIGTERM sets working": (
        [process(**STUCK), step()],
        {"behave": lambda p, time: {"blocked_writing": frozenset(), "written": time} if time else {}}, term_at(0),
    ),
    "one below a launcher that handles SIGTERM": (
        [process(**STUCK, ppid=101), helper(program="/bin/bash", handles_term=True), step()], {}, AT_ONCE,
    ),
    "one that may have had Slurm's SIGTERM": ([process(**STUCK), CANCELLED], {}, AT_ONCE),
    "a save with one thread blocked on a pipe": (
        [process(**STUCK | {"main_is_blocked": False}, threads=2), step()], {"behave": writes()}, AT_THE_END,
    ),
    "a fork that writes to a slow reader": (
        [process(forked=True, writes=PIPE, blocked_writing=PIPE), helper(reads=PIPE), step()],
        {"behave": writes(only=101)}, AT_THE_END,
    ),
    "the workers of a task that died of SIGSEGV": (
        [process(**STUCK), step(ended=None, failures=((0, 11, NOW),)), stepd()], CRASH, AT_ONCE,
    ),

    # What opens a GPU after its job has ended
    "one that opens a GPU which another user has been given": (
        [helper(100), *JOB_OVER, BENS], EPILOG | {"behave": opens_its_gpu}, term_at(2),
    ),
    "one that is born on it": (
        [process(started=NOW + 1, ppid=101), helper(), *JOB_OVER, BENS], EPILOG | {"behave": writes()}, term_at(1),
    ),
    "not one that had it open all along": ([process(), *JOB_OVER, BENS], EPILOG | {"behave": writes()}, AT_THE_END),
    "nor one that began as its job ended": (
        [process(started=NOW), *JOB_OVER, BENS], EPILOG | {"behave": writes()}, AT_THE_END,
    ),
    "nor a new fork, which only inherited it": (
        [process(started=NOW + 1, forked=True), *JOB_OVER, BENS], EPILOG | {"behave": writes()}, AT_THE_END,
    ),
    "nor a holder's new child": (
        [process(started=NOW + 1, ppid=101), process(101), *JOB_OVER, BENS], EPILOG | {"behave": writes()}, AT_THE_END,
    ),
    "nor if NVML lists it on another GPU": (
        [helper(100), *JOB_OVER, BENS], EPILOG | {"behave": opens_its_gpu} | nvml({100: [1]}), AT_THE_END,
    ),
    "nor if the other user has another GPU": (
        [helper(100), *JOB_OVER, BENS.but(gpus="1")], EPILOG | {"behave": opens_its_gpu}, AT_THE_END,
    ),
    "nor if it is not known which": (
        [helper(100), *JOB_OVER, BENS.but(gpus="?")], EPILOG | {"behave": opens_its_gpu}, AT_THE_END,
    ),
    "nor if its own user has been given it": (
        [helper(100), *JOB_OVER, BENS.but(uid=ANA)], EPILOG | {"behave": opens_its_gpu}, AT_THE_END,
    ),
    "nor if only its step has ended": ([process(started=NOW + 1), step(), BENS], {"behave": writes()}, AT_THE_END),

    # Servers
    "a forgotten server does not wait for the holders": (
        [helper(100, **WITH_SOCKET), process(101), *JOB_OVER], EPILOG | LISTENS, term_at(3),
    ),
    "nor past a shorter grace": (
        [helper(100, **WITH_SOCKET), *JOB_OVER], EPILOG | LISTENS | {"settings": {"grace_seconds": 1}},
        [("TERM", 1), ("KILL", 2)],
    ),
    "a server with a connection": (
        [helper(100, sockets=frozenset({1, 2})), *JOB_OVER],
        EPILOG | {"sockets": {1: Socket(listens=True), 2: Socket(local=False)}}, AT_THE_END,
    ),
    "a server whose child pins memory": (
        [helper(100, **WITH_SOCKET), process(101, ppid=100), *JOB_OVER], EPILOG | LISTENS, term_at(5),
    ),
    "a parent and a child that are connected only to each other": (
        [process(**WITH_SOCKET), helper(ppid=100, sockets=frozenset({2})), step()],
        {"sockets": {1: Socket(peers=(2,)), 2: Socket(peers=(1,))}}, term_at(5),
    ),
    "workers that share their dead rank's connection": (
        [process(forked=True, **WITH_SOCKET), process(101, forked=True, **WITH_SOCKET), step()], CALLED_OUT, term_at(5),
    ),

    # Work and idleness
    "one that computes": ([process(), step()], {"behave": lambda p, time: {"cpu": min(time, 1)}}, AT_THE_END),
    "one that an earlier sweep saw working": ([process(), step()], {"history": noted(WORKED, process())}, AT_THE_END),
    "one that cannot be read": ([process(unseen="denied"), step()], {}, AT_THE_END),
    "one that polls": ([process(), step()], {"behave": polls}, AT_THE_END),
    "one that polled for two seconds": (
        [process(), step()], {"behave": lambda p, time: polls(p, min(time, 2))}, AT_THE_END,
    ),
    "one whose CUDA thread only wakes": (
        [process(threads=2), step()], {"behave": lambda p, time: {"cpu": time / 200}}, term_at(5),
    ),
    "one that waits for a CPU": (
        [process(), step()], {"behave": lambda p, time: {"running": time < 5.5}}, term_at(5.5),
    ),
    "a parent whose child has worked and exited": (
        [process(), helper(ppid=100), step()],
        {"behave": child_saves_for_eight_seconds, "scans": (1, 4, 8)}, AT_THE_END,
    ),
    "the same beside another family that works on": (
        [process(), helper(ppid=100), process(102, waits_for_work=True), step()],
        {"behave": child_saves_for_eight_seconds, "scans": (1, 4, 8)}, AT_THE_END,
    ),
    "one that feeds a compressor which its job keeps": (
        [process(writes=PIPE), helper(of=2, reads=PIPE), step(), step(2, keep=True)], {"behave": writes(only=101)},
        AT_THE_END,
    ),
    "one that feeds a running task": (
        [process(writes=PIPE), helper(ppid=12, reads=PIPE), step(), step(2, ended=None), stepd(2)],
        {"behave": writes(only=101)}, term_at(5),
    ),
    "one that feeds another job's leftover": (
        [process(writes=PIPE), helper(of=2, reads=PIPE), step(), step(2, 2), job(2, NOW)], {"behave": writes(only=101)},
        term_at(5),
    ),
    "one whose exempt child works": (
        [process(), helper(ppid=100, program="/bin/monitor"), step()],
        {"behave": writes(only=101), "settings": {"exempt_programs": ("/bin/monitor",)}}, term_at(5),
    ),

    # What holds no GPU
    "a daemon beside no holder": ([helper(100), *JOB_OVER], EPILOG, term_at(5)),
    "a daemon beside another job's holder": (
        [helper(100), process(101, of=2), *JOB_OVER, step(2, 2), job(2, NOW)], EPILOG, term_at(5),
    ),
    "a log filter beside a holder that outlives SIGKILL": (
        [helper(100), process(101), *JOB_OVER], EPILOG | {"history": noted(KILL, process(101))}, term_at(5),
    ),
    "a log filter after a save that takes the whole grace": (
        [helper(100), process(101), *JOB_OVER], EPILOG | {"behave": writes(only=101)}, [("TERM", 34), ("KILL", 35)],
    ),
    "the same with a grace of one second": (
        [helper(100), process(101), *JOB_OVER], EPILOG | {"dies_of_term": {101}, "settings": {"grace_seconds": 1}},
        [("TERM", 2), ("KILL", 3)],
    ),
    "a log filter that may have had Slurm's SIGTERM": (
        [helper(100), process(101), CANCELLED, job(ended=NOW)], EPILOG, [("TERM", 34), ("KILL", 35)],
    ),

    # The grace
    "GraceSeconds=0": ([process(), step()], {"settings": {"grace_seconds": 0}}, AT_ONCE),
    "its partition's GraceSeconds": (
        [process(waits_for_work=True), step(partition="p")],
        {"settings": {"partitions": {"p": Settings(grace_seconds=10)}}},
        [("TERM", 10), ("KILL", 11)],
    ),
    "one that an earlier sweep sent SIGTERM": (
        [process(), step()], {"history": noted(TERM, process())}, [("KILL", 30)],
    ),
    "a task that Slurm's signals missed": (
        [process(ppid=11, name="a b", waits_for_work=True), step(ended=None), stepd()], KILLED, term_at(0),
    ),
    "an adopted rank that writes": (
        [process(of=0), job(ended=NOW)],
        EPILOG | {"behave": writes(), "settings": {"unowned": "adopt"}} | ASKED_ABOUT_ANA, AT_THE_END,
    ),
    "an idle child of a command": ([process(of=0)], {"command": Command(pid=50, ended_at=NOW)}, term_at(5)),
    "an idle worker under a trainer of a command that saves": (
        [process(of=0, ppid=101), process(101, of=0)],
        {"command": Command(pid=50, ended_at=NOW), "behave": writes(only=101)}, AT_THE_END,
    ),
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


def test_what_is_born_as_the_grace_ends_still_gets_sigterm():
    assert schedule(process(started=NOW + 30), *JOB_OVER, **EPILOG) == {100: AT_THE_END}


def test_the_helper_of_a_late_sigterms_handler_has_the_same_second_as_its_parent():
    things = helper(), helper(102, ppid=101, started=NOW + 33.5), process(waits_for_work=True), *JOB_OVER
    sent = schedule(*things, dies_of_term={100}, **EPILOG)
    assert (sent[101], sent[102]) == ([("TERM", 33), ("KILL", 34)], [("KILL", 34)])


@pytest.mark.parametrize("grace", [1, 10])
def test_a_supervisor_that_respawns_its_worker_gets_no_more_time_by_it(grace):
    workers = [process(102 + n, ppid=101, started=NOW + n * (grace + 0.5), waits_for_work=True) for n in range(2)]
    sent = schedule(helper(), *workers, step(), settings={"grace_seconds": grace}, dies_of_term={102})
    assert (sent[101], sent[103]) == ([("TERM", grace), ("KILL", grace + 1)], [("KILL", grace + 1)])


def test_what_is_born_after_the_grace_gets_sigkill_though_nothing_has_had_sigterm():
    things = helper(started=NOW + 30.5), process(), *JOB_OVER
    timing = Timing()
    for now, there in ((NOW + 30, things[1:]), (NOW + 30.5, things)):
        snapshot = scene(*there, now=now, **EPILOG)
        planned = timing.plan(rule.decide(snapshot), snapshot)
    assert (planned[0].kind, planned[0].due) == (KILL, NOW + 31)


def test_a_sweep_knows_once_it_has_seen_a_grace_end():
    timing = Timing()
    for now, expected in ((NOW + 29, False), (NOW + 30, True)):
        snapshot = scene(process(), step(), now=now)
        timing.plan(rule.decide(snapshot), snapshot)
        assert timing.has_seen_a_grace_end is expected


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
