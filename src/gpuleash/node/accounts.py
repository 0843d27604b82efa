"""Which uids belong to people."""

from __future__ import annotations

import os

_uid_min: int | None = None


def uid_min() -> int:
    """UID_MIN from /etc/login.defs."""
    global _uid_min
    if _uid_min is None:
        _uid_min = 1000
        try:
            with open("/etc/login.defs", "rb") as file:
                before, *afters = (b"\n" + file.read()).split(b"UID_MIN")
            for after in afters:
                if not before.rpartition(b"\n")[2].strip():  # Not SYS_UID_MIN, and not a comment.
                    _uid_min = max(1, int(after.split(None, 1)[0]))
                before = after
        except (OSError, ValueError, IndexError):
            pass
    return _uid_min


def owns_subuid(uid: int, name: str, subuid: int) -> bool:
    """Returns whether /etc/subuid gives `subuid` to the user, for their rootless containers: `ana:100000:65536`."""
    try:
        with open("/etc/subuid", "rb") as file:
            rows = [line.strip().split(b":") for line in file]
        ranges = (row[1:] for row in rows if len(row) == 3 and row[0] in (b"%d" % uid, os.fsencode(name)))
        return any(int(first) <= subuid < int(first) + int(count) for first, count in ranges)
    except (OSError, ValueError):
        return False


def is_slurms(uid: int) -> bool:
    """Returns whether the node's own account `slurm` has this uid. Debian gives it 64030, far above UID_MIN."""
    return _slurm_entry("/etc/passwd")[2:3] == [b"%d" % uid]


def is_slurms_group(gid: int) -> bool:
    """Returns whether the node's own group `slurm` has this gid, and no other member."""
    return _slurm_entry("/etc/group")[2:] in ([b"%d" % gid, b""], [b"%d" % gid, b"slurm"])


def _slurm_entry(path: str) -> list[bytes]:
    """Not through NSS, whose servers can hang."""
    try:
        with open(path, "rb") as file:
            return next((line.strip().split(b":") for line in file if line.startswith(b"slurm:")), [])
    except OSError:
        return []
