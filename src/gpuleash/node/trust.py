"""What root may believe, and where it may write, on a machine that it shares with users."""

from __future__ import annotations

import errno
import os
import stat

from gpuleash.node import accounts

USERS_GID = 100  # A system gid by its number, yet some distributions put everyone in it.
MOST_SYMLINKS = 16


def writable_by_users(info: os.stat_result) -> bool:
    """System accounts count as the admin's: SlurmUser often owns /etc/slurm."""
    if info.st_uid and (info.st_uid >= accounts.uid_min() or info.st_uid in accounts.NOBODY):
        return True
    if stat.S_ISLNK(info.st_mode):
        return False
    if not stat.S_ISDIR(info.st_mode):
        return bool(info.st_mode & stat.S_IWOTH or (info.st_mode & stat.S_IWGRP and info.st_gid))
    if info.st_mode & stat.S_ISVTX:
        return False
    users_group = info.st_mode & stat.S_IWGRP and (info.st_gid == USERS_GID or info.st_gid >= accounts.uid_min())
    return bool(info.st_mode & stat.S_IWOTH or users_group)


def weak_point(path: str) -> str | None:
    """The part of `path` through which a user could change what it names, if there is one."""
    for place in {os.path.abspath(path), os.path.realpath(path)}:
        while place != "/":
            try:
                if writable_by_users(os.lstat(place)):
                    return place
            except FileNotFoundError:
                pass
            place = os.path.dirname(place)
    return None


def open_directory(path: str) -> int:
    """Open a directory for use as a dir_fd, following only symlinks that root made."""
    pending, followed = path.split("/"), 0
    fd = os.open("/", os.O_PATH)
    try:
        while pending:
            name = pending.pop(0) or "."
            above, fd = fd, os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
            info = os.fstat(fd)
            if not stat.S_ISLNK(info.st_mode):
                os.close(above)
                continue
            target = os.readlink("", dir_fd=fd)
            os.close(fd)
            fd, followed = above, followed + 1
            if info.st_uid != 0 or followed > MOST_SYMLINKS:
                raise OSError(errno.ELOOP, f"{name} is a symlink that root does not own", path)
            pending[:0] = ["/"] * target.startswith("/") + target.split("/")
    except OSError:
        os.close(fd)
        raise
    return fd


def replace(path: str, data: bytes, mode: int = 0o644) -> None:
    """Write a file by rename, so that a reader sees the old one or the new one, whole."""
    directory, name = os.path.split(os.path.abspath(path))
    draft = f".{name}.{os.urandom(4).hex()}.new"
    place = open_directory(directory)
    try:
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=place)
        try:
            with open(fd, "wb") as file:
                os.fchmod(fd, mode)
                file.write(data)
            os.rename(draft, name, src_dir_fd=place, dst_dir_fd=place)
        except OSError:
            os.unlink(draft, dir_fd=place)
            raise
    finally:
        os.close(place)
