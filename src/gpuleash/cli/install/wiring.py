"""Whether Slurm's settings name an installed script. A site's own scripts are neither read nor run."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from gpuleash.cli.install import layout
from gpuleash.node import records

KEYS = {"prolog": "Prolog", "epilog": "Epilog", "health": "HealthCheckProgram"}


def files_named(patterns: Iterable[str]) -> list[Path]:
    """Returns the real paths of the files that the values of Prolog= or the like name."""
    matches = (match for pattern in patterns for match in sorted(glob.glob(pattern)))
    return list(dict.fromkeys(Path(os.path.realpath(match)) for match in matches if os.path.isfile(match)))


def names(patterns: Iterable[str], script: Path) -> bool:
    """Returns whether they name the script, directly or by a link."""
    return Path(os.path.realpath(script)) in files_named(patterns)


def sites_own(patterns: Iterable[str]) -> list[Path]:
    """Returns those of the programs that are not gpuleash's. Any of them may run a hook."""
    return [path for path in files_named(patterns) if not path.parent.match(str(layout.HOOKS))]


def has_run_since_changed(script: str, files: Iterable[Path | str]) -> bool:
    """Returns whether gpuleash's prolog, epilog or health has run since any of these files last changed."""
    ran = records.last_run(script)
    return ran is not None and all(ran >= os.path.getctime(path) for path in files)
