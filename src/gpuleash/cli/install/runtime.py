"""What the hooks run: a copy of the package under the prefix, so that no pip upgrade changes it under a job."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from gpuleash.cli.install import InstallError, layout
from gpuleash.node import programs, trust

SYSTEM_PYTHON = "/usr/bin/python3"
DEPENDENCIES = ("psutil", "pynvml", "pyslurm")
PLACES = """\
import _thread, fcntl, os, sys

sys.path += {dependencies!r}
os.environ["PATH"] = {path!r}


def lock(fd):
    '''`gpuleash install` leaves a copy that is locked. The fd stays open for good, in forks too.'''
    try:
        fcntl.flock(fd, fcntl.LOCK_SH)
    except OSError:  # Some filesystems have no locks.
        pass


_thread.start_new_thread(lock, (os.open(__file__, os.O_RDONLY),))  # On NFS, a lock can hang where reads do not.
"""


def interpreter(warn: Callable[[str], None]) -> str:
    """Not the venv's, which may go away. The system's name for it outlasts a distribution's upgrade."""
    running = os.path.realpath(sys.executable)
    if running == os.path.realpath(SYSTEM_PYTHON):
        return SYSTEM_PYTHON
    if not (weak := trust.weak_point(running)):
        return running
    try:
        programs.run([SYSTEM_PYTHON, "-IS", "-c", "import sys; assert sys.version_info >= (3, 9)"], 10)
    except programs.ProgramError:
        raise InstallError(
            f"the hooks run as root, and a user can write to {weak}. Use a Python that root owns"
        ) from None
    warn(f"a user can write to {weak}, so the hooks use {SYSTEM_PYTHON}")
    return SYSTEM_PYTHON


def dependency_directories(warn: Callable[[str], None], destdir: str | None = None) -> list[str]:
    """One that is staged under `destdir` goes by the path that it will have, where root will own it."""
    directories = []
    for name in DEPENDENCIES:
        if not (spec := importlib.util.find_spec(name)) or not spec.origin:
            continue
        directory = Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
        if destdir and (stage := Path(destdir).resolve()) != Path("/") and stage in directory.resolve().parents:
            directories.append(str("/" / directory.resolve().relative_to(stage)))
        elif weak := trust.weak_point(spec.origin):
            warn(f"a user can write to {weak}, so the hooks do without {name}. Install gpuleash as root to change that")
        else:
            directories.append(str(directory))
    return list(dict.fromkeys(directories))


def _search_path() -> str:
    """slurmd sets no PATH, and a site's Slurm may be anywhere."""
    squeue = programs.find("squeue")
    own = [os.path.dirname(squeue)] if squeue and not trust.weak_point(squeue) else []
    system = programs.SYSTEM_PATH.split(":")
    return ":".join([*(directory for directory in own if directory not in system), *system])


def sources() -> dict[Path, bytes]:
    """The package and the hooks' scripts, by their paths in the copy. A wheel and its checkout give the same."""
    paths = (path for path in sorted(layout.PACKAGE.rglob("*.py")) if layout.PACKAGE / "data" not in path.parents)
    modules = {path.relative_to(layout.PACKAGE.parent): path.read_bytes() for path in paths}
    scripts = (*layout.source("prolog").glob("*.py"), *layout.source("epilog").glob("*.py"))
    return modules | {Path(script.name): script.read_bytes() for script in scripts}


def code(prefix: Path, python: str, dependencies: list[str]) -> tuple[Path, dict[Path, bytes]]:
    """A directory under the prefix that is named after its contents, and its files."""
    modules = sources()
    path = _search_path()
    digest = hashlib.sha256(repr((sorted(modules.items()), python, dependencies, path)).encode()).hexdigest()[:12]
    directory = layout.LIBRARY / digest
    places = PLACES.format(dependencies=dependencies, path=path)
    modules[Path("places.py")] = places.encode()
    files = modules | _compiled(modules, python, prefix / directory)
    return directory, {directory / name: data for name, data in files.items()}


def _compiled(modules: dict[Path, bytes], python: str, destination: Path) -> dict[Path, bytes]:
    """Compiling at each start would cost a clean hook many times its run, and the prefix may be read-only."""
    with tempfile.TemporaryDirectory(prefix="gpuleash-") as scratch:
        for name, data in modules.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(data)
        options = ["-q", "--invalidation-mode", "unchecked-hash", "-d", str(destination), scratch]
        _compile_with(python, ["-m", "compileall", *options], scratch)
        return {path.relative_to(scratch): path.read_bytes() for path in sorted(Path(scratch).rglob("*.pyc"))}


def _compile_with(python: str, arguments: list[str], directory: str) -> None:
    # Before 3.11 a set's order in compiled code follows the hash seed, and every install would differ. -I ignores it.
    # Without column numbers there is less to load, and a traceback still has its lines.
    env = {"PYTHONHASHSEED": "0", "PYTHONNODEBUGRANGES": "1"}
    command = [python, "-sS", *arguments]
    done = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InstallError(f"{python} cannot compile gpuleash:\n{done.stdout}{done.stderr}")
