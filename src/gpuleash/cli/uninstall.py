"""Remove what `gpuleash install` wrote, and leave Slurm working.

Slurm drains a node whose Prolog or Epilog is missing. So a script that Slurm's settings name, or that one of the
site's scripts may call, is replaced by one that does nothing. Take its line out, run `scontrol reconfigure`, and
uninstall again to remove it. The settings and the log stay.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
from pathlib import Path

from gpuleash.cli.install import files, layout, wiring
from gpuleash.cli.install.site import Plugin, Site
from gpuleash.cli.outcome import BAD_INPUT, OK, Refusal
from gpuleash.node import programs, records

EXAMPLES = """\
  sudo gpuleash uninstall
  sudo gpuleash uninstall --prefix /opt/gpuleash
"""
EXIT_CODES = """\
  0  removed, or it was not there
  1  not removed: the output says why
  2  bad arguments
"""
STAND_IN = f"""\
#!/bin/sh
# gpuleash is uninstalled. This is here because Slurm's settings may lead to it, and a missing script drains the node.
PATH=/usr/bin:/bin
{{ mkdir -p {records.ROOT} && touch "{records.ROOT}/$(basename "$(readlink -f "$0")").ran"; }} 2>/dev/null
exit 0
""".encode()


def configure(parser: argparse.ArgumentParser) -> None:
    meaning = f"the prefix that install was given (default: {layout.DEFAULT_PREFIX_IN_WORDS})"
    parser.add_argument("--prefix", metavar="DIR", default=layout.DEFAULT_PREFIX, help=meaning)


def main(args: argparse.Namespace) -> int:
    if not args.prefix:
        raise Refusal("--prefix is empty", BAD_INPUT)
    prefix, site = Path(os.path.abspath(args.prefix)), Site()
    owned = layout.present(prefix)
    if not owned and not layout.copies(prefix):
        print(f"gpuleash is not installed under {prefix}.")
        with contextlib.suppress(OSError):
            for other in filter(layout.read_manifest, site.prefixes):
                print(f"Slurm's files lead to one elsewhere: gpuleash uninstall --prefix {other}")
        return OK
    listings = _listings(site, prefix) if layout.SHIM in owned else []
    for line in (plugin.line for plugin in listings if plugin.required):
        raise Refusal(
            f"{line.path}, line {line.number} lists the plugin as required, so Slurm would stop without it. "
            "Take that line out first. Nothing was removed"
        )
    used = _still_used(site, prefix, sorted(name for name in owned if name.parent == layout.HOOKS))
    try:
        _remove(prefix, owned, used)
    except OSError as error:
        advice = ". Run it as root" if isinstance(error, PermissionError) else ""
        raise Refusal(f"cannot remove {error.filename}: {error.strerror}{advice}") from None
    print(f"Removed gpuleash from {prefix}. An include line for it in plugstack.conf is harmless, and can go.")
    if os.path.lexists(prefix / layout.SETTINGS):
        print(f"The settings in {prefix / layout.SETTINGS} stay, and will hold for the next install.")
    for line in (plugin.line for plugin in listings):
        print(f"{line.path}, line {line.number} still lists the plugin. Take it out, or srun will complain.")
    for name in used:
        print(f"{prefix / name} now does nothing. Slurm's {wiring.KEYS[name.name]} may still lead to it.")
    if used:
        print("Take those lines out, run `scontrol reconfigure`, and uninstall again.")
    return OK


def _remove(prefix: Path, owned: set[Path], used: list[Path]) -> None:
    """What names a file goes before that file, so that a job that starts meanwhile finds all or nothing."""
    files.put(prefix, dict.fromkeys(used, STAND_IN), used)
    for name in [layout.PLUGSTACK, *sorted(owned - {layout.MANIFEST, *used})]:
        (prefix / name).unlink(missing_ok=True)
    for name in layout.copies(prefix):
        shutil.rmtree(prefix / name)
    (prefix / layout.MANIFEST).unlink(missing_ok=True)
    for directory in (layout.HOOKS, layout.LIBRARY, layout.MANIFEST.parent):
        with contextlib.suppress(OSError):
            (prefix / directory).rmdir()


def _listings(site: Site, prefix: Path) -> list[Plugin]:
    """The site's own lines for this plugin."""
    real = os.path.realpath
    with contextlib.suppress(OSError):
        shims = [plugin for plugin in site.shims if real(plugin.path) == real(prefix / layout.SHIM)]
        return [plugin for plugin in shims if real(plugin.line.path) != real(prefix / layout.PLUGSTACK)]
    return []


def _still_used(site: Site, prefix: Path, scripts: list[Path]) -> list[Path]:
    """By the file, or by the daemons, which may not have read it since it changed. In doubt, all are."""
    try:
        patterns = [pattern for script in layout.SCRIPTS for pattern in site.patterns(script)]
        if site.conf:
            patterns += [pattern for script in layout.SCRIPTS for pattern in site.patterns_in_force(script)]
        elif site.slurmd:
            return scripts
    except OSError:
        return scripts
    except programs.ProgramError:
        if site.slurmd:
            return scripts
    named = wiring.files_named(patterns)
    return [name for name in scripts if (prefix / name).resolve() in named or _site_may_call(site, prefix / name)]


def _site_may_call(site: Site, script: Path) -> bool:
    """Returns whether a script of the site's may call it. The stand-in notes each run, so a second uninstall knows."""
    if not (callers := wiring.sites_own(site.patterns(script.name))):
        return False
    return script.read_bytes() != STAND_IN or wiring.has_run_since_changed(script.name, [*callers, site.conf or ""])
