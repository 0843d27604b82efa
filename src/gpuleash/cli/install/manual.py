"""The manual pages and the completion. Libraries make them from the parser, so neither can drift from it."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from gpuleash import __version__, cli
from gpuleash.cli.install import layout

READY_MADE = layout.PACKAGE / "data/manual"  # The .deb and the .rpm have it, so their nodes need neither library.
SETTINGS_PAGE = Path(__file__).with_name("gpuleash.conf.5")
HEADINGS = {"examples": "examples", "exit codes": "exit status"}
# What to offer for an argument, by its metavar.
OFFERS = {
    "DIR": {"bash": "_shtab_compgen_dirs", "zsh": "_files -/"},
    "FILE": {"bash": "_shtab_compgen_files", "zsh": "_files"},
    "USER": {"bash": "_gpuleash_users", "zsh": "_users"},
    "COMMAND": {"bash": "_gpuleash_programs_and_files", "zsh": "_gpuleash_programs_and_files"},
}
BASH_OFFERS = """\
_gpuleash_users() { compgen -u -- "$1"; }
_gpuleash_programs_and_files() { compgen -c -f -- "$1"; }
"""
ZSH_OFFERS = "_gpuleash_programs_and_files() { _command_names -e; _files }"


def files(warn: Callable[[str], None]) -> dict[Path, bytes]:
    """By their paths under the prefix."""
    if READY_MADE.is_dir():
        paths = filter(Path.is_file, sorted(READY_MADE.rglob("*")))
        return {path.relative_to(READY_MADE): path.read_bytes() for path in paths}
    made = {layout.MANUAL / "man5" / SETTINGS_PAGE.name: SETTINGS_PAGE.read_text()}
    for make, what, library in ((_pages, "manual pages", "argparse-manpage"), (_completion, "completion", "shtab")):
        try:
            made |= make()
        except ImportError:
            warn(f"the commands get no {what}, because this Python lacks a recent {library}")
    return {name: text.encode() for name, text in made.items()}


def parsers() -> list[argparse.ArgumentParser]:
    """The program's, then each command's. argparse has no public way to list them, or their arguments."""
    program = cli.build_parser()
    (commands,) = (action for action in program._actions if isinstance(action, argparse._SubParsersAction))
    return [program, *commands.choices.values()]


def _completion() -> dict[Path, str]:
    import shtab

    program, *commands = parsers()
    for action in (action for command in commands for action in command._actions if action.metavar in OFFERS):
        vars(action)["complete"] = OFFERS[str(action.metavar)]
    return {
        layout.BASH_COMPLETION: shtab.complete(program, "bash", preamble=BASH_OFFERS) + "\n",
        layout.ZSH_COMPLETION: shtab.complete(program, "zsh", preamble=ZSH_OFFERS) + "\n",
    }


def _pages() -> dict[Path, str]:
    from argparse_manpage.manpage import Manpage

    named, pages = {parser.prog.replace(" ", "-"): parser for parser in parsers()}, {}
    for name, parser in named.items():
        sections = re.findall(r"^(\w.*):\n((?: .*\n)+)", parser.epilog or "", re.MULTILINE)
        parser.epilog = None
        page = Manpage(parser)
        page.prog, page.source, page.manual = name, f"gpuleash {__version__}", "gpuleash manual"
        page.date = ""  # The same release must always give the same file.
        page.description = (parser.description or "").partition("\n")[0].rstrip(".")
        for heading, lines in sections:
            # roff sets - and ' as characters that no shell takes.
            literal = lines.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
            page.add_section(HEADINGS.get(heading, heading), "=", f".nf\n{literal}.fi")
        related = [f".BR {other} (1)," for other in named if other != name and "gpuleash" in (name, other)]
        page.add_section("see also", "=", "\n".join([".nh", ".ad l", *related, ".BR gpuleash.conf (5)"]))
        pages[layout.MANUAL / f"man1/{name}.1"] = str(page)
    return pages
