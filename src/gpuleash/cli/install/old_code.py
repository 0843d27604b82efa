"""Removing the hooks' earlier copies of the package. A hook may run as long as its job, and imports as it goes."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import shutil
from collections.abc import Collection
from pathlib import Path

from gpuleash.cli.install import layout


def remove_unused(root: Path, keep: Collection[str]) -> None:
    """Remove each copy under the prefix that `keep` does not name and no hook runs. A later install takes the rest."""
    for name in layout.copies(root):
        if str(name) not in keep and not _runs_here(name) and not _is_locked(root / name):
            shutil.rmtree(root / name, ignore_errors=True)


def _runs_here(name: Path) -> bool:
    """Whether a process on this node runs one of the copy's scripts. Earlier releases' hooks take no lock."""
    scripts = tuple(f"/{name}/{script}.py".encode() for script in layout.SCRIPTS)
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            # Reading a command line can block on its process's memory, so users' are left unread.
            if process.stat().st_uid == 0:
                words = (process / "cmdline").read_bytes().split(b"\0")
                if any(word.endswith(scripts) for word in words):
                    return True
    return False


def _is_locked(copy: Path) -> bool:
    """Whether a hook holds its lock on the copy, from any node or container that shares the prefix."""
    try:
        with (copy / "places.py").open("rb+") as file:
            # An NFS server sees its clients' flock as a lockf.
            for lock in (fcntl.flock, fcntl.lockf):
                lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                lock(file, fcntl.LOCK_UN)
    except OSError as error:
        return error.errno in (errno.EAGAIN, errno.EACCES)
    return False
