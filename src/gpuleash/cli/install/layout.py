"""Where things go under a prefix, and the manifest that says what is there."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple

import gpuleash
from gpuleash.node import settings_file

HOOKS = Path("libexec/gpuleash")
SCRIPTS = ("prolog", "epilog", "health")
LIBRARY = Path("lib/gpuleash")
SHIM = LIBRARY / "spank_gpuleash.so"
PLUGSTACK = Path("share/gpuleash/plugstack.conf")
MANIFEST = Path("share/gpuleash/manifest.json")
SETTINGS = Path(settings_file.UNDER_PREFIX)  # The admin's: no manifest lists it, so nothing removes it.
MANUAL = Path("share/man")
BASH_COMPLETION = Path("share/bash-completion/completions/gpuleash")
ZSH_COMPLETION = Path("share/zsh/site-functions/_gpuleash")
# `make install` and the packages put these two there. `gpuleash install` and `uninstall` leave them alone.
COMMAND = Path("bin/gpuleash")
COMMAND_CODE = LIBRARY / "python"
PACKAGE = Path(gpuleash.__file__).resolve().parent
DEFAULT_PREFIX = str(PACKAGE.parents[3]) if PACKAGE.parent.match(str(COMMAND_CODE)) else settings_file.DEFAULT_PREFIX
DEFAULT_PREFIX_IN_WORDS = "where make install or the package put this command, or else /usr/local"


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
        manifest = Manifest(*(fields[name] for name in Manifest._fields))
        texts = [manifest.release, manifest.slurm, manifest.python, manifest.code]
        texts += manifest.dependencies + manifest.files
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return manifest if all(isinstance(text, str) for text in texts) else None


def present(prefix: Path) -> set[Path]:
    """The files of gpuleash's that are under the prefix, less the hooks' copies of the package.

    The manifest may be lost, and is not believed about a file that is not named after gpuleash.
    """
    manifest = read_manifest(prefix)
    names = {SHIM, PLUGSTACK, MANIFEST, BASH_COMPLETION, ZSH_COMPLETION, *(HOOKS / name for name in SCRIPTS)}
    pages = (page.relative_to(prefix) for page in (prefix / MANUAL).glob("man[15]/gpuleash*.[15]"))
    listed = map(Path, manifest.files) if manifest else pages
    names.update(name for name in listed if "gpuleash" in str(name) and not {"/", ".."} & set(name.parts))
    return {name for name in names if os.path.lexists(prefix / name) and not _is_anothers(prefix, name)}


def copies(prefix: Path) -> list[Path]:
    """The directories under the prefix that hold a copy of the package, whole or not."""
    names = (path.relative_to(prefix) for path in (prefix / LIBRARY).glob("[0-9a-f]" * 12))
    return sorted(name for name in names if not _is_anothers(prefix, name))


def _is_anothers(prefix: Path, name: Path) -> bool:
    """A link can lead into another installation, as /lib does into /usr."""
    real = Path(os.path.realpath(prefix / name.parent), name.name)
    owner = Path(*real.parts[: -len(name.parts)])
    return owner / name == real and owner != Path(os.path.realpath(prefix)) and read_manifest(owner) is not None
