"""Changing the files under a prefix while jobs run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path


def put(root: Path, files: Mapping[Path, bytes], executable: Iterable[Path] = ()) -> int:
    """Write every draft, and only then rename them, in order. On an error nothing has changed.

    Returns how many files were not already as wanted.
    """
    modes = dict.fromkeys(files, 0o644) | dict.fromkeys(executable, 0o755)
    drafts: dict[Path, Path] = {}
    with contextlib.ExitStack() as undo:
        for name, data in files.items():
            path = root / name
            with contextlib.suppress(OSError):
                if path.read_bytes() == data and path.stat().st_mode & 0o7777 == modes[name]:
                    continue
            for directory in reversed([parent for parent in path.parents if not parent.is_dir()]):
                directory.mkdir()
                undo.callback(directory.rmdir)
                directory.chmod(0o755)
            draft = drafts[path] = path.with_name(f".{path.name}.{os.urandom(4).hex()}.new")
            with draft.open("xb") as file:
                undo.callback(draft.unlink)
                os.fchmod(file.fileno(), modes[name])
                file.write(data)
        undo.pop_all()
    for path, draft in drafts.items():
        draft.replace(path)
    return len(drafts)
