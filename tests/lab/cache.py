"""What the lab builds is kept under a hash of its sources, for every process of a run and for later runs."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import time
from pathlib import Path

CACHE = Path("/var/cache/gpuleash/lab")
KEPT_SECONDS = 24 * 3600


def directory_for(name, *sources):
    """A directory that nodes can read. Each source is a file, a tree or a string."""
    digest = hashlib.sha256()
    for source in sources:
        if isinstance(source, str):
            digest.update(source.encode())
            continue
        for path in sorted([source, *source.rglob("*")]):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(repr((str(path.relative_to(source)), path.read_bytes())).encode())
    directory = CACHE / f"{name}-{digest.hexdigest()[:16]}"
    for path in (CACHE.parent, CACHE, directory):
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
    directory.touch()
    _forget_unused()
    return directory


def _forget_unused():
    for directory in CACHE.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process was first.
            if directory.stat().st_mtime < time.time() - KEPT_SECONDS:
                shutil.rmtree(directory)


def build_once(path, build):
    """Call `build` to make the directory `path`, unless it has been made and nothing has written to it since."""
    stamp = path.with_name(f"{path.name}.built")
    with open(path.with_name(f"{path.name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == _listing(path):
            return
        shutil.rmtree(path, ignore_errors=True)
        build()
        stamp.write_text(_listing(path))


def _listing(directory):
    files = sorted(os.path.join(folder, name) for folder, _, names in os.walk(directory) for name in names)
    return "".join(f"{file} {os.lstat(file).st_ctime_ns}\n" for file in files if "__pycache__" not in file)
