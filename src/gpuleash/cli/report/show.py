"""The report, for people."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from gpuleash import text
from gpuleash.cli.report import logs
from gpuleash.cli.report.fields import Document
from gpuleash.cli.report.selection import Selection
from gpuleash.report import tables
from gpuleash.report.tables import Styled

COLUMNS = {
    "leaks": "LEAKS",
    "gpu_hours": "GPU-HOURS",
    "ended": "ENDED",
    "finished": "FINISHED",
    "left": "LEFT",
    "reclaimed_mib": "RECLAIMED",
    "would_end": "WOULD END",
    "would_reclaim_mib": "WOULD RECLAIM",
}
ACTIONS = {"end": "condemned", "spare": "spared", "report": "only reported", "cannot-see": "left alone"}
MOST_LISTED = 3


def report(document: Document, selection: Selection, top: int) -> None:
    for line in (_headline(document), *_outcomes(document), *_gaps(document)):
        tables.say(line)
    _sums(document, top)
    if selection.job:
        _story(document["processes"], selection)


def _headline(document: Document) -> str:
    count, files = document["total"]["leaks"], document["files"]
    if not count and (document["damaged_lines"] or document["newer_lines"] or any(file["error"] for file in files)):
        return "The report is incomplete. The part of the log that could be read shows nothing leaked."
    if not count and any(file["path"] == logs.STDIN and not file["lines"] for file in files):
        return "Standard input was empty. Check the command that was to gather the logs."
    leaks, nodes = _plural(count, "leak") if count else "No leaks", _plural(len(document["nodes"]), "node")
    if document["first"]:
        return f"{leaks} in the log of {nodes}, from {document['first']} to {document['last']}."
    if count:
        return f"{leaks} on {nodes} in that period, logged before or after it."
    return f"{leaks}: nothing was logged{' in that period' * bool(document['since'] or document['until'])}."


def _outcomes(document: Document) -> Iterator[str]:
    total, count = document["total"], text.processes
    if total["gpu_hours"]:
        yield f"Leaks pinned {_hours(total['gpu_hours'])} GPU-hours after their step or job had ended."
    if total["ended"] or total["finished"] or total["left"]:
        done = [f"Ended {count(total['ended'])}."]
        done += [f"{total['finished']} finished with no signal."] * bool(total["finished"])
        done += [f"{total['left']} had not gone when the sweep stopped."] * bool(total["left"])
        size = tables.size(total["reclaimed_mib"])
        yield " ".join([*done, f"{size} of GPU memory came back." if size else "NVML measured no memory."])
    if total["would_end"]:
        size = tables.size(total["would_reclaim_mib"])
        held = f", holding {size} of GPU memory" if size else ""
        modes = " and ".join(f"Mode={mode}" for mode in document["audit_modes"] or ["audit"])
        yield f"{modes} signalled nothing. Mode=enforce would have ended {count(total['would_end'])}{held}."
    if total["survivors"] or total["drains"]:
        drains = f"{_plural(total['drains'], 'drain')}, {total['resumes']} lifted"
        yield f"{count(total['survivors'])} outlived SIGKILL: {drains}."


def _gaps(document: Document) -> Iterator[str]:
    if untimed := document["untimed_leaks"]:
        yield f"GPU-hours leave out {_plural(untimed, 'leak')} that an older gpuleash logged without timing."
    for key, kind, why in (("damaged_lines", "damaged line", ""), ("newer_lines", "line", " of a newer gpuleash")):
        if files := [file["path"] for file in document["files"] if file[key]]:
            yield f"Skipped {_plural(document[key], kind)}{why}, in {_listed(files)}."


def _sums(document: Document, top: int) -> None:
    keys = [key for key in COLUMNS if document["total"][key]]
    for title, headings, rows, labels in (
        ("By user", ["USER"], document["by_user"], lambda row: [_user(row)]),
        ("By program", ["PROGRAM"], document["by_program"], lambda row: [row["program"]]),
        ("By node", ["NODE"], document["by_node"], lambda row: [row["node"]]),
        ("By job", ["JOB", "USER", "NODES", "NAMES"], document["by_job"], _job_labels),
        ("By GPU", ["NODE", "GPU"], document["by_gpu"], lambda row: [row["node"], row["gpu"]]),
    ):
        if not rows:
            continue
        print()
        tables.say(Styled(title, "bold"), f" (the first {top} of {len(rows)})" * (0 < top < len(rows)))
        cells = ([*labels(row), *(_figure(key, row[key]) for key in keys)] for row in rows[: top or None])
        tables.table([*headings, *map(COLUMNS.__getitem__, keys)], cells, right=COLUMNS.values(), indent=2)


def _story(processes: list[Document], selection: Selection) -> None:
    """Processes with the same fate share a heading."""
    groups: dict[tuple[str, str], list[list[object]]] = defaultdict(list)
    for process in processes:
        verdicts = process["verdicts"]
        decisive = [verdict for verdict in verdicts if verdict["action"] == "end" and process["signals"]] or verdicts
        verdict = decisive[-1] if decisive else None
        signals = ", ".join(f"{sent['signal']} at {sent['time']}" for sent in process["signals"])
        row = [process["pid"], verdict and verdict["time"], signals or "none", process["command"] or process["name"]]
        groups[_whose(process), _fate(verdict, bool(signals))].append(row)
    for (whose, fate), rows in groups.items():
        print()
        tables.say(Styled(whose, "bold"), f": {text.processes(len(rows))} {fate}")
        tables.table(["PID", "DECIDED", "SIGNALS", "COMMAND"], rows, right=["PID"], indent=2)
    if not processes:
        tables.say(f"What was read has no verdict or signal for job {selection.job}.")
        if isinstance(selection.job, str):
            tables.say("Logs of older releases know an array task only by its own id: see `sacct -o JobIDRaw`.")
    if isinstance(selection.job, int):
        others = sorted(array for array, jobs in selection.arrays.items() if selection.job not in jobs)
        if others:
            tables.say(f"Job {selection.job} is an array. Give --job one of its tasks: {_listed(others)}.")


def _whose(process: Document) -> str:
    job = process["array"] or process["job"]
    owner = f"Step {job}.{process['step']}" if process["step"] else f"Job {job}"
    return f"{owner} on {process['node']}" + f", user {_user(process)}" * (process["uid"] is not None)


def _fate(verdict: Document | None, signalled: bool) -> str:
    if not verdict:
        return "signalled, for a reason that is not in this part of the log"
    action = ACTIONS.get(verdict["action"], verdict["action"])
    if verdict["action"] == "end" and verdict["mode"] in ("audit", "warn") and not signalled:
        action = f"left running under Mode={verdict['mode']}, that Mode=enforce would have ended"
    return f"{action}, because {verdict['why']} ({verdict['reason']})"


def _figure(key: str, value: float | None) -> object:
    return tables.size(value) if key.endswith("mib") else _hours(value or 0) if key == "gpu_hours" else value


def _hours(hours: float) -> str:
    return "<0.01" if 0 < hours < 0.01 else f"{hours:.2f}"


def _job_labels(row: Document) -> list[object]:
    return [row["array"] or row["job"], _user(row), _listed(row["nodes"]), _listed(row["names"])]


def _user(row: Document) -> object:
    return row["user"] or row["uid"]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:MOST_LISTED]) + f" and {len(names) - MOST_LISTED} more" * (len(names) > MOST_LISTED)


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
