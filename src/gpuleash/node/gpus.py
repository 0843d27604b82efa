"""Which GPU devices a process holds, by an fd or by a mapping."""

from __future__ import annotations

import os
import stat

from gpuleash.model import gpu_numbers
from gpuleash.node.proc import GONE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from gpuleash.node.deadline import Pace

BUILT_IN = ("kfd", "dxg")  # AMD, and any GPU under WSL.
NVIDIA_MAJOR = 195
MOST_GPU_MINORS = 248  # Above are nvidiactl and nvidia-modeset.


def label(devices: Iterable[str], smi_numbers: Mapping[int, int]) -> str:
    """Returns `GPU 0, 3`, as nvidia-smi counts, or where that is not known `/dev/nvidia0` or `/dev/nvidiactl`."""
    minors = gpu_numbers(devices := sorted(devices))
    if minors and all(minor in smi_numbers for minor in minors):
        return f"GPU {', '.join(map(str, sorted(smi_numbers[minor] for minor in minors)))}"
    return ", ".join(f"/dev/{name}" for name in [f"nvidia{minor}" for minor in minors] or devices)


def label_of(minors: Iterable[int], smi_numbers: Mapping[int, int]) -> str:
    """Returns the same, for the N of each /dev/nvidiaN."""
    return label([f"nvidia{minor}" for minor in minors], smi_numbers)


class Devices:
    """The node's GPU device files, by their names under /dev. A path is the user's text, and identifies nothing."""

    def __init__(self, globs: tuple[str, ...] = ()) -> None:
        entries = [entry for entry in os.scandir("/dev") if entry.name.startswith("nvidia") or entry.name in BUILT_IN]
        paths = [os.path.realpath(entry) if entry.is_symlink() else entry.path for entry in entries]
        if globs:
            import glob

            paths += [os.path.realpath(path) for pattern in globs for path in glob.glob(pattern)]
        self.files: dict[str, os.stat_result] = {}
        for path in paths:
            try:
                if stat.S_ISCHR((info := os.stat(path)).st_mode):
                    self.files[path.removeprefix("/dev/")] = info
            except OSError:
                continue
        self.found_at: dict[int, str] = {}  # The fd numbers under which any process has had one of them.
        self._by_inode = {(info.st_dev, info.st_ino): name for name, info in self.files.items()}
        self._by_base = {name.rpartition("/")[2]: name for name in self.files}
        self._in_maps = {f"{os.major(d):02x}:{os.minor(d):02x} {i}".encode(): n for (d, i), n in self._by_inode.items()}

    def may_be_one(self, path: str) -> bool:
        """A container puts its own directories in front of /dev. Once it has been removed, its files read "/"."""
        if "/dev/" not in path and path.rfind("/") != 0:
            return False
        directory, _, base = path.removesuffix(" (deleted)").rpartition("/")
        named = base in self._by_base or base.startswith("nvidia")
        return path.startswith("/") and (not directory or (named and "/dev/" in f"{directory}/"))

    def may_be_in_maps(self, maps: bytes) -> bool:
        """Returns whether the text of /proc/PID/maps has a GPU's inode, or a path under /dev that may be a GPU's."""
        if not (b"/dev/" in maps or b" /\n" in maps or b" (deleted)\n" in maps):
            return False
        paths = (os.fsdecode(line.split(None, 5)[-1]) for line in maps.splitlines() if b"/dev/" in line)
        return any(inode + b" " in maps for inode in self._in_maps) or any(map(self.may_be_one, paths))

    def identify(self, path: str, info: os.stat_result) -> str | None:
        """The device's name under the node's /dev, or None if the file is no GPU."""
        if not stat.S_ISCHR(info.st_mode):
            return None
        if name := self._by_inode.get((info.st_dev, info.st_ino)):
            return name
        if os.major(info.st_rdev) == NVIDIA_MAJOR and os.minor(info.st_rdev) < MOST_GPU_MINORS:
            return f"nvidia{os.minor(info.st_rdev)}"  # A container may number its GPUs anew.
        name = self._by_base.get(path.removesuffix(" (deleted)").rpartition("/")[2])
        return name if name and self.files[name].st_rdev == info.st_rdev else None

    def in_maps(self, folder: int, thread: str, pace: Pace) -> set[str]:
        """`7f1c2a000000-7f1c2a001000 rw-s 00000000 00:05 712      /dev/nvidia0`"""
        found: set[str] = set()
        with open(os.open(f"task/{thread}/maps", os.O_RDONLY, dir_fd=folder), "rb") as maps:
            for line in pace(maps):
                if b"/dev/" in line or line.endswith((b" /\n", b" (deleted)\n")):
                    span, _, _, disk, inode, rest = line.split(None, 5)
                    name, path = self._in_maps.get(disk + b" " + inode), os.fsdecode(rest[:-1])
                    if not name and self.may_be_one(path):
                        name = self._mapped(path, thread, span.decode())
                    found.update([name] if name else [])
        return found

    def _mapped(self, path: str, thread: str, span: str) -> str | None:
        """A container's own node for the same device. This link is for root alone."""
        if "/dev/" not in path:
            return None
        try:
            unpadded = "-".join(end.lstrip("0") for end in span.split("-"))
            return self.identify(path, os.stat(f"/proc/{thread}/map_files/{unpadded}"))
        except GONE:
            return None
