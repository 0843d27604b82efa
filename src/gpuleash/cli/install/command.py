"""Build the plugin for this node's Slurm, and install it with the Prolog and the Epilog.

It also installs the manual pages, and completion for bash and zsh. It prints the lines to add to Slurm's files,
and edits none of them. Files are replaced by rename, so it is safe under running jobs. Run it again after each
upgrade of gpuleash or of Slurm.

With no settings file, gpuleash enforces. --mode audit starts safely: it writes PREFIX/etc/gpuleash.conf with that
Mode, and keeps the file's other settings. Without --mode, that file is never touched. A Mode in
/etc/slurm/gpuleash.conf, or in a gpuleash.conf beside slurm.conf, comes before it.

The compiler is cc, or $CC. It gets $CPPFLAGS, $CFLAGS and $LDFLAGS. The .deb and the .rpm bring a built
plugin, so they need none.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shlex
import sys
from pathlib import Path

from gpuleash import __version__, settings
from gpuleash.cli.install import InstallError, files, first_settings, guards, layout, manual, old_code, runtime, shim
from gpuleash.cli.outcome import BAD_INPUT, OK, Refusal
from gpuleash.node import settings_file, trust
from gpuleash.text import printable

EXAMPLES = """\
  sudo gpuleash install --mode audit
  sudo gpuleash install
  sudo gpuleash install --prefix /opt/gpuleash --slurm-include /opt/slurm/include
"""
EXIT_CODES = """\
  0  installed, or already up to date
  1  nothing was installed: the output says what is missing
  2  bad arguments
"""
NEXT_STEPS = """\
Installed gpuleash {version} under {prefix}, with a plugin for Slurm {slurm}.{unchanged}

Add to slurm.conf:

    Prolog={hooks}/prolog
    Epilog={hooks}/epilog
    HealthCheckProgram={hooks}/health
    HealthCheckInterval=300

Add to plugstack.conf, beside slurm.conf, above pyxis and any other container plugin:

    include {plugstack}

Then run `scontrol reconfigure` and `gpuleash doctor`. If slurm.conf already has a Prolog or an Epilog, call
gpuleash's from it. If it has a HealthCheckProgram, such as NHC, keep that and use gpuleash-health.timer."""


def configure(parser: argparse.ArgumentParser) -> None:
    meaning = f"install under DIR (default: {layout.DEFAULT_PREFIX_IN_WORDS})"
    parser.add_argument("--prefix", metavar="DIR", default=layout.DEFAULT_PREFIX, help=meaning)
    modes = settings.CHOICES["Mode"]
    meaning = f"write this Mode to PREFIX/etc/gpuleash.conf: {', '.join(modes)}"
    parser.add_argument("--mode", metavar="MODE", type=str.lower, choices=modes, help=meaning)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--slurm-include", metavar="DIR", help="the directory that has slurm/spank.h")
    source.add_argument("--shim", metavar="FILE", help="use this plugin, built elsewhere, and compile nothing")
    parser.add_argument("--destdir", metavar="DIR", help="for packagers: write under DIR what will live at the prefix")


def checked_prefix(typed: str) -> Path:
    prefix = Path(os.path.abspath(typed))
    if not typed or re.search(r"""[\s#*?\[\\"']""", str(prefix)) or not str(prefix).isprintable():
        message = "Slurm's files cannot name a path with white space, quotes, #, \\ or wildcards"
        raise Refusal(f"cannot install under '{printable(typed)}': {message}", BAD_INPUT)
    return prefix


def main(args: argparse.Namespace) -> int:
    prefix = checked_prefix(args.prefix)
    root = Path(args.destdir or "/", prefix.relative_to("/"))
    previous, before = layout.read_manifest(root), layout.present(root)
    try:
        ready = args.shim or (None if args.slurm_include else shim.packaged())
        built = shim.built_elsewhere(ready) if ready else shim.build(args.slurm_include)
        manifest, contents = _prepare(prefix, built, args.destdir)
        if args.mode:  # First, so that no new hook runs without it.
            contents = {layout.SETTINGS: first_settings.with_mode(root / layout.SETTINGS, args.mode)} | contents
        changed = files.put(root, contents, [layout.HOOKS / name for name in layout.SCRIPTS])
    except InstallError as error:
        raise Refusal(f"{error}. Nothing was installed") from None
    except OSError as error:
        advice = ". Run it as root, or choose another --prefix" if isinstance(error, PermissionError) else ""
        raise Refusal(f"cannot write {error.filename or root}: {error.strerror}{advice}") from None
    if previous:
        _remove_outdated(root, before, manifest, previous)
    notice = first_settings.notice(prefix, root, bool(args.destdir), _repeated(args, prefix, root))
    print(notice, end="\n\n", flush=True)
    if not args.destdir:
        _warn_of_traps(prefix, manifest)
        if args.mode:
            _warn_if_overridden(prefix)
    facts = {"hooks": prefix / layout.HOOKS, "plugstack": prefix / layout.PLUGSTACK, "slurm": manifest.slurm}
    unchanged = "" if changed else " Nothing changed."
    print(NEXT_STEPS.format(version=__version__, prefix=prefix, unchanged=unchanged, **facts))
    return OK


def _repeated(args: argparse.Namespace, prefix: Path, root: Path) -> str:
    """The command that installs the same again. `make install` and the packages put gpuleash under the prefix."""
    own_command = layout.PACKAGE.parent == (root / layout.COMMAND_CODE).resolve()
    words = ["sudo", str(prefix / layout.COMMAND) if own_command else "gpuleash", "install", "--prefix", str(prefix)]
    if args.shim and args.shim != shim.packaged():
        words += ["--shim", args.shim]
    if args.slurm_include:
        words += ["--slurm-include", args.slurm_include]
    return shlex.join(words)


def _prepare(prefix: Path, built: shim.Shim, destdir: str | None) -> tuple[layout.Manifest, dict[Path, bytes]]:
    """Every file, each after those that it names."""
    python, dependencies = runtime.interpreter(_warn), runtime.dependency_directories(_warn, destdir)
    code, contents = runtime.code(prefix, python, dependencies)
    own = {layout.SHIM: built.image}
    for name in layout.SCRIPTS:
        own[layout.HOOKS / name] = guards.text(name, python, prefix / code)
    own[layout.PLUGSTACK] = os.fsencode(f"optional {prefix / layout.SHIM} hooks={prefix / layout.HOOKS}\n")
    own |= manual.files(_warn)
    manifest = layout.Manifest(__version__, built.slurm, python, str(code), dependencies, list(map(str, own)))
    own[layout.MANIFEST] = json.dumps({"version": 1, **manifest._asdict()}, indent=2).encode() + b"\n"
    return manifest, contents | own


def _remove_outdated(root: Path, before: set[Path], manifest: layout.Manifest, previous: layout.Manifest) -> None:
    for name in before - {layout.MANIFEST, *map(Path, manifest.files)}:
        with contextlib.suppress(OSError):
            (root / name).unlink()
    if previous.code != manifest.code:  # A hook that is just starting may yet run the one before.
        old_code.remove_unused(root, keep=(manifest.code, previous.code))


def _warn_of_traps(prefix: Path, manifest: layout.Manifest) -> None:
    if weak := trust.weak_point(str(prefix / layout.HOOKS)):
        _warn(f"a user can write to {weak}. slurmd runs the hooks as root, so do not point it at these")
    if closed := files.closed_to_users(prefix / layout.SHIM):
        _warn(f"users cannot enter {closed}, so their srun and sbatch lack the plugin. Fix: chmod o+x {closed}")
    if (release := shim.slurm_release()) not in (None, manifest.slurm):
        _warn(
            f"the plugin is for Slurm {manifest.slurm} and this node has Slurm {release}, which will not load it. "
            f"Build it with the headers of {release}: --slurm-include DIR names them"
        )


def _warn_if_overridden(prefix: Path) -> None:
    written = prefix / layout.SETTINGS
    with contextlib.suppress(settings.SettingsError):  # The notice of the Mode says so.
        if (first := settings_file.path_of_mode(str(prefix))) and os.path.realpath(first) != os.path.realpath(written):
            _warn(f"--mode has no effect, because {first} comes before {written}. Set Mode there, or take it out there")


def _warn(message: str) -> None:
    print(f"gpuleash: warning: {message}", file=sys.stderr)
