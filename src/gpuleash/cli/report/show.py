"""The report, for people."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice

from gpuleash import text
from gpuleash.cli.report import logs, show_job
from gpuleash.cli.report.fields import Document
from gpuleash.cli.report.selection import Selection
from gpuleash.cli.report.spool import Spool
from gpuleash.cli.report.wording import hours, job, listed, plural, user
from gpuleash.report import tables
from gpuleash.report.tables import Styled
from gpuleash.report.words import REASONS

Labels = dict[str, Callable[[Document], object]]  # The cells in front of a row's figures, by their headings.

FIGURES = {
    "leaks": "LEAKS",
    "gpu_hours": "GPU-HOURS",
    "ended": "ENDED",
    "finished": "FINISHED",
    "left": "LEFT",
    "reclaimed_mib": "RECLAIMED",
    "would_end": "WOULD END",
    "would_reclaim_mib": "WOULD RECLAIM",
    "rank_would_end": "ONLY WITH REAPAT=RANK",
}
TABLES: dict[str, tuple[str, Labels]] = {
    "by_user": ("By user", {"USER": user}),
    "by_script": ("By script", {"SCRIPT": lambda row: row["script"]}),
    "by_program": ("By program", {"PROGRAM": lambda row: row["program"]}),
    "by_reason": (
        "By reason",
        {"REASON": lambda row: row["reason"], "BECAUSE": lambda row: REASONS.get(row["reason"])},
    ),
    "by_node": ("By node", {"NODE": lambda row: row["node"]}),
    "by_job": (
        "By job",
        {
            "JOB": job,
            "USER": user,
            "NODES": lambda row: listed(row["nodes"]),
            "NAMES": lambda row: listed(row["names"]),
        },
    ),
    "by_gpu": ("By GPU", {"NODE": lambda row: row["node"], "DEVICE": lambda row: f"/dev/nvidia{row['gpu']}"}),
}
WORKED: Labels = {"USER": user, "SCRIPT": lambda row: row["script"], "LAST JOB": job, "ON": lambda row: row["node"]}
PAGE_ROWS = 1000  # A table is laid out in memory, so a longer one is printed in parts.


def report(document: Document, selection: Selection, top: int) -> None:
    total = document["total"]
    if selection.job:
        show_job.story(document["processes"], selection)
    if total["would_end"]:
        for line in _what_enforcing_would_do(document):
            tables.say(line)
        _table("Seen to work", WORKED, ["leaks", "would_end"], document["worked"], top)
        print()
    if total["rank_would_end"]:
        tables.say(_what_reap_at_rank_would_do(total))
        print()
    for line in (_headline(document), *_outcomes(total), *_gaps(document)):
        tables.say(line)
    figures = [figure for figure in FIGURES if total[figure]]
    for key, (title, labels) in TABLES.items():
        _table(title, labels, figures, document[key], top)


def _what_enforcing_would_do(document: Document) -> Iterator[str]:
    total, audit = document["total"], document["audit"]
    modes = " and ".join(f"Mode={mode}" for mode in document["audit_modes"])
    ended = f"{text.processes(total['would_end'])} in {plural(audit['leaks'], 'leak')}"
    yield f"Mode=enforce would have ended {ended}. {modes} signalled nothing."
    yield _what_it_would_free(total["would_reclaim_mib"], audit["gpu_hours"])
    yield from _what_worked(audit)


def _what_reap_at_rank_would_do(total: Document) -> str:
    workers = f"{text.processes(total['rank_would_end'])} that dead ranks left"
    size = tables.size(total["rank_would_reclaim_mib"])
    freed = f", and freed {size} of GPU memory" if size else ""
    alone = "Mode=enforce alone leaves those while their step runs."
    return f"Mode=enforce with ReapAt=rank would have ended {workers}{freed}. {alone}"


def _what_it_would_free(mib: int | None, gpu_hours: float) -> str:
    pinned = f"pinned {hours(gpu_hours)} GPU-hours"
    if mib is not None:
        return f"That would have freed {tables.size(mib)} of GPU memory in all. Left running, they {pinned}."
    if gpu_hours:
        return f"Left running, they {pinned}. NVML did not measure their memory."
    return "None of them was seen to pin GPU memory."


def _what_worked(audit: Document) -> Iterator[str]:
    if audit["worked"]:
        yield f"{plural(audit['worked'], 'leak')} went on computing or writing after the step or job had ended."
        yield "Enforcing would cut that work short, so look at it first, with `gpuleash report --job ID`."
    if audit["idle"]:
        yield f"{plural(audit['idle'], 'leak')} did no work while gpuleash watched."
    if audit["not_watched"]:
        yield f"The log does not say whether {plural(audit['not_watched'], 'leak')} did any work."


def _headline(document: Document) -> str:
    count, files = document["total"]["leaks"], document["files"]
    if not count and (document["damaged_lines"] or document["newer_lines"] or any(file["error"] for file in files)):
        return "The report is incomplete. The part of the log that could be read shows nothing leaked."
    if not count and any(file["path"] == logs.STDIN and not file["lines"] for file in files):
        return "Standard input was empty. Check the command that was to gather the logs."
    leaks, nodes = plural(count, "leak") if count else "No leaks", plural(len(document["nodes"]), "node")
    if document["first"]:
        return f"{leaks} in the log of {nodes}, from {document['first']} to {document['last']}."
    if count:
        return f"{leaks} on {nodes} in that period, logged before or after it."
    if document["since"] or document["until"]:
        return "No leaks: nothing was logged in that period."
    return "No leaks: nothing was logged."


def _outcomes(total: Document) -> Iterator[str]:
    if total["gpu_hours"]:
        yield f"Leaks pinned {hours(total['gpu_hours'])} GPU-hours after their task, step or job had ended."
    if total["dead_ranks"]:
        yield f"{plural(total['dead_ranks'], 'leak')} came from a rank that died while its step ran on."
    if total["ended"] or total["finished"] or total["left"]:
        done = [f"Ended {text.processes(total['ended'])}."]
        if total["finished"]:
            done.append(f"{total['finished']} finished with no signal.")
        if total["left"]:
            done.append(f"{total['left']} had not gone when gpuleash stopped waiting.")
        size = tables.size(total["reclaimed_mib"])
        done.append(f"{size} of GPU memory came back." if size else "NVML measured no memory.")
        yield " ".join(done)
    if total["survivors"] or total["drains"]:
        drains = f"{plural(total['drains'], 'drain')}, {total['resumes']} lifted"
        yield f"{text.processes(total['survivors'])} outlived SIGKILL: {drains}."


def _gaps(document: Document) -> Iterator[str]:
    if untimed := document["untimed_leaks"]:
        yield f"GPU-hours leave out {plural(untimed, 'leak')} that an older gpuleash logged without timing."
    for key, kind, why in (("damaged_lines", "damaged line", ""), ("newer_lines", "line", " of a newer gpuleash")):
        if files := [file["path"] for file in document["files"] if file[key]]:
            yield f"Skipped {plural(document[key], kind)}{why}, in {listed(files)}."


def _table(title: str, labels: Labels, figures: list[str], rows: Spool[Document], top: int) -> None:
    if not rows:
        return
    print()
    tables.say(Styled(title, "bold"), f" (the first {top} of {len(rows)})" if 0 < top < len(rows) else "")
    headings = [*labels, *(FIGURES[figure] for figure in figures)]
    cells = (
        [*(label(row) for label in labels.values()), *(_figure(figure, row[figure]) for figure in figures)]
        for row in islice(rows, min(top, len(rows)) or None)
    )
    while page := list(islice(cells, PAGE_ROWS)):
        tables.table(headings, page, right=FIGURES.values(), indent=2)


def _figure(key: str, value: float | None) -> object:
    if key == "gpu_hours":
        return hours(value or 0)
    return tables.size(value) if key.endswith("mib") else value
