"""Whether Slurm's settings lead to an installed script. A site's scripts are read, and never run."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuleash.cli.install import layout

KEYS = {"prolog": "Prolog", "epilog": "Epilog", "health": "HealthCheckProgram"}
MOST_SCRIPT_BYTES = 1 << 20
MOST_DEPTH = 3
WHOLE_PATH = re.compile(r"(?<![\w.})])/[^\s;:&|<>(){}`]+")  # Not the end of one, as in $top/epilog.


def scripts_reached(patterns: Iterable[str]) -> list[Path]:
    """The real paths of the files that the values of Prolog= or the like name, and that those name in turn."""
    reached: dict[Path, None] = {}
    for _ in range(MOST_DEPTH + 1):
        named: list[str] = []
        for match in (match for pattern in patterns for match in sorted(glob.glob(pattern))):
            path = Path(os.path.realpath(match))
            if os.path.isfile(path) and path.parts[1] not in ("proc", "sys", "dev") and path not in reached:
                reached[path] = None
                named += named_in(script_text(path))
        patterns = named
    return list(reached)


def sites_own(patterns: Iterable[str]) -> list[str]:
    """Those of the programs that are not gpuleash's. Any of them may run a hook in a way that does not show."""
    paths = (path for pattern in patterns for path in glob.glob(pattern))
    return [path for path in paths if os.path.isfile(path) and not Path(path).resolve().parent.match(str(layout.HOOKS))]


def script_text(path: Path) -> str:
    """A script without its comments. One that is only ever sourced may have no #! line. Other files give nothing."""
    try:
        with path.open("rb") as file:
            start = file.read(2)
            sourced = path.suffix in (".sh", ".bash") or path.parent.name.endswith(".d")
            raw = start + file.read(MOST_SCRIPT_BYTES) if start == b"#!" or sourced else b""
    except OSError:
        return ""
    return "" if b"\0" in raw else re.sub(r"(^|[ \t])#.*", "", os.fsdecode(raw), flags=re.MULTILINE)


def reaches(patterns: Iterable[str], script: Path) -> bool:
    return Path(os.path.realpath(script)) in scripts_reached(patterns)


def named_in(text: str) -> Iterator[str]:
    """Patterns for the files that a script names by their whole paths. What it works out as it runs is not followed.

    A directory such as epilog.d, or one given to run-parts, counts as the executables in it.
    """
    for line in re.sub("[\"']", "", text).splitlines():
        for path in WHOLE_PATH.findall(line):
            path = path.rstrip(",]")
            if os.path.isdir(path) and (path.rstrip("/").endswith(".d") or "run-parts" in line):
                parts = glob.glob(f"{glob.escape(path)}/*")
                yield from (glob.escape(part) for part in parts if os.access(part, os.X_OK))
            elif not glob.has_magic(os.path.dirname(path)):  # `rm /scratch/*/*` must not set off a search.
                yield path
