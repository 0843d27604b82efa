"""A process's fd table, read through one thread that lives."""

from __future__ import annotations

import os
import stat

from gpuleash.model import device_set
from gpuleash.node.deadline import TimeIsUp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuleash.node.deadline import Pace
    from gpuleash.node.gpus import Devices

MOST_GUESSES = 256


class Table:
    """What one fd table holds."""

    def __init__(self) -> None:
        self.devices = device_set()
        self.sockets: set[int] = set()  # Inodes.
        self.reads: dict[int, int] = {}  # By fd, the inode of a pipe.
        self.writes: dict[int, int] = {}

    def read(self, folder: int, thread: str, devices: Devices, pace: Pace) -> None:
        """`folder` is the process's, under /proc. Raises TimeIsUp, and then has what it has found so far."""
        directory = os.open(f"task/{thread}/fd", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder)
        try:
            with os.scandir(directory) as entries:
                for entry in pace(entries):
                    self._read_fd(entry.name, directory, devices)
        except TimeIsUp:  # A fork has the GPU under the same number as its parent and its siblings.
            for fd in list(devices.found_at)[-MOST_GUESSES:]:
                self._read_fd(str(fd), directory, devices)
            raise
        finally:
            os.close(directory)

    def _read_fd(self, name: str, directory: int, devices: Devices) -> None:
        """readlink never touches the file's own filesystem, which may be dead. stat does."""
        try:
            link = os.readlink(name, dir_fd=directory)
        except PermissionError:
            raise
        except OSError:  # It has just been closed.
            return
        try:
            self._add(name, link, directory, devices)
        except OSError:
            return

    def _add(self, name: str, link: str, directory: int, devices: Devices) -> None:
        if link.startswith("socket:["):
            self.sockets.add(int(link[8:-1]))
        elif link.startswith("pipe:["):
            mode = os.lstat(name, dir_fd=directory).st_mode  # The link's mode says which end it is.
            if mode & stat.S_IRUSR:
                self.reads[int(name)] = int(link[6:-1])
            if mode & stat.S_IWUSR:
                self.writes[int(name)] = int(link[6:-1])
        elif devices.may_be_one(link) and (device := devices.identify(link, os.stat(name, dir_fd=directory))):
            self.devices = device_set(self.devices, [device])
            devices.found_at[int(name)] = device
