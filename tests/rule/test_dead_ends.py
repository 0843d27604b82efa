"""Which forks can never go on, and when has that been shown? Unless a row says otherwise, they are first seen now."""

import pytest

from gpuleash.kill import dead_ends, family
from gpuleash.model import LONG_AGO, WORKED, Socket
from lab.scene import NOW, PIPE, STUCK, helper, noted, nvml, process, scene, schedule, step

OTHER, BOTH = frozenset({2}), frozenset({1, 2})
AT_ONCE, SOON, ONCE_IDLE = LONG_AGO, NOW + 0.25, NOW + 5
WRITER = process(**STUCK)
CALLS_OUT = {"sockets": {1: Socket(outbound=True, local=False)}}
SOCKET = frozenset({1})


def fork(pid=101, **facts):
    """A worker that has both ends of its rank's queue."""
    return process(pid, forked=True, reads=PIPE, writes=PIPE, main_is_blocked=True).but(**facts)


def waiter(pid=101, **facts):
    return fork(pid, waits_for_lock=True, **facts)


def reader(pid=101, **facts):
    return fork(pid, blocked_reading=PIPE, **facts)


def worked(each):
    return {"history": noted(WORKED, each)}


TABLE = {
    # Blocked in a write
    "a fork that is blocked on a pipe which only it can read": ([WRITER], {}, {100: AT_ONCE}),
    "one with other threads": ([WRITER.but(threads=2)], {}, {100: SOON}),
    "one that has finished its batch, and then blocked": ([WRITER.but(threads=2)], worked(WRITER), {100: ONCE_IDLE}),
    "one whose main thread works on": ([WRITER.but(threads=2, main_is_blocked=False)], worked(WRITER), {}),
    "one whose feeder thread is blocked": ([WRITER.but(threads=2, main_is_blocked=False)], {}, {100: SOON}),
    "a program, and no fork": ([WRITER.but(forked=False)], {}, {}),
    "one that cannot be read": ([WRITER.but(unseen="denied")], {}, {}),
    "one that is not blocked": ([fork()], {}, {}),
    "one with a slow reader": ([WRITER, helper(reads=PIPE)], {}, {}),
    "one whose reader was not scanned": ([WRITER.but(reads=frozenset())], {}, {}),
    "one beside another writer, which cannot read": ([WRITER, helper(writes=PIPE)], {}, {100: AT_ONCE}),
    "one with a reader that is blocked on a slow reader": (
        [WRITER, fork(writes=OTHER, blocked_writing=OTHER), helper(102, reads=OTHER)], {}, {},
    ),
    "one with a thread that waits for input": ([WRITER.but(reads=BOTH, blocked_reading=OTHER)], {}, {}),
    "two, of which only one has a reader": (
        [WRITER, fork(reads=OTHER, writes=OTHER, blocked_writing=OTHER), helper(102, reads=OTHER)], {}, {100: AT_ONCE},
    ),

    # Linux 5.4 says only pipe_wait: not which pipe, nor which way
    "one whose pipes are all its own": (
        [fork(100, reads=BOTH, writes=BOTH, blocked_writing=BOTH, blocked_reading=BOTH)], {}, {100: AT_ONCE},
    ),
    "one of whose pipes has a reader": (
        [fork(100, writes=BOTH, blocked_writing=BOTH, blocked_reading=PIPE), helper(reads=OTHER)], {}, {},
    ),
    "one of whose pipes has a writer": (
        [fork(100, reads=BOTH, blocked_writing=PIPE, blocked_reading=BOTH), helper(writes=OTHER)], {}, {},
    ),

    # Waiting for the queue, or for its lock
    "those that wait for the lock behind a writer": (
        [WRITER, waiter(), waiter(102)], {}, {100: SOON, 101: SOON, 102: SOON},
    ),
    "one that waits for a lock, with no full pipe": ([waiter()], {}, {}),
    "one with a thread in a timed sleep": ([WRITER.but(threads=2, sleeps=True)], {}, {}),
    "a pool that waits for tasks": ([fork(blocked_reading=PIPE), waiter(102)], {}, {101: ONCE_IDLE, 102: ONCE_IDLE}),
    "one that another process can give tasks": ([fork(blocked_reading=PIPE), helper(102, writes=PIPE)], {}, {}),
    "one that reads input which is not its queue": ([fork(reads=BOTH, blocked_reading=OTHER)], {}, {}),
    "a lock's waiter whose queue has a reader": ([waiter(), helper(102, reads=PIPE)], {}, {}),
    "one that can go on may yet read another's full pipe": (
        [waiter(reads=BOTH), helper(102, reads=PIPE), fork(100, reads=OTHER, writes=OTHER, blocked_writing=OTHER)], {},
        {},
    ),
    "a lock's waiter that has no queue": ([waiter(writes=OTHER)], {}, {}),
    "a reader with no queue keeps a writer going": ([WRITER, waiter(writes=OTHER, blocked_reading=PIPE)], {}, {}),
    "one that leads a session": ([reader(session=101)], {}, {}),
    "one with a CUDA context": ([reader(has_context=True)], {}, {}),
    "one that NVML lists": ([reader()], nvml({101: [0]}), {}),
    "one with a connection": ([reader(sockets=SOCKET)], CALLS_OUT, {}),
    "two with their rank's connection": (
        [reader(sockets=SOCKET), waiter(102, sockets=SOCKET)], CALLS_OUT, {101: ONCE_IDLE, 102: ONCE_IDLE},
    ),

    # Relatives
    "one whose maker lives": ([WRITER.but(ppid=101), process(101)], {}, {}),
    "or may be its maker": ([WRITER.but(ppid=101), process(101, program=None)], {}, {}),
    "not if that is another user's": ([WRITER.but(ppid=101), helper(uid=0, program=None)], {}, {100: AT_ONCE}),
    "one under another program": ([WRITER.but(ppid=101), helper(program="/bin/bash")], {}, {100: AT_ONCE}),
    "one whose maker is stuck too": ([WRITER.but(ppid=101), WRITER.but(pid=101)], {}, {100: AT_ONCE, 101: AT_ONCE}),
    "one with a live child": ([WRITER, helper(ppid=100)], {}, {}),
    "one with a child that is exiting": ([WRITER, helper(ppid=100, exiting=True)], {}, {100: AT_ONCE}),
    "one in a session with what cannot be read": ([WRITER, helper(unseen="denied")], {}, {}),
    "not in another session": ([WRITER, helper(unseen="denied", session=50)], {}, {100: AT_ONCE}),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLE)
def test_dead_ends(name):
    things, options, expected = TABLE[name]
    assert dead_ends.find(scene(*things, **options)) == expected


def test_a_dead_end_is_not_shown_while_one_of_its_threads_waits_for_a_cpu():
    sent = schedule(WRITER.but(threads=2), step(), behave=lambda p, time: {"running": time < 1})
    assert sent[100][0] == ("TERM", 1)


def ends(pid, reads=(), writes=(), **facts):
    return process(pid, reads=frozenset(reads), writes=frozenset(writes), **facts)


FAMILIES = {
    "strangers": ([ends(100), ends(101)], [{100}, {101}]),
    "a parent, its children and a grandchild": (
        [ends(103, ppid=102), ends(102, ppid=100), ends(101, ppid=100), ends(100), ends(104)],
        [{100, 101, 102, 103}, {104}],
    ),
    "a pipeline": ([ends(100, writes=[1]), ends(101, reads=[2]), ends(102, reads=[1], writes=[2])], [{100, 101, 102}]),
    "two pipelines": (
        [ends(100, writes=[1]), ends(101, reads=[1]), ends(102, writes=[2]), ends(103, reads=[2])],
        [{100, 101}, {102, 103}],
    ),
    "two that share their output": ([ends(100, writes=[1]), ends(101, writes=[1])], [{100}, {101}]),
    "two that share their input": ([ends(100, reads=[1]), ends(101, reads=[1])], [{100}, {101}]),
}  # fmt: skip


@pytest.mark.parametrize("name", FAMILIES)
def test_families(name):
    processes, expected = FAMILIES[name]
    assert sorted(({each.pid for each in group} for group in family.families(processes)), key=min) == expected


SHARERS = fork(sockets=SOCKET), fork(102, sockets=SOCKET)

# Whether socket 1 was only inherited from a process that is gone.
INHERITED = {
    "two forks share a connection": (SHARERS, CALLS_OUT, True),
    "each leads a session": ([each.but(session=each.pid) for each in SHARERS], CALLS_OUT, True),
    "one fork has it": (SHARERS[:1], CALLS_OUT, False),
    "a program has it too": ([process(sockets=SOCKET), helper(103), *SHARERS], CALLS_OUT, False),
    "so has a fork with a context": ([fork(103, sockets=SOCKET, has_context=True), *SHARERS], CALLS_OUT, False),
    "their maker lives": ([process(), *(each.but(ppid=100) for each in SHARERS)], CALLS_OUT, False),
    "it listens": (SHARERS, {"sockets": {1: Socket(listens=True)}}, False),
    "it is no stream": (SHARERS, {"sockets": {2: Socket()}}, False),
}


@pytest.mark.parametrize("name", INHERITED)
def test_inherited_sockets(name):
    things, options, expected = INHERITED[name]
    assert family.inherited_sockets(scene(*things, **options)) == ({1} if expected else set())
