"""What became of each process of one job."""

from __future__ import annotations

from collections import defaultdict
from datetime import datetime

from gpuleash.cli.report import fields, period
from gpuleash.cli.report.fields import Document
from gpuleash.cli.report.selection import Selection
from gpuleash.report.log import Event

WHO = {
    "job": int,
    "array": str,
    "step": str,
    "uid": int,
    "user": str,
    "name": str,
    "program": str,
    "script": str,
    "command": str,
}
VERDICT = ("mode", "action", "reason", "why")


class Story:
    def __init__(self) -> None:
        self._verdicts: dict[tuple[str, int], list[Document]] = defaultdict(list)
        self._signals: dict[tuple[str, int], list[Document]] = defaultdict(list)

    def add(self, event: Event, node: str, time: datetime) -> None:
        who = {key: fields.optional(event.get(key), kind) for key, kind in WHO.items()}
        if event["event"] == "verdict":
            said = {key: fields.typed(event[key], str) for key in VERDICT}
            start, pid = fields.optional(event.get("start"), int), fields.count(event["pid"])
            self._verdicts[node, pid].append({"time": time, "start": start, **who, **said})
        else:
            sent = {"time": time, "signal": fields.typed(event["signal"], str), **who}
            for pid in fields.counts(event["pids"]):
                self._signals[node, pid].append(sent)

    def processes(self, selection: Selection) -> list[Document]:
        found = [process for key in sorted({*self._verdicts, *self._signals}) for process in self._with_pid(*key)]
        return [process for process in found if selection.has_user(process["user"], process["uid"])]

    def _with_pid(self, node: str, pid: int) -> list[Document]:
        """A pid can come back. A signal names no start time, and is for the last process that had a verdict."""
        events = self._verdicts.get((node, pid), []) + self._signals.get((node, pid), [])
        processes: dict[int | None, Document] = {}
        start = None
        for event in sorted(events, key=lambda event: event["time"]):
            start = event.get("start", start)
            blank: Document = {"node": node, "pid": pid, **dict.fromkeys(WHO), "verdicts": [], "signals": []}
            process = processes.setdefault(start, blank)
            process.update({key: event[key] for key in WHO if event[key] is not None})
            kind, keys = ("signals", ("signal",)) if "signal" in event else ("verdicts", VERDICT)
            process[kind].append({"time": period.shown(event["time"]), **{key: event[key] for key in keys}})
        return list(processes.values())
