"""Changing the files under a prefix while jobs run."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path


def put(root: Path, files: Mapping[Path, bytes], executable: Iterable[Path] = ()) -> int:
    """Write every draft, and only then rename them, in order. If one cannot be written, nothing has changed.

    Returns how many files were not already as wanted.
    """
    modes = dict.fromkeys(files, 0o644) | dict.fromkeys(executable, 0o755)
    drafts: dict[Path, Path] = {}
    with contextlib.ExitStack() as undo:
        for name, data in files.items():
            path = root / name
            if _is_already(path, data, modes[name]):
                continue
            if path.is_dir():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
            for directory in reversed([parent for parent in path.parents if not parent.is_dir()]):
                directory.mkdir(exist_ok=True)  # Other nodes may be installing to the same shared prefix.
                undo.callback(_attempt, directory.rmdir)
                directory.chmod(0o755)
            draft = drafts[path] = path.with_name(f".{path.name}.{os.urandom(4).hex()}.new")
            undo.callback(_attempt, draft.unlink)
            try:
                _write(draft, data, modes[name])
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from None
        for path, draft in drafts.items():
            draft.replace(path)
        undo.pop_all()
    return len(drafts)


def closed_to_users(path: Path) -> Path | None:
    """The directory above `path` that keeps users from it, if there is one."""
    with contextlib.suppress(OSError):
        return next((above for above in reversed(path.parents) if not above.stat().st_mode & stat.S_IXOTH), None)
    return None


def _is_already(path: Path, data: bytes, mode: int) -> bool:
    try:
        info = path.lstat()
        return (info.st_mode, info.st_uid) == (stat.S_IFREG | mode, os.geteuid()) and path.read_bytes() == data
    except OSError:
        return False


def _write(path: Path, data: bytes, mode: int) -> None:
    with path.open("xb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(data)
        if mode & stat.S_IXUSR:  # A Prolog that a power cut has left empty would drain the node.
            file.flush()
            os.fsync(file.fileno())


def _attempt(step: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):
        step()
