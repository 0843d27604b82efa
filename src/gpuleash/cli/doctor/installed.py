"""Whether the files under the prefix are whole, current, and root's alone."""

from __future__ import annotations

import contextlib
import importlib.machinery
import os
import stat
from pathlib import Path

from gpuleash import __version__
from gpuleash.cli.doctor import Findings, error, is_full, ok, tighten, warning
from gpuleash.cli.doctor.node_setup import NodeSetup
from gpuleash.cli.install import layout
from gpuleash.node import programs, records, trust

HOOK_SECONDS = 10.0
LIBRARIES = {
    "psutil": ("psutil", "the log has no command lines or RAM"),
    "pynvml": ("nvidia-ml-py", "nothing proves that GPU memory came back"),
}
NEEDED = (layout.SHIM, layout.PLUGSTACK, *(layout.HOOKS / script for script in layout.SCRIPTS))


def installation(setup: NodeSetup) -> Findings:
    prefix, manifest, again = setup.prefix, setup.manifest, setup.install_command
    if not manifest:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            (prefix / layout.MANIFEST).read_bytes()  # A denial is no proof that it is missing.
        yield error(f"gpuleash is not installed under {prefix}", f"{again}. If it is elsewhere, give doctor --prefix")
        return
    if missing := [name for name in (*NEEDED, Path(manifest.code, "epilog.py")) if not (prefix / name).is_file()]:
        yield error(f"{prefix / missing[0]} is missing", again)
        return
    yield ok(f"gpuleash {manifest.release} is installed under {prefix}")
    if not _weak_points(setup):  # Otherwise doctor would run a user's code as root.
        yield from _hooks_start(setup)
    if not setup.hooks_are_current:
        yield warning(
            f"the hooks' copy of gpuleash, {manifest.release}, differs from this command's, {__version__}", again
        )
    for module, (package, loss) in LIBRARIES.items():
        if not importlib.machinery.PathFinder.find_spec(module, manifest.dependencies):
            yield warning(f"the hooks cannot import {module}, so {loss}", f"install {package} as root, then {again}")


def ownership(setup: NodeSetup) -> Findings:
    weak_points = _weak_points(setup)
    for weak in weak_points:
        yield error(f"a user can write to {weak}, and so run code as root through the hooks", tighten(weak))
    root = Path(records.ROOT)
    for path in (root, *filter(Path.is_dir, root.glob("*"))) if os.path.lexists(root) else ():
        if not stat.S_ISDIR((info := path.lstat()).st_mode) or info.st_uid != 0 or info.st_mode & 0o022:
            cause = f"{path} is not a directory that only root can write"
            fix = f"chown -R root {root} && chmod -R go-w {root}"
            yield error(f"the records of steps are ignored, so their leftovers stay: {cause}", fix)
            return
    place = records.ROOT if root.is_dir() else str(root.parent)
    if os.statvfs(place).f_flag & os.ST_RDONLY:
        yield error(f"{root} is read-only, so steps cannot be tracked", "mount a writable tmpfs there")
    elif is_full(place):
        fix = f"make room. `df {place}` and `df -i {place}` show what has run out"
        yield error(f"the filesystem of {root} is full, so steps cannot be tracked", fix)
    elif setup.manifest and not weak_points:
        yield ok("no user can write the hooks, their code or the records")


def _weak_points(setup: NodeSetup) -> list[str]:
    if not (manifest := setup.manifest):
        return []
    paths = [setup.prefix / name for name in (*NEEDED, layout.MANIFEST)]
    code = setup.prefix / manifest.code
    paths += [code, *filter(_may_be_weak, code.rglob("*")), Path(manifest.python), *map(Path, manifest.dependencies)]
    found = sorted({Path(weak) for path in paths if (weak := trust.weak_point(str(path)))})
    return [str(weak) for weak in found if not set(weak.parents) & set(found)]


def _may_be_weak(path: Path) -> bool:
    """Returns whether it is worth a closer look.

    A symlink is, and an ACL that lets anyone write shows in the group's bit.
    """
    info = path.lstat()
    return info.st_uid != 0 or bool(info.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _hooks_start(setup: NodeSetup) -> Findings:
    for script in layout.SCRIPTS:
        try:
            said = programs.run([str(setup.hook(script)), "--help"], HOOK_SECONDS, env={})
        except programs.ProgramError as failure:
            said = str(failure).splitlines()[-1]
        if not said.startswith("usage:"):
            path = setup.hook(script)
            cause = said.strip() or "it does nothing" if os.access(path, os.X_OK) else "it is not executable"
            yield error(f"{path} does not start: {cause}", setup.install_command)
            return
