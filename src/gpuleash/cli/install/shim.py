"""Compiling the shim against this node's Slurm."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from gpuleash.cli.install import InstallError, elf, layout
from gpuleash.node import programs

VERSION_SECONDS = 5.0
GET_COMPILER = "Debian and Ubuntu: apt install gcc libc6-dev. EL: dnf install gcc"
GET_HEADERS = (
    "Debian and Ubuntu: apt install libslurm-dev (with SchedMD's packages, slurm-smd-dev). "
    "EL: dnf install slurm-devel. For a Slurm built from source, pass --slurm-include DIR"
)


class Shim(NamedTuple):
    image: bytes
    slurm: str


def build(include: str | None = None) -> Shim:
    """`include` is the directory that has slurm/spank.h."""
    compiler = _words("CC") or [programs.find("cc") or "gcc"]
    compiler += _words("CPPFLAGS")
    if include and not Path(include, "slurm/spank.h").is_file():
        raise InstallError(f"{include} has no slurm/spank.h. {GET_HEADERS}")
    if include := include or _beside_slurm():
        compiler += ["-isystem", os.path.abspath(include)]
    sources = layout.source("spank_gpuleash")
    if not (sources / "flags").is_file():
        raise InstallError(f"this copy of gpuleash lacks the plugin's source, {sources}. Use a wheel or a checkout")
    if _run([*compiler, "-E", "-"], sources, "#include <stdio.h>\n").returncode:
        raise InstallError(f"{compiler[0]} cannot find the C library's headers. {GET_COMPILER}")
    probe = _run([*compiler, "-E", "-dM", "-"], sources, "#include <slurm/spank.h>\n#include <slurm/slurm.h>\n")
    if probe.returncode or not (found := re.search(r"#define SLURM_VERSION_NUMBER (0x\w+)", probe.stdout)):
        raise InstallError(f"Slurm's headers (slurm/spank.h) are not installed. {GET_HEADERS}")
    with tempfile.TemporaryDirectory(prefix="gpuleash-") as scratch:
        flags = [*_words("CFLAGS"), *(sources / "flags").read_text().split()]
        files = sorted(path.name for path in sources.glob("*.c"))
        done = _run([*compiler, *flags, "-o", f"{scratch}/shim.so", *files, *_words("LDFLAGS"), "-ldl"], sources)
        if done.returncode:
            raise InstallError(f"the plugin does not compile:\n{done.stderr.strip()}")
        return Shim(Path(scratch, "shim.so").read_bytes(), elf.release_name(int(found[1], 16)))


def built_elsewhere(path: str) -> Shim:
    """A package carries one, so that its nodes need no compiler."""
    try:
        image = Path(path).read_bytes()
        release = elf.plugin_release(image)
    except OSError as error:
        raise InstallError(f"cannot read {path}: {error.strerror}") from None
    except ImportError:
        raise InstallError(f"reading {path} needs pyelftools, which this Python lacks") from None
    if not release:
        raise InstallError(f"{path} is damaged, or is no Slurm plugin")
    return Shim(image, release)


def packaged() -> str | None:
    """The plugin that the .deb or the .rpm put beside this command's code, if it is for this node's Slurm."""
    directory = layout.PACKAGE.parents[1] / "shim"
    if not layout.PACKAGE.parent.match(str(layout.COMMAND_CODE)) or not directory.is_dir():
        return None
    return next(map(str, directory.glob(f"{slurm_release() or '*'}.so")), None)


def slurm_release() -> str | None:
    """That of the Slurm on this node, such as 22.05."""
    for command in ("slurmd", "srun"):
        with contextlib.suppress(programs.ProgramError):
            if found := re.search(r"\b\d\d\.\d\d\b", programs.run([command, "-V"], VERSION_SECONDS)):
                return found[0]
    return None


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise InstallError(f"cannot split ${variable} into words: {error}") from None


def _beside_slurm() -> str | None:
    """A Slurm built from source keeps its headers beside its commands."""
    command = programs.find("slurmd") or programs.find("srun")
    include = Path(command).resolve().parents[1] / "include" if command else None
    own = include and include != Path("/usr/include") and (include / "slurm/spank.h").is_file()
    return str(include) if own else None


def _run(command: list[str], directory: Path, text: str = "") -> subprocess.CompletedProcess[str]:
    env = os.environ | {"PATH": f"{os.environ.get('PATH') or programs.SYSTEM_PATH}:{programs.SYSTEM_PATH}"}
    try:
        return subprocess.run(
            command, cwd=directory, input=text, capture_output=True, text=True, errors="replace", env=env
        )
    except OSError:
        raise InstallError(f"no C compiler: cannot run {command[0]}. {GET_COMPILER}") from None
