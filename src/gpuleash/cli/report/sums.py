"""Adding leaks up: the total, the tables, and what an audit found."""

from __future__ import annotations

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import groupby
from typing import Any

from gpuleash.cli.report.fields import Document
from gpuleash.cli.report.leaks import DEAD_RANK, HELD_MIB, OUTCOMES, RANK_WOULD_END, RECLAIMED_MIB, WOULD_END, Leak
from gpuleash.cli.report.spool import Spool

MOST_NAMES = 5
PROCESS_FIGURES = (*OUTCOMES.values(), RANK_WOULD_END)
MEMORY_FIGURES = (RECLAIMED_MIB, *HELD_MIB.values())
WORKED = {True: "worked", False: "idle", None: "not_watched"}
GROUPS: dict[str, Callable[[Leak], Hashable]] = {
    "user": lambda leak: leak.owner.uid,
    "script": lambda leak: leak.script,
    "program": lambda leak: leak.program,
    "reason": lambda leak: leak.owner.reason,
    "node": lambda leak: leak.node,
    "job": lambda leak: (leak.owner.job, leak.owner.uid),  # Job ids wrap around, and come back.
}


class Sum:
    """One row's figures. Each node's leaks must be added in the order in which they began to pin memory."""

    def __init__(self, leaks: Iterable[Leak] = ()) -> None:
        self._leaks = self._dead_ranks = 0
        self._gpu_seconds = 0.0
        self._counted_until: dict[tuple[str, int | None], float] = {}  # By node and GPU.
        self._processes = dict.fromkeys(PROCESS_FIGURES, 0)
        self._mib: dict[str, int | None] = dict.fromkeys(MEMORY_FIGURES)  # None: NVML gave no figure.
        for leak in leaks:
            self.add(leak)

    def add(self, leak: Leak) -> None:
        self._leaks += 1
        if leak.owner.reason == DEAD_RANK:
            self._dead_ranks += 1
        for outcome, processes in leak.processes.items():
            self._processes[outcome] += processes
        for figure, sizes in leak.mib.items():
            if sizes:
                self._mib[figure] = (self._mib[figure] or 0) + sum(sizes.values())
        # A device such as /dev/kfd has no number, and stands for one GPU. nvidiactl alone stands for none.
        for gpu in leak.gpus if leak.gpus or leak.on_nvidia else [None]:
            start = max(leak.pinned_from, self._counted_until.get((leak.node, gpu), leak.pinned_from))
            if start < leak.pinned_until:
                self._gpu_seconds += leak.pinned_until - start
                self._counted_until[leak.node, gpu] = leak.pinned_until

    def document(self) -> Document:
        hours = round(self._gpu_seconds / 3600, 9)
        return {
            "leaks": self._leaks,
            "gpu_hours": hours,
            **self._processes,
            **self._mib,
            "dead_ranks": self._dead_ranks,
        }


class Sums:
    """Call `add` for each leak, and then `document` once."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._leaks: Spool[Leak] = Spool(database, *GROUPS, "pinned_from")
        self._worked: Spool[Leak] = Spool(database, "user_and_script", "pinned_from")
        self._user_names: dict[int, str] = {}

    def add(self, leak: Leak) -> None:
        self._leaks.add(leak, *(ascii(key(leak)) for key in GROUPS.values()), leak.pinned_from)
        if leak.worked and leak.processes.get(WOULD_END):
            self._worked.add(leak, ascii(_user_and_script(leak)), leak.pinned_from)
        if leak.owner.user:
            self._user_names[leak.owner.uid] = leak.owner.user

    def document(self) -> Document:
        """The tables in it are spools."""
        total, audited, answers = Sum(), Sum(), Counter[str]()
        nodes: dict[str, Sum] = defaultdict(Sum)
        gpus: dict[tuple[str, int], Sum] = defaultdict(Sum)
        for leak in self._leaks.sorted_by("pinned_from"):
            total.add(leak)
            nodes[leak.node].add(leak)
            for gpu in leak.gpus:
                gpus[leak.node, gpu].add(leak.on_gpu(gpu))
            if leak.processes.get(WOULD_END):
                audited.add(leak)
                answers[WORKED[leak.worked]] += 1
        audit = {key: audited.document()[key] for key in ("leaks", "gpu_hours")}
        tables: dict[str, Iterable[Document]] = {
            "worked": (self._worked_row(leaks) for _, leaks in groupby(self._worked, _user_and_script)),
            "by_user": (self._user(uid) | Sum(leaks).document() for uid, leaks in self._grouped("user")),
            "by_script": self._rows("script"),
            "by_program": self._rows("program"),
            "by_reason": self._rows("reason"),
            "by_node": ({"node": node} | nodes[node].document() for node in sorted(nodes)),
            "by_job": (self._job_row(job, uid, leaks) for (job, uid), leaks in self._grouped("job")),
            "by_gpu": ({"node": node, "gpu": gpu} | gpus[node, gpu].document() for node, gpu in sorted(gpus)),
        }
        return {
            "total": total.document(),
            "audit": audit | {answer: answers[answer] for answer in WORKED.values()},
            **{name: self._worst_first(rows) for name, rows in tables.items()},
        }

    def _grouped(self, group: str) -> Iterator[tuple[Any, Iterator[Leak]]]:
        return groupby(self._leaks.sorted_by(group, "pinned_from"), GROUPS[group])

    def _rows(self, group: str) -> Iterator[Document]:
        for key, leaks in self._grouped(group):
            yield {group: key} | Sum(leaks).document()

    def _user(self, uid: int) -> Document:
        return {"user": self._user_names.get(uid), "uid": uid}

    def _job_row(self, job: int | None, uid: int, leaks: Iterable[Leak]) -> Document:
        total, array, nodes, names = Sum(), None, set[str](), set[str]()
        for leak in leaks:
            total.add(leak)
            array = leak.owner.array or array
            nodes.add(leak.node)
            if len(names) < MOST_NAMES:
                names.add(leak.owner.name)
        where = {"nodes": sorted(nodes), "names": sorted(names)}
        return {"job": job, "array": array, **self._user(uid), **where, **total.document()}

    def _worked_row(self, leaks: Iterator[Leak]) -> Document:
        """One user's leaks of one script, with the latest as the example to look at."""
        last = next(leaks)
        total = Sum([last])
        for leak in leaks:
            total.add(leak)
            if leak.last_seen > last.last_seen:
                last = leak
        example = {"job": last.owner.job, "array": last.owner.array, "node": last.node}
        return {**self._user(last.owner.uid), "script": last.script, **example, **total.document()}

    def _worst_first(self, rows: Iterable[Document]) -> Spool[Document]:
        table: Spool[Document] = Spool(self._database, "gpu_hours", "mib", "leaks", "processes", "place")
        for place, row in enumerate(rows):
            mib = sum(row[figure] or 0 for figure in MEMORY_FIGURES)
            processes = sum(row[figure] for figure in PROCESS_FIGURES)
            table.add(row, -row["gpu_hours"], -float(mib), -row["leaks"], -float(processes), place)
        return table


def _user_and_script(leak: Leak) -> tuple[int, str]:
    return leak.owner.uid, leak.script
