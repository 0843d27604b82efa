"""Which uids belong to people."""

from __future__ import annotations

NOBODY = (65534, 65535, 4294967294, 4294967295)
DYNAMIC_USERS = range(61184, 65520)  # systemd's DynamicUser=

_uid_min: int | None = None


def uid_min() -> int:
    """UID_MIN from /etc/login.defs."""
    global _uid_min
    if _uid_min is None:
        _uid_min = 1000
        try:
            with open("/etc/login.defs", "rb") as file:
                for line in file:
                    if b"UID_MIN" in line and line.split()[0] == b"UID_MIN":
                        _uid_min = max(1, int(line.split()[1]))
        except (OSError, ValueError, IndexError):
            pass
    return _uid_min


def is_ordinary(uid: int, first: int) -> bool:
    """Whether `uid` is a person's, on a node whose UID_MIN is `first`."""
    return uid >= first and uid not in NOBODY and uid not in DYNAMIC_USERS


def is_slurms(uid: int) -> bool:
    """Whether the node's own account `slurm` has this uid. Debian gives it 64030, far above UID_MIN."""
    return _slurm_entry("/etc/passwd")[2:3] == [b"%d" % uid]


def is_slurms_group(gid: int) -> bool:
    """Whether the node's own group `slurm` has this gid, and no other member."""
    return _slurm_entry("/etc/group")[2:] in ([b"%d" % gid, b""], [b"%d" % gid, b"slurm"])


def _slurm_entry(path: str) -> list[bytes]:
    """Not through NSS, whose servers can hang."""
    try:
        with open(path, "rb") as file:
            return next((line.strip().split(b":") for line in file if line.startswith(b"slurm:")), [])
    except OSError:
        return []
