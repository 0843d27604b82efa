"""One job's story, for people."""

from __future__ import annotations

from collections import defaultdict

from gpuleash import text
from gpuleash.cli.report import wording
from gpuleash.cli.report.fields import Document
from gpuleash.cli.report.leaks import DEAD_RANK
from gpuleash.cli.report.selection import Selection
from gpuleash.report import tables
from gpuleash.report.tables import Styled

ACTIONS = {"spare": "spared", "report": "only reported", "cannot-see": "left alone"}


def story(processes: list[Document], selection: Selection) -> None:
    """Processes with the same fate share a heading."""
    groups: dict[tuple[str, str], list[list[object]]] = defaultdict(list)
    for process in processes:
        verdicts = process["verdicts"]
        decisive = [verdict for verdict in verdicts if verdict["action"] == "end" and process["signals"]] or verdicts
        verdict = decisive[-1] if decisive else None
        signals = ", ".join(f"{sent['signal']} at {sent['time']}" for sent in process["signals"])
        command = process["command"] or process["script"] or process["name"]
        row = [process["pid"], verdict and verdict["time"], signals or "none", command]
        groups[_whose(process), _fate(verdict, bool(signals))].append(row)
    for (whose, fate), rows in groups.items():
        tables.say(Styled(whose, "bold"), f": {text.processes(len(rows))} {fate}")
        tables.table(["PID", "DECIDED", "SIGNALS", "COMMAND"], rows, right=["PID"], indent=2)
        print()
    if not processes:
        tables.say(f"What was read of the log names no process of job {selection.job}.")
        if isinstance(selection.job, str):
            tables.say("Logs of older releases know an array task only by its own id: see `sacct -o JobIDRaw`.")
    if isinstance(selection.job, int):
        others = sorted(array for array, jobs in selection.arrays.items() if selection.job not in jobs)
        if others:
            tables.say(f"Job {selection.job} is an array. Give --job one of its tasks: {wording.listed(others)}.")


def _whose(process: Document) -> str:
    job = wording.job(process)
    owner = f"Step {job}.{process['step']}" if process["step"] else f"Job {job}"
    user = "" if process["uid"] is None else f", user {wording.user(process)}"
    return f"{owner} on {process['node']}{user}"


def _fate(verdict: Document | None, signalled: bool) -> str:
    if not verdict:
        return "signalled, for a reason that is not in this part of the log"
    if verdict["action"] != "end":
        action = ACTIONS.get(verdict["action"], verdict["action"])
    elif signalled:
        action = "signalled"
    elif verdict["mode"] in ("audit", "warn"):
        settings = "Mode=enforce with ReapAt=rank" if verdict["reason"] == DEAD_RANK else "Mode=enforce"
        action = f"left running under Mode={verdict['mode']}, that {settings} would have ended"
    else:
        action = "due to be ended"
    return f"{action}, because {verdict['why']} ({verdict['reason']})"
