"""`make install` and `make uninstall`: the command and its code, around `gpuleash install` and `gpuleash uninstall`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from staging import call, compile_code, launcher, unpack_wheel

from gpuleash import cli
from gpuleash.cli.install import InstallError, command, files, layout
from gpuleash.cli.outcome import Refusal

OFFLINE = "With no network, add WHEELS=DIR or DEPS=no: see docs/packaging.md"
FIRST_PIP_FOR_OTHER_PYTHONS = 23  # By its --python.


def pip_in(venv: Path) -> list[str | Path]:
    """Make an empty venv, and return the command that runs pip there. Giving it a pip of its own takes seconds."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if int(importlib.metadata.version("pip").partition(".")[0]) >= FIRST_PIP_FOR_OTHER_PYTHONS:
            call(sys.executable, "-m", "venv", "--without-pip", venv)
            return [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    call(sys.executable, "-m", "venv", venv)
    return [venv / "bin/python", "-m", "pip"]


def fetch(code: Path, scratch: Path, wheels: str) -> None:
    """gpuleash with its dependencies."""
    source = f"from {wheels}" if wheels else f"from pip's index, which needs the network. {OFFLINE}"
    print(f"Taking gpuleash's Python dependencies {source}", flush=True)
    options = ["--no-index", "--find-links", os.path.abspath(wheels)] if wheels else []
    options += ["--quiet", "--disable-pip-version-check", "--no-cache-dir", "--no-compile", "--target", str(code)]
    os.environ.setdefault("PIP_RETRIES", "2")  # With pip's five, it takes a minute to find that there is no network.
    call(*pip_in(scratch / "venv"), "install", *options, ".")
    for unused in ("bin", "share"):
        shutil.rmtree(code / unused, ignore_errors=True)
    for record in code.glob("*.dist-info/direct_url.json"):  # It names the checkout.
        record.unlink()


def install(args: argparse.Namespace, prefix: Path, root: Path) -> None:
    code, made = root / layout.COMMAND_CODE, []
    with contextlib.ExitStack() as undo:
        for directory in (code.parent, (root / layout.COMMAND).parent):
            made += [path for path in (directory, *directory.parents) if not path.exists()]
            directory.mkdir(parents=True, exist_ok=True)
        undo.callback(remove_empty, sorted(made, reverse=True))
        scratch = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=code.parent)))
        new, old = scratch / "new", scratch / "old"
        if args.deps == "no":
            unpack_wheel(new)
        else:
            fetch(new, scratch, args.wheels)
        compile_code(sys.executable, new, prefix / layout.COMMAND_CODE)
        with contextlib.ExitStack() as swap_back:
            for source, target in [(code, old)] * code.exists() + [(new, code)]:
                source.rename(target)
                swap_back.callback(target.rename, source)
            staged = [sys.executable, "-IB", "-c", launcher(sys.executable, code), "install", *args.more]
            if status := subprocess.call([*staged, f"--prefix={prefix}", f"--destdir={args.destdir}"]):
                sys.exit(status)
            swap_back.pop_all()
        files.put(root, {layout.COMMAND: launcher(sys.executable, prefix / layout.COMMAND_CODE)}, [layout.COMMAND])


def uninstall(prefix: Path, root: Path) -> None:
    if status := cli.main(["uninstall", f"--prefix={root}"]):
        sys.exit(status)
    program, own_code = root / layout.COMMAND, ascii(str(prefix / layout.COMMAND_CODE)).encode()
    if program.is_file() and own_code in program.read_bytes():  # Or else it is pip's, or another prefix's.
        program.unlink()
        shutil.rmtree(root / layout.COMMAND_CODE)
        remove_empty([root / layout.LIBRARY])
        print(f"Removed {program}.")


def remove_empty(directories: list[Path]) -> None:
    for directory in directories:
        with contextlib.suppress(OSError):
            directory.rmdir()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", required=True)
    parser.add_argument("--destdir", default="")
    parser.add_argument("--wheels", default="", help="a directory that stands in for pip's index")
    parser.add_argument("--deps", choices=("yes", "no"), default="yes", help="no uses this Python's own, and no pip")
    parser.add_argument("action", choices=("install", "uninstall"))
    parser.add_argument("more", nargs=argparse.REMAINDER, help="for gpuleash install")
    args = parser.parse_args()
    os.umask(0o022)
    try:
        prefix = command.checked_prefix(args.prefix)
        root = Path(os.path.abspath(args.destdir or "/"), prefix.relative_to("/"))
        if args.action == "install":
            install(args, prefix, root)
        else:
            uninstall(prefix, root)
    except PermissionError as error:
        sys.exit(f"gpuleash: cannot change {error.filename}. Run it as root, or give another PREFIX or a DESTDIR")
    except (InstallError, Refusal, OSError) as error:
        sys.exit(f"gpuleash: {error}")


if __name__ == "__main__":
    main()
