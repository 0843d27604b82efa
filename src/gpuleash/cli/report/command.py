"""Say from the log who leaked what, for how many GPU-hours, and why a job's processes were ended.

With no FILE it reads this node's log and its rotations. Files may be compressed with gzip, xz or bzip2, and may
come from many nodes, as pdsh, clush or kubectl logs print them. A damaged line is counted and skipped.

After Mode=audit or warn, it first says what Mode=enforce would have ended, what that would have freed, and which
of it was seen to work. A GPU's time counts once in each row, however many leaks pinned it.

A TIME is an age (30m, 12h, 7d, 2w), today, yesterday, a date (2026-03-01) or a date and time (2026-03-01T14:30).
It is local unless it has a zone, and a day starts at midnight.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sqlite3
import sys
from collections.abc import Callable

from gpuleash import text
from gpuleash.cli.outcome import BAD_INPUT, FAILED, OK, Refusal
from gpuleash.cli.report import logs, period, selection, show, spool
from gpuleash.cli.report.fields import Document, Value
from gpuleash.cli.report.tally import Tally
from gpuleash.node import records, settings_file

EXAMPLES = """\
  sudo gpuleash report --since 7d
  sudo gpuleash report --since 2026-03-01 --until 2026-04-01 --user ana --json
  sudo gpuleash report --job 123_4    each process, with its reason and signals
  pdsh -a cat /var/log/gpuleash.jsonl | gpuleash report -
  gpuleash report logs/    every node's log under this directory
"""
EXIT_CODES = """\
  0  reported, even with damaged lines
  1  a log could not be read or has no event in it, and the report lacks it; or there is no room to sort
  2  bad arguments or a bad settings file
"""


def configure(parser: argparse.ArgumentParser) -> None:
    time, add = _argument(period.typed), parser.add_argument
    add("files", nargs="*", metavar="FILE", help="a log, a directory of logs, or - for standard input")
    add("--since", metavar="TIME", type=time, help="leave out what is older")
    add("--until", metavar="TIME", type=time, help="leave out this time and what is newer")
    add("--user", metavar="USER", help="only this name or uid")
    add(
        "--job",
        metavar="ID",
        type=_argument(selection.job),
        help="only this job or array task, and each of its processes",
    )
    add(
        "--top", metavar="N", type=_argument(_rows), default=20, help="rows per table, 0 for all (default: %(default)s)"
    )
    add("--json", action="store_true", help="print one JSON object, with all the rows")


def main(args: argparse.Namespace) -> int:
    if args.since and args.until and args.since >= args.until:
        raise Refusal("--since is not before --until. A date alone means the midnight that starts it", BAD_INPUT)
    try:
        with contextlib.closing(spool.temporary_database()) as database:
            return _report(args, database)
    except sqlite3.OperationalError as error:
        raise Refusal(f"cannot sort the log in a temporary file: {error}. Set TMPDIR to a place with room") from None


def _report(args: argparse.Namespace, database: sqlite3.Connection) -> int:
    wanted = selection.Selection(args.since, args.until, args.user, args.job)
    tally = Tally(wanted, database)
    for path in _paths(args.files):
        tally.read(path)
    document = tally.document()
    unread = [file for file in document["files"] if file["error"]]
    for file in unread:
        denied = os.geteuid() != 0 and not file["lines"] and not os.access(file["path"], os.R_OK)
        advice = ". Run it as root" if denied else ""
        print(text.printable(f"gpuleash: cannot read {file['path']}: {file['error']}{advice}"), file=sys.stderr)
    if args.json:
        _print_json(document)
    elif not unread or len(unread) < len(document["files"]):
        show.report(document, wanted, args.top)
    return FAILED if unread else OK


def _print_json(document: Document) -> None:
    """The tables may not fit in memory, so they are printed a row at a time."""
    for number, (key, value) in enumerate(document.items()):
        print("," if number else "{", f'  "{key}": ', sep="\n", end="")
        if isinstance(value, spool.Spool):
            print("[", end="")
            for place, row in enumerate(value):
                print("," if place else "", f"    {json.dumps(row)}", sep="\n", end="")
            print("\n  ]" if value else "]", end="")
        else:
            print(json.dumps(value, indent=2).replace("\n", "\n  "), end="")
    print("\n}")


def _paths(typed: list[str]) -> list[str]:
    if not typed:
        log_file = settings_file.load(node=records.load().node).log_file
        is_special = os.path.exists(log_file) and not os.path.isfile(log_file)
        if is_special or log_file.startswith("/proc/"):  # Reading would take lines from its reader.
            advice = "Pass on what its reader kept, as in `kubectl logs POD | gpuleash report -`"
            raise Refusal(f"LogFile is {text.printable(log_file)}, which keeps nothing. {advice}")
        if not (paths := logs.with_rotations(log_file)):
            print(f"gpuleash: {log_file} does not exist. A node that never leaked has no log", file=sys.stderr)
        return paths
    for path in typed:
        if path != logs.STDIN and _is_missing(path):
            raise Refusal(f"there is no file {text.printable(path)}", BAD_INPUT)
    if not (paths := logs.named(typed)):
        raise Refusal(f"no file under {text.printable(', '.join(typed))} has .jsonl or gpuleash in its name", BAD_INPUT)
    return paths


def _is_missing(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False


def _rows(typed: str) -> int:
    if not typed.isdecimal():
        raise ValueError(f"'{text.printable(typed)}' is not a number of rows")
    return int(typed)


def _argument(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """argparse shows the message of no other kind of error."""

    def parsed(typed: str) -> Value:
        try:
            return parse(typed)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed
