"""What a job is told as it starts: how long it waited for leftovers, and who else holds its GPUs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from gpuleash.model import KILL, Decision, Running, Turn
from gpuleash.node import records
from gpuleash.node.gpus import label_of
from gpuleash.report import trespass
from gpuleash.report.describe import user_name
from gpuleash.report.events import NOTICED_SECONDS
from gpuleash.report.job_output import counted, say_on_stderr
from gpuleash.report.words import owner_name
from gpuleash.scan import gpus


class Greeting:
    def __init__(self, waited_for: Sequence[Decision], running: Mapping[int, Running], turn: Turn) -> None:
        self._running, self._turn, self._snapshot = running, turn, turn.snapshot
        self._seconds = turn.snapshot.now - turn.snapshot.hook.time if waited_for else 0.0
        self._waited_for = counted(waited_for, "that earlier jobs left behind", turn.snapshot) if waited_for else ""
        self._path = records.busy_path(turn.snapshot.hook.job)

    def leave_for_first_step(self, unfinished: bool) -> None:
        """A Prolog has no way to the job's output, so it has the job's first step go on from here."""
        line = _wait_in_words(self._seconds, self._waited_for)
        if unfinished or line or self._other_holders():
            with contextlib.suppress(OSError):
                records.write_fields(self._path, say=line, seconds=self._seconds, waited_for=self._waited_for)

    def say(self) -> None:
        """If the Prolog left a note. The wait that is told is the Prolog's and the step's together."""
        try:
            note = records.read_fields(self._path)
            seconds, waited_for = float(note.get("seconds", 0)) + self._seconds, note.get("waited_for")
            wait = _wait_in_words(seconds, waited_for) if waited_for else note["say"]
        except (OSError, records.BadRecord, KeyError, ValueError):
            return
        if gpus.given_to_caller(self._snapshot) != frozenset():  # A step with no GPU leaves the note for one that has.
            records.remove(self._path)
            for line in filter(None, [wait, *self._other_holders()]):
                say_on_stderr(line)

    def _other_holders(self) -> list[str]:
        """A line for each of the job's GPUs that someone else holds, and is not about to give up."""
        snapshot, lines = self._snapshot, {}
        if snapshot.settings_of(snapshot.hook.job, snapshot.hook_step).mode == "audit":
            return []
        own = gpus.given_to_caller(snapshot) or frozenset()
        for holder in filter(self._is_staying, self._turn.decisions):
            process = holder.process
            whose = f"user {user_name(process.uid, snapshot) or process.uid}, {owner_name(holder.job, None)}"
            for gpu in self._not_given_to_it(holder) & own:
                named = label_of([gpu], snapshot.smi_numbers)
                lines[gpu] = f"{named} is already held by pid {process.pid} ({whose}). Tell the node's admin."
        return [lines[gpu] for gpu in sorted(lines)]

    def _is_staying(self, holder: Decision) -> bool:
        snapshot = self._snapshot
        if not holder.pins or holder.job == snapshot.hook.job or holder.reason in ("mps-server", "system"):
            return False
        is_leaving = holder.enforced and not snapshot.note(holder.process, KILL)
        return not is_leaving and (holder.job is not None or snapshot.is_a_person(holder.process.uid))

    def _not_given_to_it(self, holder: Decision) -> set[int]:
        given = gpus.given_to_job(holder.job, self._snapshot) if holder.job in self._running else frozenset()
        return set() if given is None else trespass.surely_on(holder, bool(given), self._snapshot) - given


def _wait_in_words(seconds: float, waited_for: str) -> str:
    return f"waited {seconds:.0f} s for {waited_for} to go." if waited_for and seconds > NOTICED_SECONDS else ""
