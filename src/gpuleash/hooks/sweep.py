"""The sweep that every hook and command runs: observe, decide, end, verify, report."""

from __future__ import annotations

import gc
import time

from gpuleash import rule
from gpuleash.hooks.attendant import Attendant, Result
from gpuleash.kill import custody
from gpuleash.kill.loop import Ending
from gpuleash.model import END, Snapshot, Verdict
from gpuleash.node import proc
from gpuleash.node.deadline import Caller
from gpuleash.report.log import Log
from gpuleash.rule.finished import Order
from gpuleash.scan.observer import Observer
from gpuleash.scan.survey import Survey

TURN_SECONDS = 50.0  # The deadline for one look and all that follows from it.
SPARE_SECONDS = 60.0  # A hook keeps its caller for at most GraceSeconds + KillWaitSeconds + this.
STALE_SECONDS = 0.5  # No signal rests on an older look, if getting ready for it is what took the time.


class Sweep:
    def __init__(self, observer: Observer, caller: Caller) -> None:
        moment = observer.known.moment
        self._caller, self._moment = caller, moment
        self.journal = Log(observer.known.settings, moment.node, moment.kind.name, moment.writes)
        self.survey = Survey(observer, self.journal.notice)
        self._ending = Ending(self.survey.claims)

    def run(self, first: Snapshot | None = None) -> Result:
        """`first` is a look that the observer has only just taken."""
        survey, ending = self.survey, self._ending
        gc.enable()
        with Attendant(survey, ending, self.journal, self._caller) as attendant:
            if self._moment.kind.watches_ranks:  # NVML may veto.
                survey.meter.first()
            snapshot = self.inquire(survey.look(first))
            while True:
                self._caller.allow(TURN_SECONDS)
                verdicts = self.decide(snapshot)
                owned = custody.take(verdicts, snapshot, survey.claims, self._caller.released)
                orders = ending.plan([v for v in verdicts if v.action != END or self._acts_on(v)], snapshot)
                attendant.note(verdicts, owned, snapshot)
                self._end(
                    [order for order in orders if order.verdict.owner in survey.claims.owned], snapshot, attendant
                )
                awaited = attendant.verify_and_report(orders, snapshot)
                if attendant.is_done(awaited, snapshot):
                    return attendant.finish(orders, snapshot)
                time.sleep(max(ending.pause(awaited, snapshot), 0))
                snapshot = survey.look()

    def inquire(self, snapshot: Snapshot) -> Snapshot:
        """The controller is asked here, once, or not at all."""
        observer, inquiry = self.survey.observer, self.survey.inquiry
        if not (self._moment.kind.strangers or self._moment.kind.after_sigkill):
            return snapshot
        jobs, uids = inquiry.questions(self.decide(snapshot), snapshot)
        if not (jobs or uids):
            return snapshot
        observer.known = inquiry.ask(jobs, uids, observer.known)
        return self.survey.look()

    def decide(self, snapshot: Snapshot) -> list[Verdict]:
        return [verdict for verdict in rule.decide(snapshot) if custody.concerns(verdict, self._moment)]

    def _acts_on(self, verdict: Verdict) -> bool:
        return custody.acts_on(verdict, self._moment)

    def _end(self, orders: list[Order], snapshot: Snapshot, attendant: Attendant) -> None:
        """Just before the signals, the settings and the records are read again. That reading can only spare."""
        due, began = self._ending.due(orders, snapshot), proc.now()
        if due:
            attendant.before_signals(due, snapshot)
            if proc.now() > began + STALE_SECONDS:
                return
            again = self.survey.again(snapshot)
            if (again.settings, again.records, again.live) != (snapshot.settings, snapshot.records, snapshot.live):
                confirmed = {verdict.process.key for verdict in self.decide(again) if self._acts_on(verdict)}
                due = [order for order in due if order.verdict.process.key in confirmed]
        attendant.after_signals(self._ending.signal(due, snapshot), snapshot)
