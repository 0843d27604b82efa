"""A process's fd tables. Threads nearly always share one, but any thread can have its own."""

from __future__ import annotations

import os
import stat
import sys

from gpuleash.model import device_set
from gpuleash.node.deadline import TimeIsUp
from gpuleash.node.proc import GONE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from gpuleash.node.deadline import Pace
    from gpuleash.node.gpus import Devices

KCMP = {"x86_64": 312, "aarch64": 272, "ppc64le": 354}.get(os.uname().machine)
KCMP_FILES = 2
SMALL_TABLE = 256  # Up to this many fds, reading a table again costs no more than checking it.
CHEAPER_THAN_KCMP = 512  # Reading this many links costs less than importing ctypes.
CHEAP_WITHOUT_KCMP = 16384
SAMPLE = 8


class Table:
    """What one fd table holds."""

    def __init__(self) -> None:
        self.devices = device_set()
        self.sockets: set[int] = set()  # Inodes.
        self.reads: dict[int, int] = {}  # By fd, the inode of a pipe.
        self.writes: dict[int, int] = {}
        self.size = 0
        self.free: list[int] = []  # The lowest free numbers, which the next opens will take.
        self.ends: list[int] = []  # The lowest and the highest numbers in use.
        self._links: dict[int, str] = {}  # Of the sockets and pipes, and of what may be a device.
        self._checked_to = 0
        self.unchecked = 0  # How many numbers have not been checked since the process last ran.

    def read(self, directory: int, devices: Devices, pace: Pace) -> None:
        """readlink never touches the file's own filesystem, which may be dead. stat does."""
        names: list[str] = []
        try:
            with os.scandir(directory) as entries:
                for entry in pace(entries):
                    names.append(entry.name)
                    self._read_fd(entry.name, directory, devices)
        except TimeIsUp:  # A fork has the GPU under the same number as its parent and its siblings.
            for fd in list(devices.found_at)[-SMALL_TABLE:]:
                self._read_fd(str(fd), directory, devices)
            raise
        numbers = sorted(map(int, names))
        self.size, self.ends = len(numbers), numbers[:SAMPLE] + numbers[-SAMPLE:]
        self.free = sorted(set(range(self.size + SAMPLE)).difference(numbers))[:SAMPLE]
        if self.size <= SMALL_TABLE:  # It is never checked, so its links would only take up memory.
            self._links = {}

    def _read_fd(self, name: str, directory: int, devices: Devices) -> None:
        try:
            if _matters(link := os.readlink(name, dir_fd=directory), devices):
                self._add(int(name), link, directory, devices)
        except PermissionError:
            _link(name, directory)  # Raises, unless it was only stat that failed.
        except OSError:
            return

    def _add(self, fd: int, link: str, directory: int, devices: Devices) -> None:
        self._links[fd] = link
        if link.startswith("socket:["):
            self.sockets.add(int(link[8:-1]))
        elif link.startswith("pipe:["):
            mode = os.lstat(str(fd), dir_fd=directory).st_mode  # The link's mode says which end it is.
            if mode & stat.S_IRUSR:
                self.reads[fd] = int(link[6:-1])
            if mode & stat.S_IWUSR:
                self.writes[fd] = int(link[6:-1])
        elif name := devices.identify(link, os.stat(str(fd), dir_fd=directory)):
            self.devices = device_set(self.devices, [name])
            devices.found_at[fd] = name

    def is_current(self, directory: int, devices: Devices, pace: Pace, has_run: bool) -> bool:
        """Whether a large table still has the same devices, sockets and pipes.

        A close shows in its link, and an open in the free numbers. What takes the number of a plain file that has
        just been closed shows only there, so each check also covers the next stretch of the table.
        """
        if self.size <= SMALL_TABLE or len(self._links) > self.size // 2:
            return False
        if _count(directory) not in (None, self.size) or any(_link(str(fd), directory) for fd in self.free):
            return False
        start = self._checked_to if self._checked_to <= self.ends[-1] else 0
        self._checked_to = start + SMALL_TABLE
        self.unchecked = (self.ends[-1] + SMALL_TABLE if has_run else self.unchecked) - SMALL_TABLE
        for fd in pace((*self._links, *self.ends, *range(start, self._checked_to))):
            link = _link(str(fd), directory)
            if (link if _matters(link, devices) else None) != self._links.get(fd):
                return False
        return True


class Tables:
    """Reads each of one process's tables once."""

    def __init__(self, folder: int, devices: Devices, pace: Pace) -> None:
        self._folder, self._devices, self._pace = folder, devices, pace
        self.of_thread: dict[str, Table] = {}
        self.distinct: list[Table] = []

    def read(self, threads: list[str], earlier: Mapping[str, Table], has_run: bool) -> None:
        """A table of `earlier` is kept if it passes a check. `has_run` is whether any thread has, since then."""
        known: list[str] = []  # The first thread with a table, and the latest. Threads are listed oldest first.
        for thread in self._pace(threads):
            try:
                twin = next((other for other in known if self._share(other, thread, len(threads))), None)
                if twin:
                    self.of_thread[thread] = self.of_thread[twin]
                else:
                    self._read_table(thread, earlier.get(thread), has_run)
                    known[1:] = [thread]
            except GONE:
                continue

    def _read_table(self, thread: str, earlier: Table | None, has_run: bool) -> None:
        directory = self._open(thread)
        try:
            table = (
                earlier if earlier and earlier.is_current(directory, self._devices, self._pace, has_run) else Table()
            )
            self.of_thread[thread] = table
            self.distinct.append(table)
            if table is not earlier:
                table.read(directory, self._devices, self._pace)
        finally:
            os.close(directory)

    def _open(self, thread: str) -> int:
        return os.open(f"task/{thread}/fd", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._folder)

    def _share(self, known: str, thread: str, threads: int) -> bool:
        """Whether `thread` has the table that was read through `known`. False means only that it has to be read."""
        table = self.of_thread[known]
        links = table.size * (threads - 1)
        if links <= CHEAPER_THAN_KCMP and "ctypes" not in sys.modules:
            return False
        if (answer := kcmp_files(int(known), int(thread))) is not None:
            return answer
        if links <= CHEAP_WITHOUT_KCMP:
            return False
        try:
            return self._sample(known, table.ends + table.free) == self._sample(thread, table.ends + table.free)
        except GONE:
            return False

    def _sample(self, thread: str, numbers: Iterable[int]) -> list[object]:
        """Two tables that have parted differ in their size, or where files were opened first, last or next."""
        directory = self._open(thread)
        try:
            return [_count(directory), *(_link(str(fd), directory) for fd in self._pace(numbers))]
        finally:
            os.close(directory)


def kcmp_files(one: int, other: int) -> bool | None:
    """Whether two threads share their table. None where kcmp is missing, or denied as it is in most containers."""
    import ctypes

    if KCMP is None:
        return None
    # Through CDLL the call gives up the GIL, which it must: kcmp waits for a process that is stuck in exec.
    answer: int = ctypes.CDLL(None).syscall(*map(ctypes.c_long, (KCMP, one, other, KCMP_FILES, 0, 0)))
    return None if answer < 0 else answer == 0


def _matters(link: str, devices: Devices) -> bool:
    return link.startswith(("socket:[", "pipe:[")) or devices.may_be_one(link)


def _link(name: str, directory: int) -> str:
    """It is empty if the number is free."""
    try:
        return os.readlink(name, dir_fd=directory)
    except PermissionError:
        raise
    except OSError:
        return ""


def _count(directory: int) -> int | None:
    """From Linux 6.2, the size of /proc/PID/fd is the number of fds."""
    return os.fstat(directory).st_size or None
