"""All that a sweep reports. It is told of each turn of the loop, has no say in any, and waits for nothing for long."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from gpuleash.model import END, TERM, Decision, Hook, Key, Running, Turn
from gpuleash.node.gpu_memory import Readings
from gpuleash.node.history import LOGGED, History
from gpuleash.report import health
from gpuleash.report.accounting.leaks import Accounting
from gpuleash.report.accounting.release import RELEASE_SECONDS
from gpuleash.report.describe import Entry
from gpuleash.report.events import Events
from gpuleash.report.greeting import Greeting
from gpuleash.report.job_output import JobOutput
from gpuleash.report.log import Log


class Reporter:
    """With `keeps_entries`, the decisions are also kept for a person who ran the sweep."""

    def __init__(self, hook: Hook, history: History, nvml: Readings, log: Log, keeps_entries: bool) -> None:
        self._hook, self._history, self._nvml, self._log = hook, history, nvml, log
        self.events = Events(history, log, keeps_entries)
        self.job_output = JobOutput(history, hook)
        self._accounting = Accounting(history, nvml, log, hook)
        self._unlogged: set[Key] | None = None  # This turn's new leftovers, until its decisions are described.
        self._gone_at: dict[Key, float] = {}

    def take_note(self, turn: Turn) -> None:
        if self._hook.ends:
            self._unlogged = self._accounting.note(turn)

    def before_signals(self, turn: Turn) -> None:
        """A dead process has no command line, and holds no memory."""
        self._describe(turn)
        if any(each.kind == TERM for each in turn.due):
            self.events.write(turn.snapshot)
            self._accounting.log_ahead(turn)

    def _describe(self, turn: Turn) -> None:
        if self._unlogged is not None:
            self.events.note(turn.decisions, self._unlogged)
            self._unlogged = None

    def after_signals(self, turn: Turn, pinning: Collection[int]) -> None:
        """`pinning` are the owners whose leftovers still pin memory, and are about to go."""
        self.job_output.of_signals(turn)
        self._accounting.note_signals(turn)
        self._describe(turn)
        self.events.write(turn.snapshot)
        self.events.signalled(turn)
        if self._hook.ends and turn.snapshot.settled:
            self._accounting.count(turn, but=pinning, last=False)

    def holds_up_the_caller(self, waited_for: Collection[Key], turn: Turn) -> bool:
        """Returns whether there is yet a line to write, or memory to confirm as free, whichever sweep is to do that."""
        now, present = turn.snapshot.now, {each.process.key for each in turn.decisions}
        uncounted = [key for key in waited_for if key not in present and self._history.get(key, LOGGED[True])]
        unconfirmed = [key for key in uncounted if now < self._gone_at.setdefault(key, now) + RELEASE_SECONDS + 1]
        return bool(unconfirmed) or self.job_output.holds_up_the_caller(turn)

    def at_release(
        self, unfinished: bool, waited_for: Sequence[Decision], running: Mapping[int, Running], turn: Turn
    ) -> None:
        """The hook's caller is about to go on. `unfinished` is whether a leftover is still in its way."""
        greeting = Greeting(waited_for, running, turn)
        if self._hook.opens_job:
            greeting.leave_for_first_step(unfinished)
        elif self._hook.precedes_work:
            greeting.say()
        self.job_output.at_release(turn)
        self.events.waited(waited_for, turn.snapshot)
        self._log.publish()

    def is_busy(self, turn: Turn) -> bool:
        return self.job_output.is_busy(turn) or self._accounting.awaits_memory

    def finish(self, turn: Turn) -> None:
        if self._hook.ends:
            self._accounting.count(turn, but=(), last=True)
        self.job_output.finish(turn)

    def of_health(self, first: Turn, last: Turn, running: Mapping[int, Running], denied: int) -> None:
        health.log_trespasses(first, running, self._history, self._log)
        health.set_gauges(first, last, running, denied, self._log)
        if not self._accounting.outcomes:
            health.say_what_nvml_shows(self._nvml.read(health.NVML_SECONDS), first.snapshot, self._log)

    def entries(self) -> list[Entry]:
        """The decisions that were kept, each with what has become of the process."""
        entries = self.events.entries
        outcomes = self._accounting.outcomes_of([key for key, each in entries.items() if each["action"] == END])
        return [entry | {"outcome": outcomes.get(key)} for key, entry in entries.items()]
