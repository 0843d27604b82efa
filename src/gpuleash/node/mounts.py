"""What the mount table says about a file that looks writable and is mounted read-only."""

from __future__ import annotations

import os

# On any other kind, such as NFS, a read-only mount says nothing about what other machines may write.
UNSHARED = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "ramfs", "overlay", "squashfs", "erofs")
FROM_THE_HOST = ("9p", "virtiofs")  # How gVisor and Kata hand a volume to a pod.


class _Mount:
    def __init__(self, line: str) -> None:
        """`36 35 8:1 /var/lib/kubelet/pods/x /etc/slurm ro,relatime shared:1 - ext4 /dev/sda1 rw`"""
        fields = line.split(" ")
        self.device, self.kind = fields[2], fields[fields.index("-") + 1]
        self.root, self.point = _directory(fields[3]), _directory(fields[4])


def writable_names(path: str) -> list[str] | None:
    """The paths to the same file through writable mounts, or None if other machines may have some.

    `path` is absolute, and has no symlink in it.
    """
    with open("/proc/self/mountinfo", "rb") as file:
        mounts = [_Mount(os.fsdecode(line)) for line in file]
    above = [mount for mount in reversed(mounts) if f"{path}/".startswith(mount.point)]
    own = max(above, key=lambda mount: len(mount.point), default=None)
    if not own or own.kind not in UNSHARED + FROM_THE_HOST:
        return None
    inside = own.root + f"{path}/".removeprefix(own.point)
    views = [mount for mount in mounts if mount.device == own.device and inside.startswith(mount.root)]
    names = [os.path.normpath(mount.point + inside.removeprefix(mount.root)) for mount in views]
    return [name for name in names if _is_writable_name(name, path)]


def _is_writable_name(name: str, path: str) -> bool:
    try:  # Another mount may cover it.
        return os.path.samefile(name, path) and not os.statvfs(name).f_flag & os.ST_RDONLY
    except OSError:
        return False


def _directory(field: str) -> str:
    for char in " \t\n\\":
        field = field.replace(f"\\{ord(char):03o}", char)
    return field.rstrip("/") + "/"
