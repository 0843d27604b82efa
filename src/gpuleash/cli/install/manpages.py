"""The manual pages, in roff: one for each command, and one for the settings."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuleash import __version__, settings
from gpuleash.cli.install import layout
from gpuleash.cli.install.grammar import Command

HEADINGS = {"exit codes": "EXIT STATUS"}
SETTINGS_TEXT = f"""\
`{settings.PATH}` is written as slurm.conf is: `Key=Value`, in any letter case, with `#` comments.
An empty or missing file gives the defaults. A change needs no restart. No user may be able to write the file.

With a bad file the hooks log the line and the cause, end nothing and exit 0, and the commands exit 2.
`gpuleash doctor` checks it."""
MEANINGS = {
    "Mode": "`audit` decides and reports, and signals nothing. `off` does nothing.",
    "ReapAt": "`job` lets the GPU holders that a step leaves live until the job ends. One job can ask for that with "
    "`--gpuleash=job` on sbatch, salloc or srun, or with `GPULEASH=job` in its environment.",
    "Scope": "What is ended when a job ends. `gpu` leaves alone what holds no GPU and supervises no holder.",
    "Unowned": "`reap` also ends an ordinary user's GPU holder that no job started, once the controller confirms "
    "that the user has no job on the node.",
    "ExemptUsers": "Names or uids, separated by commas. Their processes are never ended.",
    "ExemptPrograms": "Absolute paths of executables that are never ended, separated by commas and matched whole.",
    "GraceSeconds": "The longest that a leftover may take to finish, before SIGKILL.",
    "KillWaitSeconds": "How long a GPU holder may outlive SIGKILL before the node is drained.",
    "LogFile": "Gets one JSON object for each decision. `gpuleash report` reads it.",
    "MetricsFile": "A textfile for the Prometheus node exporter.",
}


def pages(commands: list[Command]) -> dict[Path, bytes]:
    """By their paths under the prefix."""
    made = {f"man1/{_page_name(command)}.1": _command_page(command, commands) for command in commands}
    made["man5/gpuleash.conf.5"] = _settings_page()
    return {layout.MANUAL / name: "\n".join([*lines, ""]).encode() for name, lines in made.items()}


def _page_name(command: Command) -> str:
    return f"gpuleash-{command.name}".rstrip("-")


def _command_page(command: Command, every: list[Command]) -> Iterator[str]:
    yield from _head(_page_name(command), 1, command.summary)
    yield from (".SH SYNOPSIS", _escaped(command.usage))
    yield from (".SH DESCRIPTION", *_paragraphs(command.description))
    others = [] if command.name else [other for other in every if other.name]
    if others:
        yield from (".SH COMMANDS", *_items((f"`{other.name}`", f"{other.summary}.") for other in others))
    yield ".SH OPTIONS"
    for argument in command.arguments:
        flags = ", ".join(f"`{flag}`" for flag in argument.flags)
        yield from _items([(f"{flags} {argument.value}".strip(), argument.help)])
    for heading, lines in command.sections.items():
        yield from (f".SH {HEADINGS.get(heading, heading.upper())}", ".nf", *map(_escaped, lines), ".fi")
    related = [f"`{_page_name(other)}`(1)" for other in others or every[:1]]
    yield from (".SH SEE ALSO", _prose(", ".join([*related, "`gpuleash.conf`(5)"])))


def _settings_page() -> Iterator[str]:
    yield from _head("gpuleash.conf", 5, "The settings of gpuleash")
    yield from (".SH DESCRIPTION", *_paragraphs(SETTINGS_TEXT), ".SH KEYS")
    for key, field in settings.KEYS.items():
        default = getattr(settings.Settings, field)
        shown = f"{default:g}" if isinstance(default, float) else default or "none"
        values = "|".join(settings.CHOICES.get(key, ["..."]))
        yield from _items([(f"`{key}`={values}", f"{MEANINGS.get(key, '')} The default is `{shown}`.")])
    yield from (".SH EXAMPLE", ".nf", "Mode=audit", "ExemptUsers=dcgm,monitor", "GraceSeconds=120", ".fi")
    yield from (".SH SEE ALSO", _prose("`gpuleash`(1), `gpuleash-doctor`(1), `slurm.conf`(5)"))


def _head(name: str, section: int, summary: str) -> Iterator[str]:
    """With no date, so that the same release always gives the same file."""
    yield f'.TH {_escaped(name.upper(), start="")} {section} "" "gpuleash {__version__}" "gpuleash manual"'
    yield from (".nh", ".ad l", ".SH NAME")
    yield _escaped(f"{name} - {summary[:1].lower()}{summary[1:]}".replace("`", ""), start="")


def _paragraphs(text: str) -> Iterator[str]:
    for number, paragraph in enumerate(text.strip().split("\n\n")):
        yield from (*[".PP"] * bool(number), _prose(" ".join(paragraph.split())))


def _items(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    for term, meaning in pairs:
        yield from (".TP", _prose(term), _prose(meaning))


def _prose(text: str) -> str:
    """What stands in backquotes becomes bold."""
    return re.sub(r"`([^`]*)`", r"\\fB\1\\fR", _escaped(text))


def _escaped(text: str, start: str = r"\&") -> str:
    """roff takes a line that starts with a dot as a request, and sets - and ' as characters that no shell takes."""
    return start + text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
