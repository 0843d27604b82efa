"""The command line as plain data. Manual pages and completion are made from it, so neither can drift."""

from __future__ import annotations

import argparse
import re
from typing import NamedTuple


class Argument(NamedTuple):
    flags: tuple[str, ...]  # Empty for a positional argument.
    value: str  # The name of what it takes, or "". DIR, FILE and COMMAND tell completion what to offer.
    help: str
    choices: tuple[str, ...]


class Command(NamedTuple):
    name: str  # "" for gpuleash itself.
    usage: str
    description: str
    arguments: list[Argument]
    sections: dict[str, list[str]]  # What `--help` ends with, such as the examples, by heading.

    @property
    def summary(self) -> str:
        return self.description.partition("\n")[0].rstrip(".")


def commands(parser: argparse.ArgumentParser, name: str = "") -> list[Command]:
    """The program itself, then each of its commands. argparse has no public way to list a parser's arguments."""
    arguments, below = [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            below = [command for key, child in action.choices.items() for command in commands(child, key)]
        elif action.help != argparse.SUPPRESS:
            value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
            choices = tuple(map(str, action.choices or ()))
            arguments.append(Argument(tuple(action.option_strings), value, (action.help or "") % vars(action), choices))
    plain = re.sub(r"\x1b\[[\d;]*m", "", parser.format_usage())  # From 3.14, argparse colours it on a terminal.
    usage = " ".join(plain.split()[1:])
    return [Command(name, usage, parser.description or "", arguments, _sections(parser.epilog or "")), *below]


def _sections(epilog: str) -> dict[str, list[str]]:
    sections: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in epilog.splitlines():
        if line.startswith(" "):
            lines.append(line[2:])
        elif line:
            lines = sections[line.rstrip(":")] = []
    return sections
