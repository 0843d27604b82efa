"""Removing the hooks' earlier copies of the package. A hook may run as long as its job, and imports as it goes."""

from __future__ import annotations

import errno
import fcntl
import shutil
from collections.abc import Collection
from pathlib import Path

from gpuleash.cli.install import layout


def remove_unused(root: Path, keep: Collection[str]) -> None:
    """Remove each copy under the prefix that `keep` does not name and no hook runs. A later install takes the rest."""
    for name in layout.copies(root):
        if str(name) not in keep and not _is_locked(root / name):
            shutil.rmtree(root / name, ignore_errors=True)


def _is_locked(copy: Path) -> bool:
    """Returns whether a hook holds its lock on the copy, from any node or container that shares the prefix."""
    try:
        with (copy / "places.py").open("rb+") as file:
            # An NFS server sees its clients' flock as a lockf.
            for lock in (fcntl.flock, fcntl.lockf):
                lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                lock(file, fcntl.LOCK_UN)
    except OSError as error:
        return error.errno in (errno.EAGAIN, errno.EACCES)
    return False
