"""Which GPU devices a process holds, by an fd or by a mapping."""

from __future__ import annotations

import os
import stat

from gpuleash.model import gpu_numbers
from gpuleash.node.proc import GONE

BUILT_IN = ("kfd", "dxg")  # AMD, and any GPU under WSL.
NVIDIA_MAJOR = 195
MOST_GPU_MINORS = 248  # Above are nvidiactl and nvidia-modeset.
MOST_FDS = 1 << 18  # Per process, over all its threads.
MOST_MAPS_BYTES = 64 << 20


class TooMuch(Exception):
    """A user-sized read reached its limit."""


def label(devices: frozenset[str] | set[str]) -> str:
    """`GPU 0, 3`, or failing that `/dev/nvidiactl`."""
    numbers = gpu_numbers(devices)
    return f"GPU {', '.join(map(str, numbers))}" if numbers else ", ".join(f"/dev/{n}" for n in sorted(devices))


class Holdings:
    """What one process has open."""

    def __init__(self) -> None:
        self.devices: set[str] = set()
        self.sockets: set[int] = set()
        self.pipes: dict[str, tuple[int, int]] = {}  # By fd: the inode, and the link's mode, which says which end.


class Devices:
    """The node's GPU device files, by their names under /dev. A path is the user's text, and identifies nothing."""

    def __init__(self, globs: tuple[str, ...] = ()) -> None:
        paths = [f"/dev/{name}" for name in os.listdir("/dev") if name.startswith("nvidia") or name in BUILT_IN]
        if globs:
            import glob

            paths += [path for pattern in globs for path in glob.glob(pattern)]
        self.files: dict[str, os.stat_result] = {}
        for path in paths:
            try:
                if stat.S_ISCHR((info := os.stat(path)).st_mode):
                    self.files[os.path.realpath(path).removeprefix("/dev/")] = info
            except OSError:
                continue
        self._by_inode = {(info.st_dev, info.st_ino): name for name, info in self.files.items()}
        self._by_base = {name.rpartition("/")[2]: name for name in self.files}
        self._in_maps = {f"{os.major(d):02x}:{os.minor(d):02x} {i}".encode(): n for (d, i), n in self._by_inode.items()}

    def _may_be_one(self, path: str) -> bool:
        """A container puts its own directories in front of /dev. Once it has been removed, its files read "/"."""
        directory, _, base = path.removesuffix(" (deleted)").rpartition("/")
        named = base in self._by_base or base.startswith("nvidia")
        return path.startswith("/") and (not directory or (named and "/dev/" in f"{directory}/"))

    def _identify(self, path: str, info: os.stat_result) -> str | None:
        if not stat.S_ISCHR(info.st_mode):
            return None
        if name := self._by_inode.get((info.st_dev, info.st_ino)):
            return name
        if os.major(info.st_rdev) == NVIDIA_MAJOR and os.minor(info.st_rdev) < MOST_GPU_MINORS:
            return f"nvidia{os.minor(info.st_rdev)}"  # A container may number its GPUs anew.
        name = self._by_base.get(path.removesuffix(" (deleted)").rpartition("/")[2])
        return name if name and self.files[name].st_rdev == info.st_rdev else None

    def in_fds(self, folder: int, thread: str, found: Holdings, allowance: int) -> int:
        """Add what one thread's fds hold to `found`, and return how many fds it has."""
        count = 0
        table = os.open(f"task/{thread}/fd", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder)
        try:
            with os.scandir(table) as entries:
                for count, entry in enumerate(entries, 1):
                    if count > allowance:
                        raise TooMuch(f"more than {MOST_FDS} fds")
                    try:
                        # readlink never touches the file's own filesystem, which may be dead. stat does.
                        path = os.readlink(entry.name, dir_fd=table)
                        if path.startswith("socket:["):
                            found.sockets.add(int(path[8:-1]))
                        elif path.startswith("pipe:[") and entry.name not in found.pipes:
                            found.pipes[entry.name] = int(path[6:-1]), os.lstat(entry.name, dir_fd=table).st_mode
                        elif self._may_be_one(path) and (
                            name := self._identify(path, os.stat(entry.name, dir_fd=table))
                        ):
                            found.devices.add(name)
                    except PermissionError:
                        os.readlink(entry.name, dir_fd=table)  # Raises, unless it was only stat that failed.
                    except OSError:
                        continue
        finally:
            os.close(table)
        return count

    def in_maps(self, folder: int, thread: str) -> set[str]:
        """`7f1c2a000000-7f1c2a001000 rw-s 00000000 00:05 712      /dev/nvidia0`"""
        found: set[str] = set()
        size = 0
        with open(os.open(f"task/{thread}/maps", os.O_RDONLY, dir_fd=folder), "rb") as maps:
            for line in maps:
                size += len(line)
                if size > MOST_MAPS_BYTES:
                    raise TooMuch(f"more than {MOST_MAPS_BYTES >> 20} MiB of maps")
                if b"/dev/" in line or line.endswith((b" /\n", b" (deleted)\n")):
                    span, _, _, disk, inode, rest = line.split(None, 5)
                    name, path = self._in_maps.get(disk + b" " + inode), os.fsdecode(rest[:-1])
                    if not name and self._may_be_one(path):
                        name = self._mapped(path, thread, span.decode())
                    found.update([name] if name else [])
        return found

    def _mapped(self, path: str, thread: str, span: str) -> str | None:
        """A container's own node for the same device. This link is for root alone."""
        if "/dev/" not in path:
            return None
        try:
            unpadded = "-".join(end.lstrip("0") for end in span.split("-"))
            return self._identify(path, os.stat(f"/proc/{thread}/map_files/{unpadded}"))
        except GONE:
            return None
