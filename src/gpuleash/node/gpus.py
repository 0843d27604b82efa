"""Which GPU devices a process holds, by an fd or by a mapping."""

from __future__ import annotations

import os
import stat

from gpuleash.node.proc import GONE

NVIDIA_MAJOR = 195
MOST_GPU_MINORS = 248  # Above are nvidiactl and nvidia-modeset.
MOST_FDS = 1 << 18  # Per process, over all its threads.
MOST_MAPS_BYTES = 64 << 20


class TooMuch(Exception):
    """A user-sized read reached its limit."""


def gpu_numbers(devices: frozenset[str] | set[str]) -> list[int]:
    """The N of each /dev/nvidiaN. nvidiactl, nvidia-uvm and kfd do not say which GPU they pin."""
    return sorted(int(name[6:]) for name in devices if name.startswith("nvidia") and name[6:].isdigit())


def label(devices: frozenset[str] | set[str]) -> str:
    """`GPU 0, 3`, or failing that `/dev/nvidiactl`."""
    numbers = gpu_numbers(devices)
    return f"GPU {', '.join(map(str, numbers))}" if numbers else ", ".join(f"/dev/{n}" for n in sorted(devices))


def _device_name(path: str) -> str | None:
    """A container or a chroot puts its own directories in front of /dev."""
    directory, _, name = path.removesuffix(" (deleted)").rpartition("/")
    in_dev = directory.endswith("/dev") or not directory
    return name if in_dev and (name.startswith("nvidia") or name == "kfd") else None


class Devices:
    """The node's GPU device files. A path is the user's text, so its device number has to agree."""

    def __init__(self) -> None:
        self.files: dict[str, os.stat_result] = {}
        for name in os.listdir("/dev"):
            try:
                if _device_name(f"/dev/{name}") and stat.S_ISCHR((info := os.stat(f"/dev/{name}")).st_mode):
                    self.files[name] = info
            except OSError:
                continue

    def _confirmed(self, name: str, info: os.stat_result) -> str | None:
        if not stat.S_ISCHR(info.st_mode):
            return None
        if os.major(info.st_rdev) == NVIDIA_MAJOR and os.minor(info.st_rdev) < MOST_GPU_MINORS:
            return f"nvidia{os.minor(info.st_rdev)}"  # A container may number its GPUs anew.
        return name if name in self.files and self.files[name].st_rdev == info.st_rdev else None

    def in_fds(self, proc: int, thread: str, found: set[str], allowance: int) -> int:
        """Add what one thread's fds hold to `found`, and return how many fds it has."""
        count = 0
        table = os.open(f"task/{thread}/fd", os.O_RDONLY | os.O_DIRECTORY, dir_fd=proc)
        try:
            with os.scandir(table) as entries:
                for count, entry in enumerate(entries, 1):
                    if count > allowance:
                        raise TooMuch(f"more than {MOST_FDS} fds")
                    try:
                        # readlink never touches the file's own filesystem, which may be dead. stat does.
                        name = _device_name(os.readlink(entry.name, dir_fd=table))
                        if name and (name := self._confirmed(name, os.stat(entry.name, dir_fd=table))):
                            found.add(name)
                    except PermissionError:
                        os.readlink(entry.name, dir_fd=table)  # Raises, unless it was only stat that failed.
                    except OSError:
                        continue
        finally:
            os.close(table)
        return count

    def in_maps(self, proc: int, thread: str, found: set[str]) -> None:
        """`7f1c2a000000-7f1c2a001000 rw-s 00000000 00:05 712      /dev/nvidia0`"""
        size = 0
        with open(os.open(f"task/{thread}/maps", os.O_RDONLY, dir_fd=proc), "rb") as maps:
            for line in maps:
                size += len(line)
                if size > MOST_MAPS_BYTES:
                    raise TooMuch(f"more than {MOST_MAPS_BYTES >> 20} MiB of maps")
                if b"/nvidia" in line or b"/kfd" in line:
                    span, _, _, disk, inode, path = os.fsdecode(line).rstrip("\n").split(None, 5)
                    name = _device_name(path)
                    if name and name not in found and (name := self._mapped(name, thread, span, disk, int(inode))):
                        found.add(name)

    def _mapped(self, name: str, thread: str, span: str, disk: str, inode: int) -> str | None:
        ours = self.files.get(name)
        if ours and (os.makedev(*(int(part, 16) for part in disk.split(":"))), inode) == (ours.st_dev, ours.st_ino):
            return name
        try:  # A container's own node for the same device. This link is for root alone.
            unpadded = "-".join(end.lstrip("0") for end in span.split("-"))
            return self._confirmed(name, os.stat(f"/proc/{thread}/map_files/{unpadded}"))
        except GONE:
            return None
