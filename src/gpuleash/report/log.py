"""Where events go: the JSON log, syslog and the metrics. A full, missing or dead disk stops no sweep."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import stat
import syslog
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpuleash import settings
from gpuleash.node import deadline, records, settings_file, trust
from gpuleash.report import pipe
from gpuleash.settings import Settings
from gpuleash.text import printable

VERSION = 1
SECONDS = 2.0  # For one write to one place.
PRIORITIES = {
    "leak": syslog.LOG_NOTICE,
    "resume": syslog.LOG_NOTICE,
    "trespass": syslog.LOG_NOTICE,
    "waited": syslog.LOG_NOTICE,
    "notice": syslog.LOG_WARNING,
    "drain": syslog.LOG_ERR,
    "survivor": syslog.LOG_ERR,
}

Event = dict[str, Any]


class Log:
    """Without `writes`, events are only kept, for the caller to print."""

    def __init__(self, chosen: Settings, node: str, hook: str, writes: bool = True) -> None:
        self._settings, self._writes = chosen, writes
        self._common = {"node": node, "moment": hook, "mode": chosen.mode}
        self._pending: list[Event] = []
        self._published: tuple[int, dict[str, float]] | None = None
        self._broken: set[str] = set()
        self.events: list[Event] = []  # Without verdicts, which may be thousands, or leaks that are logged ahead.
        self.gauges: dict[str, float] = {}

    def record(self, event: str, message: str, **fields: object) -> None:
        now = time.time()
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now)) + f".{int(now % 1 * 1000):03}Z"
        entry = {"version": VERSION, "time": stamp, "event": event, **self._common, "message": printable(message)}
        entry.update(fields)
        self._pending.append(entry)
        if event != "verdict" and not fields.get("ahead"):
            self.events.append(entry)

    def notice(self, message: str) -> None:
        if all(event["message"] != printable(message) for event in self.events):
            self.record("notice", message)

    def flush(self) -> None:
        events, self._pending = self._pending, []
        if not (events and self._writes):
            return
        self._write(self._settings.log_file, lambda: _to_log(self._settings.log_file, events))
        said, self._pending = events + self._pending, []  # syslog is the place left for the log's own failure.
        self._write("syslog", lambda: _to_syslog(said))

    def publish(self) -> None:
        """Flush, and bring the metrics up to date."""
        self.flush()
        if (
            self._writes
            and (path := self._settings.metrics_file)
            and self._published != (len(self.events), self.gauges)
        ):
            from gpuleash.report import metrics

            new = self.events[self._published[0] if self._published else 0 :]
            self._published = len(self.events), dict(self.gauges)
            self._write(path, lambda: metrics.update(path, new, self.gauges))
        self.flush()

    def _write(self, place: str, write: Callable[[], None]) -> None:
        try:
            if place not in self._broken and not deadline.finishes(write, SECONDS):
                raise OSError(errno.ETIMEDOUT, "it hangs")
        except OSError as error:
            self._broken.add(place)
            self.notice(f"cannot write {place}: {error.strerror or error}")


def complain(message: str) -> None:
    """For a hook that cannot sweep."""
    try:
        chosen = settings_file.load()
    except settings.SettingsError as error:
        chosen = Settings(mode="off", log_file=error.log_file or Settings.log_file)
    hook = os.environ.get("SLURM_SCRIPT_CONTEXT", "").removeprefix("gpuleash:").removesuffix("_slurmd")
    log = Log(chosen, os.environ.get("SLURMD_NODENAME") or os.uname().nodename, hook)
    log.notice(message)
    log.publish()


def _is_plain(path: str) -> bool:
    try:
        return stat.S_ISREG(os.lstat(path).st_mode)
    except FileNotFoundError:
        return True


def _to_log(path: str, events: list[Event]) -> None:
    if _is_plain(path):
        _append(path, "".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events).encode())
    else:
        pipe.write(path, events)


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    directory, name = os.path.split(path)
    place = trust.open_directory(directory)
    try:  # Command lines can hold secrets, so the log is not for everyone.
        fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o640, dir_fd=place)
    finally:
        os.close(place)
    try:
        info = os.fstat(fd)
        if not stat.S_ISREG(info.st_mode) or info.st_nlink > 1 or trust.writable_by_users(info):
            raise OSError(errno.EPERM, "it is not a plain file, or a user can write it")
        yield fd
    finally:
        os.close(fd)


def _append(path: str, lines: bytes) -> None:
    """One write with O_APPEND, so that the lines of concurrent hooks do not mix."""
    with _opened(path, os.O_RDWR | os.O_APPEND | os.O_CREAT) as fd, _turn(os.fstat(fd).st_ino):
        size = os.fstat(fd).st_size
        if size and os.pread(fd, 1, size - 1) not in (b"\n", b""):  # logrotate may just have emptied it.
            lines = b"\n" + lines  # A full disk has cut the last line short.
        if os.write(fd, lines) < len(lines):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextlib.contextmanager
def _turn(inode: int) -> Iterator[None]:
    """A file grows a page at a time, so another sweep's write in progress looks like a line that was cut short.

    Whoever can read the log could lock it, so the lock is a byte of a file that only root can open. Each log has its
    own byte, so a sweep that is stuck on a dead disk does not hold up the log that replaces it.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # Without /run, the events matter more.
            lock = os.open(
                f"{records.directory(create=True)}/log.lock", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600
            )
            held.callback(os.close, lock)
            fcntl.lockf(lock, fcntl.LOCK_EX, 1, inode % (1 << 31))
        yield


def _to_syslog(events: list[Event]) -> None:
    syslog.openlog("gpuleash", syslog.LOG_PID, syslog.LOG_DAEMON)
    for event in events:
        if event["event"] in PRIORITIES:
            syslog.syslog(PRIORITIES[event["event"]], event["message"])
