"""The command and its code, as `make install` and the packages lay them out.

Importing this puts the checkout's gpuleash on Python's path.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent
sys.dont_write_bytecode = True
sys.path.insert(0, str(CHECKOUT / "src"))

from gpuleash.cli.install import InstallError  # noqa: E402

LAUNCHER = '''\
#!{python} -IB
"""gpuleash's code is off Python's path, where its dependencies would hide the site's."""

import sys

sys.path.insert(0, {code!a})

from gpuleash.cli import main

sys.exit(main())
'''


def call(*command: str | Path) -> str:
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InstallError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}".rstrip())
    return done.stdout.strip()


def launcher(python: str, code: str | Path) -> bytes:
    return os.fsencode(LAUNCHER.format(python=python, code=str(code)))


def unpack_wheel(code: Path) -> None:
    """gpuleash alone, by this Python's hatchling. It needs no network."""
    with tempfile.TemporaryDirectory(prefix="gpuleash-") as scratch:
        call(sys.executable, "-Bm", "hatchling", "build", "-t", "wheel", "-d", scratch)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as archive:
            archive.extractall(code)


def compile_code(python: str, code: Path, destination: str | Path) -> None:
    call(python, "-IS", "-m", "compileall", "-q", "--invalidation-mode=checked-hash", "-d", destination, code)
