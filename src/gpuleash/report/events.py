"""What a sweep saw and did to each process, as events. Each is logged once, however many sweeps see it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gpuleash.kill.loop import Sent
from gpuleash.model import CANNOT_SEE, END, Key, Snapshot, Verdict, gpu_numbers
from gpuleash.node.claims import Claims
from gpuleash.node.gpus import label
from gpuleash.report.describe import Entry, describe
from gpuleash.report.log import Log
from gpuleash.report.words import owner_name
from gpuleash.text import processes

MOST_VERDICTS = 20000  # Per sweep. A fork loop must not fill the disk.
BATCH = 500  # Verdicts are written this many at a time, which bounds the hook's memory.
NOTICED_SECONDS = 1.0  # A shorter wait is not worth a word.


class Events:
    """With `keep`, the verdicts also stay in `entries`, for a person who ran the sweep."""

    def __init__(self, claims: Claims, journal: Log, keep: bool) -> None:
        self._claims, self._journal, self._keep = claims, journal, keep
        self._noted: set[tuple[Key, str, bool]] = set()
        self._pending: list[tuple[Verdict, bool]] = []
        self.entries: dict[Key, Entry] = {}

    def note(self, verdicts: Sequence[Verdict], newly_condemned: Collection[Key]) -> None:
        for verdict in verdicts:
            key, fresh = verdict.process.key, verdict.process.key in newly_condemned
            worth_saying = verdict.process.devices or verdict.action in (END, CANNOT_SEE)
            if not worth_saying or verdict.reason in ("system", "step-live"):
                continue
            if {(key, verdict.reason, fresh), (key, verdict.reason, True)} & self._noted:
                continue
            self._noted.add((key, verdict.reason, fresh))
            if len(self._noted) > MOST_VERDICTS:
                self._journal.notice(f"only the first {MOST_VERDICTS} verdicts of this sweep are logged")
            elif verdict.action != END:
                self._pending.append((verdict, self._claims.take(key, f"log-{verdict.action}-{verdict.reason}")))
            else:
                self._pending.append((verdict, fresh))

    def write(self, snapshot: Snapshot) -> None:
        wanted, self._pending = [(verdict, fresh) for verdict, fresh in self._pending if fresh or self._keep], []
        for first in range(0, len(wanted), BATCH):
            batch = wanted[first : first + BATCH]
            for (verdict, fresh), entry in zip(batch, describe([verdict for verdict, _ in batch], snapshot)):
                if fresh:
                    message = f"{verdict.action}: pid {entry['pid']} of {owner_name(entry['job'], entry['step'])}"
                    mode = verdict.settings.mode
                    self._journal.record("verdict", f"{message}, because {entry['why']}", **entry, mode=mode)
                if self._keep:
                    self.entries[verdict.process.key] = entry
            self._journal.flush()
        if unseen := [verdict.process for verdict, _ in wanted if verdict.action == CANNOT_SEE]:
            cause = unseen[0].unseen or "it may be exempt"
            self._journal.notice(f"cannot see {processes(len(unseen))}, such as pid {unseen[0].pid}: {cause}")

    def signalled(self, sent: Sent, snapshot: Snapshot) -> None:
        for number, verdicts in sent.items():
            for job in {verdict.job for verdict in verdicts}:
                pids = [verdict.process.pid for verdict in verdicts if verdict.job == job]
                message = f"sent {number.name} to {processes(len(pids))} of {owner_name(job, None)}"
                facts = {"signal": number.name, "pids": pids, "job": job, "array": snapshot.array_of(job)}
                self._journal.record("signal", message, **facts, mode="enforce")
        self._journal.flush()

    def survivors(self, survivors: Sequence[Verdict]) -> None:
        for verdict in survivors:
            process = verdict.process
            if self._claims.take(process.key, "survivor"):
                holds = f", and holds {label(verdict.stake)}" if verdict.stake else ""
                self._journal.record(
                    "survivor", f"pid {process.pid} of {owner_name(verdict.job, None)} outlived SIGKILL{holds}",
                    pid=process.pid, job=verdict.job, uid=process.uid, row=verdict.evidence,
                    devices=sorted(verdict.stake), gpus=gpu_numbers(verdict.stake),
                )  # fmt: skip

    def waited(self, leftovers: Sequence[Verdict], snapshot: Snapshot) -> None:
        """For a job or a step that could not start."""
        moment, seconds = snapshot.moment, snapshot.now - snapshot.moment.time
        if leftovers and seconds > NOTICED_SECONDS and moment.kind.precedes_work:
            devices = frozenset().union(*(verdict.stake for verdict in leftovers))
            message = f"job {moment.job} waited {seconds:.0f} s for leftovers on {label(devices)}"
            self._journal.record(
                "waited", message, job=moment.job, seconds=round(seconds, 2), gpus=gpu_numbers(devices)
            )
