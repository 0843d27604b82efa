"""What a sweep saw and did to each process, as events. Each is logged once, however many sweeps see it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gpuleash.model import CANNOT_SEE, END, KILL, TERM, Decision, Key, Snapshot, Turn, gpu_numbers
from gpuleash.node.gpus import label
from gpuleash.node.history import History
from gpuleash.report.describe import Entry, describe
from gpuleash.report.log import Log
from gpuleash.report.words import owner_name
from gpuleash.text import processes

MOST_DECISIONS = 20000  # Per sweep. A fork loop must not fill the disk.
BATCH = 500  # Decisions are written this many at a time, which bounds the hook's memory.
SIGNALS = {TERM: "SIGTERM", KILL: "SIGKILL"}
NOTICED_SECONDS = 1.0  # A shorter wait is not worth a word.


class Events:
    """With `keep`, the decisions also stay in `entries`, for a person who ran the sweep."""

    def __init__(self, history: History, log: Log, keep: bool) -> None:
        self._history, self._log, self._keep = history, log, keep
        self._noted: set[tuple[Key, str, bool, bool]] = set()
        self._pending: list[tuple[Decision, bool]] = []
        self.entries: dict[Key, Entry] = {}

    def note(self, decisions: Sequence[Decision], new_leftovers: Collection[Key]) -> None:
        for decision in decisions:
            key, fresh = decision.process.key, decision.process.key in new_leftovers
            worth_saying = decision.process.devices or decision.action in (END, CANNOT_SEE)
            if not worth_saying or decision.reason in ("system", "step-live"):
                continue
            what = key, decision.reason, decision.enforced
            if {(*what, fresh), (*what, True)} & self._noted:
                continue
            self._noted.add((*what, fresh))
            if len(self._noted) > MOST_DECISIONS:
                self._log.notice(f"only the first {MOST_DECISIONS} decisions of this clean-up are logged")
            elif decision.action != END:
                self._pending.append((decision, self._history.add(key, f"log-{decision.action}-{decision.reason}")))
            else:
                self._pending.append((decision, fresh))

    def write(self, snapshot: Snapshot) -> None:
        wanted, self._pending = [(decision, fresh) for decision, fresh in self._pending if fresh or self._keep], []
        for first in range(0, len(wanted), BATCH):
            batch = wanted[first : first + BATCH]
            for (decision, fresh), entry in zip(batch, describe([decision for decision, _ in batch], snapshot)):
                if fresh:
                    message = f"{decision.action}: pid {entry['pid']} of {owner_name(entry['job'], entry['step'])}"
                    mode = "enforce" if decision.enforced else decision.settings.mode
                    self._log.record("verdict", f"{message}, because {entry['why']}", **entry, mode=mode)
                if self._keep:
                    self.entries[decision.process.key] = entry
            self._log.flush()
        if unseen := [decision.process for decision, _ in wanted if decision.action == CANNOT_SEE]:
            cause = unseen[0].unseen or "it may be exempt"
            self._log.notice(f"cannot see {processes(len(unseen))}, such as pid {unseen[0].pid}: {cause}")

    def signalled(self, turn: Turn) -> None:
        for message in turn.notices:
            self._log.record("mps", message)
        pids: dict[tuple[str, int | None], list[int]] = {}
        for sent in turn.sent:
            pids.setdefault((SIGNALS[sent.kind], sent.leftover.job), []).append(sent.leftover.process.pid)
        for (name, job), each in pids.items():
            message = f"sent {name} to {processes(len(each))} of {owner_name(job, None)}"
            array = turn.snapshot.array_of(job)
            self._log.record("signal", message, signal=name, pids=each, job=job, array=array, mode="enforce")
        self._log.flush()

    def survivors(self, survivors: Sequence[Decision], snapshot: Snapshot) -> None:
        for decision in survivors:
            process = decision.process
            if self._history.add(process.key, "survivor"):
                held = decision.pins or decision.devices
                holds = f", and holds {label(held, snapshot.smi_numbers)}" if held else ""
                self._log.record(
                    "survivor", f"pid {process.pid} of {owner_name(decision.job, None)} outlived SIGKILL{holds}",
                    pid=process.pid, job=decision.job, uid=process.uid, row=decision.evidence,
                    devices=sorted(decision.devices), gpus=gpu_numbers(held),
                )  # fmt: skip

    def waited(self, leftovers: Sequence[Decision], snapshot: Snapshot) -> None:
        """For a job or a step that could not start."""
        hook, seconds = snapshot.hook, snapshot.now - snapshot.hook.time
        if leftovers and seconds > NOTICED_SECONDS and hook.precedes_work:
            devices = frozenset().union(*(decision.pins for decision in leftovers))
            message = f"job {hook.job} waited {seconds:.0f} s for leftovers on {label(devices, snapshot.smi_numbers)}"
            self._log.record("waited", message, job=hook.job, seconds=round(seconds, 2), gpus=gpu_numbers(devices))
