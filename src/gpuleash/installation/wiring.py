"""Whether Slurm's settings lead to an installed script."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

KEYS = {"prolog": "Prolog", "epilog": "Epilog", "health": "HealthCheckProgram"}
MOST_SCRIPT_BYTES = 1 << 20
MOST_DEPTH = 3
PATH_IN_SCRIPT = re.compile(r"/[\w.+@*?/-]+")


def scripts_reached(patterns: Iterable[str], depth: int = 0) -> Iterator[Path]:
    """The real paths of the files that the values of Prolog= or the like name, and that those scripts name in turn.

    A directory counts as its files, for the sake of run-parts and of loops over epilog.d.
    """
    for match in (match for pattern in patterns for match in sorted(glob.glob(pattern))):
        path = Path(os.path.realpath(match))
        if path.is_dir() and path.name.endswith(".d") and depth:
            yield from scripts_reached([glob.escape(str(path)) + "/*"], depth + 1) if depth < MOST_DEPTH else ()
        elif path.is_file() and path.parts[1] not in ("proc", "sys", "dev"):
            yield path
            if depth < MOST_DEPTH:
                yield from scripts_reached(PATH_IN_SCRIPT.findall(script_text(path)), depth + 1)


def script_text(path: Path) -> str:
    """A script without its comment lines. Any other file gives nothing."""
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_SCRIPT_BYTES) if file.read(2) == b"#!" else b""
    except OSError:
        return ""
    return "\n".join(line for line in os.fsdecode(raw).splitlines()[1:] if not line.lstrip().startswith("#"))


def reaches(patterns: Iterable[str], script: Path) -> bool:
    return Path(os.path.realpath(script)) in scripts_reached(patterns)
