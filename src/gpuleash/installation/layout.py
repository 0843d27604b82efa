"""Where things go under a prefix, and the manifest that says what is there."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

import gpuleash

DEFAULT_PREFIX = "/usr/local"
HOOKS = Path("libexec/gpuleash")
SCRIPTS = ("prolog", "epilog", "health")
LIBRARY = Path("lib/gpuleash")
SHIM = LIBRARY / "spank_gpuleash.so"
PLUGSTACK = Path("share/gpuleash/plugstack.conf")
MANIFEST = Path("share/gpuleash/manifest.json")
PACKAGE = Path(gpuleash.__file__).resolve().parent


class Manifest(NamedTuple):
    """Paths that do not start with / are under the prefix."""

    release: str  # gpuleash's.
    slurm: str  # The release of the headers that built the shim, such as 22.05.
    python: str  # The hooks' interpreter.
    code: str  # Their copy of the package.
    dependencies: list[str]  # The directories where they find psutil, pynvml and pyslurm.
    files: list[str]


def source(name: str) -> Path:
    """A directory of the repository's root, which the wheel carries inside the package."""
    return PACKAGE / "data" / name if (PACKAGE / "data").is_dir() else PACKAGE.parents[1] / name


def read_manifest(prefix: Path) -> Manifest | None:
    try:
        fields = json.loads((prefix / MANIFEST).read_text())
        return Manifest(*(fields[name] for name in Manifest._fields))
    except (OSError, ValueError, KeyError, TypeError):
        return None
