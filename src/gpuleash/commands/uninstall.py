"""Remove what `gpuleash install` wrote, and leave Slurm working.

Slurm drains a node whose Prolog or Epilog is missing. So a script that Slurm's settings still lead to is replaced
by one that does nothing. Take its line out, run `scontrol reconfigure`, and uninstall again to remove it.
The settings and the log stay.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
from pathlib import Path

from gpuleash import programs, records, slurmconf
from gpuleash.commands import OK, Refusal
from gpuleash.installation import files, layout, wiring

EXAMPLES = """\
  sudo gpuleash uninstall
  sudo gpuleash uninstall --prefix /opt/gpuleash
"""
STAND_IN = b"""\
#!/bin/sh
# gpuleash is uninstalled. This is here because Slurm's settings led to it, and a missing script drains the node.
exit 0
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prefix", metavar="DIR", default=layout.DEFAULT_PREFIX, help="where (default: %(default)s)")


def main(args: argparse.Namespace) -> int:
    prefix = Path(os.path.abspath(args.prefix))
    manifest = layout.read_manifest(prefix)
    scripts = [layout.HOOKS / name for name in layout.SCRIPTS if (prefix / layout.HOOKS / name).exists()]
    if not manifest and not scripts:
        print(f"gpuleash is not installed under {prefix}.")
        return OK
    used = _still_used(prefix, scripts)
    owned = {layout.PLUGSTACK, layout.SHIM, *scripts, *map(Path, manifest.files if manifest else ())}
    try:
        files.put(prefix, dict.fromkeys(used, STAND_IN), used)
        for name in [*sorted(owned - set(used), reverse=True), layout.MANIFEST]:
            if not name.is_absolute() and ".." not in name.parts:
                (prefix / name).unlink(missing_ok=True)
        for launcher in list((prefix / layout.LIBRARY).glob("*/launch.py")):
            shutil.rmtree(launcher.parent)
    except OSError as error:
        raise Refusal(f"cannot remove {error.filename}: {error.strerror}. Run it as root") from None
    for directory in (layout.HOOKS, layout.LIBRARY, layout.MANIFEST.parent):
        with contextlib.suppress(OSError):
            (prefix / directory).rmdir()
    print(f"Removed gpuleash from {prefix}. Its line in plugstack.conf is harmless, and can go.")
    for name in used:
        print(f"{prefix / name} now does nothing. Slurm's {wiring.KEYS[name.name]} may still lead to it.")
    if used:
        print("Take those lines out, run `scontrol reconfigure`, and uninstall again.")
    return OK


def _still_used(prefix: Path, scripts: list[Path]) -> list[Path]:
    """By the file, or by the daemons, which may not have read it since it changed."""
    if not (path := slurmconf.locate(records.load().slurm_conf)):
        return []
    try:
        values = slurmconf.read(path)
    except OSError:
        return scripts
    with contextlib.suppress(programs.ProgramError):
        shown = programs.run(["scontrol", "show", "config"], 5, os.environ | {"SLURM_CONF": path})
        for key, value in re.findall(r"^(\w+)(?:\[\d+\])? *= (/.*)", shown, re.MULTILINE):
            values.setdefault(key.lower(), []).append(value)
    patterns = [value for key in wiring.KEYS.values() for value in values.get(key.lower(), [])]
    # A site's script may build the path from variables.
    others = [found for found in wiring.scripts_reached(patterns) if prefix.resolve() not in found.parents]
    mentioned = any("gpuleash" in wiring.script_text(found) for found in others)
    return [name for name in scripts if mentioned or wiring.reaches(patterns, prefix / name)]
