"""Say from the log who leaked what, and how much GPU memory came back.

With no FILE it reads this node's log and its rotations. Files may be compressed with gzip, xz or bzip2, and may
come from many nodes. A damaged line is counted and skipped. After Mode=audit, WOULD END is what Mode=enforce
would have ended.

A TIME is an age (30m, 12h, 7d, 2w), today, yesterday, a date (2026-03-01) or a date and time (2026-03-01T14:30).
It is local unless it has a zone, and a day starts at midnight.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from gpuleash import settings, text
from gpuleash.cli.outcome import BAD_INPUT, FAILED, OK, Refusal
from gpuleash.cli.report import logs, period
from gpuleash.cli.report.tally import Document, Selection, Tally
from gpuleash.output import tables
from gpuleash.output.tables import Styled

EXAMPLES = """\
  sudo gpuleash report --since 7d
  sudo gpuleash report --since 2026-03-01 --until 2026-04-01 --user ana --json
  gpuleash report logs/    every node's log under this directory
"""
EXIT_CODES = """\
  0  reported, even with damaged lines
  1  a log could not be read, and the report lacks it
  2  bad arguments or a bad settings file
"""
COLUMNS = {
    "leaks": "LEAKS",
    "ended": "ENDED",
    "finished": "FINISHED",
    "left": "LEFT",
    "reclaimed_mib": "RECLAIMED",
    "would_end": "WOULD END",
    "would_reclaim_mib": "WOULD RECLAIM",
}
MOST_LISTED = 3

Value = TypeVar("Value")


def configure(parser: argparse.ArgumentParser) -> None:
    time, add = _argument(period.typed), parser.add_argument
    add("files", nargs="*", metavar="FILE", help="a log, a directory of logs, or - for standard input")
    add("--since", metavar="TIME", type=time, help="leave out what is older")
    add("--until", metavar="TIME", type=time, help="leave out this time and what is newer")
    add("--user", metavar="USER", help="only this name or uid")
    add("--job", metavar="ID", type=_argument(text.job_id), help="only this job")
    add(
        "--top", metavar="N", type=_argument(_rows), default=20, help="rows per table, 0 for all (default: %(default)s)"
    )
    add("--json", action="store_true", help="print one JSON object, with all the rows")


def main(args: argparse.Namespace) -> int:
    if args.since and args.until and args.since >= args.until:
        raise Refusal("--since is not before --until. A date alone means the midnight that starts it", BAD_INPUT)
    tally = Tally(Selection(args.since, args.until, args.user, args.job))
    for path in _paths(args.files):
        tally.read(path)
    document = tally.document()
    unread = [file for file in document["files"] if file["error"]]
    for file in unread:
        advice = ". Run it as root" * (os.geteuid() != 0 and not os.access(file["path"], os.R_OK))
        print(text.printable(f"gpuleash: cannot read {file['path']}: {file['error']}{advice}"), file=sys.stderr)
    if args.json:
        print(json.dumps(document, indent=2))
    elif not unread or len(unread) < len(document["files"]):
        _show(document, args.top)
    return FAILED if unread else OK


def _paths(typed: list[str]) -> list[str]:
    if not typed:
        log_file = settings.load().log_file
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


def _show(document: Document, top: int) -> None:
    for line in _summary(document):
        tables.say(line)
    total = document["total"]
    keys = [key for key in COLUMNS if total[key]]
    for title, headings, rows, labels in (
        ("By user", ["USER"], document["by_user"], lambda row: [_user(row)]),
        ("By job", ["JOB", "USER", "NODES", "NAMES"], document["by_job"], _job_labels),
        ("By GPU", ["NODE", "GPU"], document["by_gpu"], lambda row: [row["node"], row["gpu"]]),
    ):
        if not rows:
            continue
        print()
        tables.say(Styled(title, "bold"), f" (the first {top} of {len(rows)})" * (0 < top < len(rows)))
        cells = (
            [*labels(row), *(tables.size(row[key]) if key.endswith("mib") else row[key] for key in keys)]
            for row in rows[: top or None]
        )
        tables.table([*headings, *map(COLUMNS.__getitem__, keys)], cells, right=COLUMNS.values(), indent=2)


def _summary(document: Document) -> Iterator[str]:
    total, count = document["total"], text.processes
    leaks = _plural(total["leaks"], "leak") if total["leaks"] else "No leaks"
    if document["first"]:
        nodes = _plural(len(document["nodes"]), "node")
        yield f"{leaks} in the log of {nodes}, from {document['first']} to {document['last']}."
    else:
        yield f"{leaks}: nothing was logged{' in that period' * bool(document['since'] or document['until'])}."
    if total["ended"] or total["finished"] or total["left"]:
        done = [f"Ended {count(total['ended'])}."]
        done += [f"{total['finished']} finished with no signal."] * bool(total["finished"])
        done += [f"{total['left']} had not gone when the sweep stopped."] * bool(total["left"])
        size = tables.size(total["reclaimed_mib"])
        yield " ".join([*done, f"{size} of GPU memory came back." if size else "NVML measured no memory."])
    if total["would_end"]:
        size = tables.size(total["would_reclaim_mib"])
        held = f", holding {size} of GPU memory" if size else ""
        yield f"Mode=audit signalled nothing. Mode=enforce would have ended {count(total['would_end'])}{held}."
    if total["survivors"] or total["drains"]:
        drains = f"{_plural(total['drains'], 'drain')}, {total['resumes']} lifted"
        yield f"{count(total['survivors'])} outlived SIGKILL: {drains}."
    for key, kind, why in (("damaged_lines", "damaged line", ""), ("newer_lines", "line", " of a newer gpuleash")):
        if files := [file["path"] for file in document["files"] if file[key]]:
            yield f"Skipped {_plural(document[key], kind)}{why}, in {_listed(files)}."


def _job_labels(row: Document) -> list[object]:
    return [row["job"], _user(row), _listed(row["nodes"]), _listed(row["names"])]


def _user(row: Document) -> object:
    return row["user"] or row["uid"]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:MOST_LISTED]) + f" and {len(names) - MOST_LISTED} more" * (len(names) > MOST_LISTED)


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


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
