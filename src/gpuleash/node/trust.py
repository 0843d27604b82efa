"""What root may believe, and where it may write, on a machine that it shares with users."""

from __future__ import annotations

import errno
import os
import stat

from gpuleash.model import NOBODY_UIDS
from gpuleash.node import accounts

USERS_GID = 100  # A system gid by its number, yet some distributions put everyone in it.
MOST_SYMLINKS = 16
ACL_USER, ACL_GROUP = 2, 8


def owned_by_user(info: os.stat_result) -> bool:
    return _is_user(info.st_uid)


def writable_by_users(info: os.stat_result) -> bool:
    """Going by owner and mode alone."""
    if owned_by_user(info):
        return True
    if _mode_is_moot(info):
        return False
    return bool(info.st_mode & stat.S_IWOTH or (info.st_mode & stat.S_IWGRP and _may_hold_users(info.st_gid, info)))


def weak_point(path: str) -> str | None:
    """The part of `path` through which a user could change what it names, if there is one."""
    for place, info in reversed(walk(path)):
        if owned_by_user(info):
            return place
        if (writable_by_users(info) or _acl_lets_users_write(place, info)) and not _is_read_only(place):
            return place
    return None


def walk(path: str) -> list[tuple[str, os.stat_result]]:
    """Each directory, symlink and file that the kernel passes on its way to `path`, as far as they exist."""
    pending = (path if path.startswith("/") else f"{os.getcwd()}/{path}").split("/")
    passed, here, followed = [], "", 0
    while pending:
        name = pending.pop(0)
        if name in ("", ".", ".."):
            here = here.rpartition("/")[0] if name == ".." else here
            continue
        place = f"{here}/{name}"
        try:
            info = os.lstat(place)
            target = os.readlink(place) if stat.S_ISLNK(info.st_mode) else ""
        except FileNotFoundError:
            break
        passed.append((place, info))
        if not target:
            here = place
            continue
        here, followed = "" if target.startswith("/") else here, followed + 1
        if followed > MOST_SYMLINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        pending[:0] = target.split("/")
    return passed


def _is_user(uid: int) -> bool:
    """System accounts count as the admin's, and so does Slurm's, which often owns /etc/slurm."""
    return bool(uid) and (uid >= accounts.uid_min() or uid in NOBODY_UIDS) and not accounts.is_slurms(uid)


def _may_hold_users(gid: int, info: os.stat_result) -> bool:
    """Directories such as /var/log belong to system groups."""
    system = stat.S_ISDIR(info.st_mode) and gid != USERS_GID and gid < accounts.uid_min()
    return bool(gid) and not system and not accounts.is_slurms_group(gid)


def _mode_is_moot(info: os.stat_result) -> bool:
    """A symlink's mode means nothing, and in a sticky directory only an entry's owner can replace it."""
    return stat.S_ISLNK(info.st_mode) or bool(stat.S_ISDIR(info.st_mode) and info.st_mode & stat.S_ISVTX)


def _acl_lets_users_write(place: str, info: os.stat_result) -> bool:
    """With an ACL, the mode's group bits are the most that any of its entries grants."""
    if not info.st_mode & stat.S_IWGRP or _mode_is_moot(info):
        return False
    try:
        acl = os.getxattr(place, "system.posix_acl_access")
    except OSError:
        return False
    for at in range(4, len(acl), 8):  # After the version: a 16-bit tag, 16 bits of rwx, and a 32-bit id.
        tag, writes, who = acl[at], acl[at + 2] & stat.S_IWOTH, int.from_bytes(acl[at + 4 : at + 8], "little")
        if writes and ((tag == ACL_USER and _is_user(who)) or (tag == ACL_GROUP and _may_hold_users(who, info))):
            return True
    return False


def _is_read_only(place: str) -> bool:
    """kubelet gives a ConfigMap's directory mode 0777, and mounts it read-only. No other mount may offer a way in."""
    if not os.statvfs(place).f_flag & os.ST_RDONLY:
        return False
    from gpuleash.node import mounts

    names = mounts.writable_names(place)
    return names is not None and not any(all(_users_may_enter(info) for _, info in walk(name)[:-1]) for name in names)


def _users_may_enter(info: os.stat_result) -> bool:
    return owned_by_user(info) or bool(info.st_mode & stat.S_IXOTH or (info.st_mode & stat.S_IXGRP and info.st_gid))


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
