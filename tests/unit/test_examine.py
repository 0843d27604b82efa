"""The close look at real processes, also where /proc says less than this kernel's does."""

import contextlib
import errno
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from gpuleash.node import deadline, examine, proc
from gpuleash.node.examine import Examiner
from lab.files import program_text
from lab.waiting import until

GPU = "/dev/full"  # Any character device can be named in the setting Devices.
PUPPET = program_text(__file__, "puppet.py")


class Puppet:
    """A fork that runs `code`. A thread that calls obey() evaluates what it is asked."""

    def __init__(self, parent):
        self._parent, self.examiner = parent, Examiner((GPU,))
        self.pid = int(parent.stdout.readline())
        self._scanned = proc.process(self.pid, proc.mark_of(self.pid))

    def ask(self, expression):
        print(expression, file=self._parent.stdin, flush=True)
        return self._parent.stdout.readline().strip()

    def look(self):
        return self.examiner.examine([self._scanned])[self.pid]

    def asleep(self):
        """A look between two in which it has not run."""

        def look():
            first, second, third = (Examiner((GPU,)).examine([self._scanned])[self.pid] for _ in range(3))
            return first.cpu == third.cpu and not second.running and second

        return until(look, "it to sleep")


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def make(code):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            puppet = Puppet(stack.enter_context(subprocess.Popen([sys.executable, "-IS", "-c", PUPPET, code], **pipes)))
            stack.callback(os.kill, puppet.pid, signal.SIGKILL)
            return puppet

        yield make


def pretend(monkeypatch, **files):
    """Have some files of /proc read differently: as given bytes, through a function, or with an errno."""
    real = proc.read

    def read(path, *arguments, **options):
        instead = files.get(path.rpartition("/")[2], lambda raw: raw)
        if isinstance(instead, int):
            raise OSError(instead, os.strerror(instead))
        return instead(real(path, *arguments, **options)) if callable(instead) else instead

    monkeypatch.setattr(proc, "read", read)


@pytest.fixture
def links(monkeypatch):
    """The fd links that have been read."""
    read, real = [], os.readlink

    def readlink(path, **options):
        read.extend([path] if path.isdigit() else [])
        return real(path, **options)

    monkeypatch.setattr(os, "readlink", readlink)
    return read


PIPES = "a, b = os.pipe(), os.pipe(); input(); print(inode(a[0]), flush=True); "
WAITS = {
    "os.write(a[1], bytes(1 << 20))": "writing",
    "os.writev(a[1], [bytes(1 << 20)])": "writing",
    "os.read(a[0], 1)": "reading",
    "os.readv(a[0], [bytearray(1)])": "reading",
    "queue.Queue().get()": "lock",
    "pair = socket.socketpair(); os.read(pair[0].fileno(), 1)": "nothing",
    "sleep()": "nothing",
}


@pytest.mark.parametrize("code", WAITS)
def test_what_a_fork_waits_for_is_the_same_whatever_wchan_says(start, monkeypatch, code):
    puppet, kind = start(PIPES + code), WAITS[code]
    pipe = {int(puppet.ask(""))}
    for wchan in (lambda raw: raw, b"pipe_wait", b"0"):
        pretend(monkeypatch, wchan=wchan)
        found = puppet.asleep()
        assert found.blocked_writing == (pipe if kind == "writing" else set())
        assert found.blocked_reading == (pipe if kind == "reading" else set())
        assert (found.waits_for_lock, found.main_is_blocked) == (kind == "lock", kind != "nothing")


@pytest.mark.parametrize(
    ("wchan", "writing", "reading"),
    [(b"anon_pipe_write", True, False), (b"pipe_read", False, True), (b"pipe_wait", True, True), (b"0", False, False)],
)
def test_where_syscall_is_denied_it_may_be_any_of_its_pipes(start, monkeypatch, wchan, writing, reading):
    puppet = start(PIPES + "os.write(a[1], bytes(1 << 20))")
    puppet.ask("")
    pretend(monkeypatch, syscall=errno.EPERM, wchan=wchan)
    found = puppet.asleep()
    assert len(found.reads) >= 3 and not found.unseen
    assert found.blocked_writing == (found.writes if writing else set())
    assert found.blocked_reading == (found.reads if reading else set())


def test_a_blocked_helper_is_not_a_blocked_main_thread(start):
    puppet = start(PIPES + "thread(lambda: os.write(a[1], bytes(1 << 20))); sleep()")
    pipe = int(puppet.ask(""))
    found = puppet.asleep()
    assert (found.blocked_writing, found.threads, found.main_is_blocked) == ({pipe}, 2, False)


def test_wakes_count_the_main_thread_alone(start):
    puppet = start("thread(poll); obey()")
    puppet.ask("0")

    def only_the_helper_runs():
        before = puppet.look()
        after = until(lambda: (now := puppet.look()).cpu > before.cpu and now, "the helper to wake")
        return after.wakes == before.wakes and after.wakes

    wakes = until(only_the_helper_runs, "the main thread to sleep")
    puppet.ask("time.sleep(0.01)")
    assert puppet.look().wakes > wakes


def test_a_main_thread_that_has_ended_has_no_wakes(start):
    puppet = start(f"os.open('{GPU}', 0); thread(sleep); libc.pthread_exit(0)")
    until(lambda: proc.process(puppet.pid).zombie, "the main thread to end")
    found = puppet.look()
    assert (found.wakes, found.threads, found.devices) == (None, 1, {"full"})


def test_any_line_may_be_missing_from_status():
    lines = proc.read("/proc/self/status").splitlines(keepends=True)
    for at in range(len(lines)):
        assert not proc.parse_status(os.getpid(), b"".join(lines[:at] + lines[at + 1 :])).dead


def test_what_proc_lacks_is_unknown(start, monkeypatch):
    puppet = start(f"os.open('{GPU}', 0); obey()")
    puppet.ask("0")

    def as_under_gvisor(status):
        return re.sub(rb"(switches:\t)\d+", rb"\g<1>0", re.sub(rb"\n(Sig|Shd|NS).*", b"", status))

    pretend(monkeypatch, status=as_under_gvisor, io=None, wchan=None, syscall=None)
    found = puppet.look()
    assert (found.handles_term, found.wakes, found.devices, found.unseen) == (None, None, {"full"}, "")


def test_a_mapped_device_counts_beside_an_open_one(start):
    puppet = start(f"os.open('{GPU}', 0); obey()")
    puppet.ask("libc.mmap(0, 4096, 1, 2, (fd := os.open('/dev/zero', 0)), 0), os.close(fd)")
    puppet.examiner = Examiner((GPU, "/dev/zero"))
    assert puppet.look().devices == {"full", "zero"}


def test_a_table_that_many_threads_share_is_read_once(start, links):
    puppet = start(f"files(2000); os.open('{GPU}', 0); [thread(sleep) for _ in range(40)]; obey()")
    puppet.ask("0")
    assert puppet.look().devices == {"full"}
    assert 2000 < len(links) < 2 * 2100


@pytest.fixture
def large(start):
    """It has been looked at, and its main thread sleeps."""
    puppet = start("kept = files(3000); door = socket.socket(); thread(obey); sleep()")
    puppet.ask("0")
    puppet.asleep()
    puppet.look()
    return puppet


def test_a_process_that_has_not_run_is_not_read_again(large, links):
    large.look()
    assert not links


def test_what_a_helper_opens_or_closes_shows_at_the_next_look(large):
    fd = large.ask(f"os.open('{GPU}', 0)")
    assert large.look().devices == {"full"}
    socket = int(large.ask("inode(door.fileno())"))
    large.ask(f"os.dup2(kept[0], {fd}), os.dup2(kept[0], door.fileno())")
    found = large.look()
    assert not found.devices and socket not in found.sockets


def test_a_look_that_runs_out_of_time_says_so_and_the_next_catches_up(start, monkeypatch):
    big, small = (start(f"files({count}); os.open('{GPU}', 0); obey()") for count in (3000, 0))
    scanned = [proc.process(each.pid, proc.mark_of(each.pid)) for each in (big, small) if each.ask("0")]
    monkeypatch.setattr(examine, "LOOK_SECONDS", 0)
    monkeypatch.setattr(examine, "CATCH_UP_SECONDS", 60)
    found = big.examiner.examine(scanned)
    assert (found[big.pid].unseen, found[small.pid].devices) == (examine.TOO_LARGE, {"full"})
    found = big.examiner.examine(scanned)
    assert (found[big.pid].unseen, found[big.pid].devices) == ("", {"full"})


def test_a_look_that_runs_out_of_time_still_finds_a_device_where_a_sibling_has_it(start, monkeypatch):
    first, second = (start(f"files(3000); os.open('{GPU}', 0); obey()") for _ in range(2))
    assert first.ask("0") and second.ask("0") and first.look().devices
    monkeypatch.setattr(examine, "LOOK_SECONDS", 0)
    second.examiner = first.examiner
    found = second.look()
    assert (found.unseen, found.devices) == (examine.TOO_LARGE, {"full"})


def test_work_that_makes_progress_outlasts_its_own_deadline_and_the_hooks(monkeypatch):
    def work(item):
        end = time.monotonic() + 3
        while time.monotonic() < end:
            deadline.progress()
            time.sleep(0.01)

    monkeypatch.setattr(deadline, "FIRST_SECONDS", 2)
    assert deadline.run(lambda caller: 7 + len(deadline.each(work, [None], 2))) == 7
