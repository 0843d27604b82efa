"""Running other programs under a deadline."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence

from gpuleash.text import decode

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class ProgramError(Exception):
    """It is missing, failed or took too long."""


def find(name: str) -> str | None:
    """slurmd and timers set little or no PATH."""
    directories = [*os.environ.get("PATH", "").split(":"), *SYSTEM_PATH.split(":")]
    paths = (os.path.join(directory, name) for directory in directories if os.path.isabs(directory))
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def run(
    command: Sequence[str],
    seconds: float,
    env: Mapping[str, str] | None = None,
    text: str = "",
    ids: tuple[int, int] | None = None,
) -> str:
    """Feed it `text` and return its output. With `ids`, run it as that uid and gid."""
    import subprocess  # It takes longer to import than a sweep takes to end a crashed rank's workers.

    name, pipe = command[0], subprocess.PIPE
    if not (path := find(name)):
        raise ProgramError(f"{name} is not installed, or is not on the PATH")
    uid, gid = ids or (None, None)
    try:
        process = subprocess.Popen(
            [path, *command[1:]], stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd="/",
            user=uid, group=gid, extra_groups=[] if ids else None,
        )  # fmt: skip
    except OSError as error:
        raise ProgramError(f"cannot run {path}: {error.strerror}") from None
    try:
        out, err = process.communicate(text.encode(), max(seconds, 0))
    except subprocess.TimeoutExpired:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # subprocess.run would wait for ever here.
            process.wait(0.2)
        raise ProgramError(f"{name} did not answer in time") from None
    if process.returncode:
        raise ProgramError(f"{name} failed: {decode(err or out).strip() or f'exit code {process.returncode}'}")
    return decode(out)
