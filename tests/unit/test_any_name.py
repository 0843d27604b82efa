"""The /proc parsers, on what the kernel really prints for any bytes as a name."""

import os
import resource

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpuleash.node import proc
from gpuleash.node.examine import parse_environ
from gpuleash.text import decode, printable

RLIMIT_LOCKS = 10
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@seeded
@given(st.binary(max_size=15).map(lambda name: name.replace(b"\0", b")")))
@example(b") Z 1 1 1 (")
@example(b"\nUid:\t0\nPPid:\t1")
@example(b"\nState:\tZ")
@example(b"")
def test_no_name_changes_another_field(name):
    pid = os.getpid()
    before = proc.stat(pid)
    with open("/proc/self/comm", "wb", buffering=0) as comm:  # It names the first thread, whichever runs the test.
        comm.write(name + b"\0")
        try:
            stat, process = proc.stat(pid), proc.process(pid)
        finally:
            comm.write(before.name.encode())
    assert (stat.name, stat.start, stat.dead) == (decode(name), before.start, False)
    assert (process.ppid, process.uid, process.zombie) == (os.getppid(), os.getuid(), False)
    assert printable(process.name).isprintable()


@seeded
@given(st.binary(), st.binary())
def test_a_job_id_is_found_in_any_environment(before, after):

    found = parse_environ(b"NOT_SLURM_JOB_ID=7" + before + b"\0SLURM_JOB_ID=41\0TMUX=" + after)
    assert found["job"] == 41


@pytest.mark.parametrize("value", [b"", b"-1", b"0", b"41x", b"4_1", b"9" * 5000, "٤١".encode(), b"4294967296"])
def test_anything_else_is_no_job_id(value):

    found = parse_environ(b"SLURM_JOB_ID=" + value)
    assert found["job"] is None


@seeded
@given(st.integers(1, (1 << 63) - 1))
def test_a_mark_is_read_as_it_was_set(mark):
    before = resource.getrlimit(RLIMIT_LOCKS)
    resource.setrlimit(RLIMIT_LOCKS, (mark, before[1]))
    try:
        assert proc.mark_of(os.getpid()) == mark
    finally:
        resource.setrlimit(RLIMIT_LOCKS, before)
