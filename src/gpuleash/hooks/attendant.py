"""All that a sweep does besides deciding and signalling: it verifies, reports, drains, and lets its caller go."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from gpuleash.hooks import table as moments
from gpuleash.kill import custody, tidy
from gpuleash.kill.loop import Ending, Sent
from gpuleash.model import END, KILL, TERM, Key, Snapshot, Verdict
from gpuleash.node import mps, proc, records
from gpuleash.node.claims import LOGGED
from gpuleash.node.deadline import Caller
from gpuleash.node.meter import may_pin
from gpuleash.node.tab import Tab
from gpuleash.report import release as verify
from gpuleash.report import stock
from gpuleash.report.describe import Entry
from gpuleash.report.events import Events
from gpuleash.report.ledger import Ledger
from gpuleash.report.log import Event, Log
from gpuleash.report.teller import Teller
from gpuleash.rule import waits
from gpuleash.rule.finished import IDLE_SECONDS, Order
from gpuleash.scan.survey import Survey

REFUSE_JOB = 3  # The one exit code that the Prolog passes on to Slurm.
HEALTH_NVML_SECONDS = 4.0


class Result(NamedTuple):
    entries: list[Entry]  # The verdicts, for a sweep that a person runs.
    events: list[Event]
    left: int  # Processes that it should have ended, and are still there.


class Attendant(contextlib.AbstractContextManager["Attendant"]):
    def __init__(self, survey: Survey, ending: Ending, journal: Log, caller: Caller) -> None:
        self._survey, self._ending, self._journal, self._caller = survey, ending, journal, caller
        self._claims, self._meter, self._moment = survey.claims, survey.meter, survey.observer.known.moment
        self._verifier = verify.Verifier(self._meter, Tab(self._moment.writes), journal.notice)
        self._events = Events(self._claims, journal, keep=self._moment.kind.waits_for == moments.EVERYTHING)
        self._ledger = Ledger(self._claims, journal, self._moment)
        self._teller = Teller(self._claims, self._moment)
        self._first: tuple[list[Verdict], Snapshot] | None = None  # What `health` found.
        self._verdicts: list[Verdict] = []
        self._holders: list[Verdict] = []  # The condemned that this sweep owns.
        self._waited_for: dict[Key, Verdict] = {}
        self._told_mps: set[Key] = set()
        self._survivors: set[Key] = set()
        self._gone_at: dict[Key, float] = {}
        self._code = 0

    def __exit__(self, *error: object) -> None:
        self._meter.close()
        self._journal.publish()

    def note(self, verdicts: list[Verdict], owned: list[Verdict], snapshot: Snapshot) -> None:
        """Cheap, so that the first signal is not held up."""
        self._verdicts = verdicts
        if self._moment.kind.resumes and not self._first:
            self._first = verdicts, snapshot
        self._holders = [verdict for verdict in owned if verdict.stake]
        self._survey.observer.live_jobs_sought = {verdict.job for verdict in verdicts if verdict.action == END}
        if self._holders or any(v.action == END and v.process.devices for v in verdicts if self._may_wait):
            self._meter.open()
        if self._moment.kind.ends:
            self._events.note(verdicts, self._ledger.note(owned, snapshot))
        self._note_memory()

    @property
    def _may_wait(self) -> bool:
        return not self._caller.released and self._moment.kind.waits_for not in (moments.NOTHING, moments.EVERYTHING)

    def _note_memory(self) -> None:
        for owner in {verdict.owner for verdict in self._holders} if self._meter.latest else ():
            self._verifier.note_before(owner, [v.process for v in self._holders if v.owner == owner])

    def before_signals(self, due: Sequence[Order], snapshot: Snapshot) -> None:
        """A dead process has no command line, and its step may end, and close its stderr, as soon as it does."""
        if any(order.signal == TERM or order.verdict.had_term for order in due):
            self._events.write(snapshot)
        if self._holders:
            self._meter.first()
            self._note_memory()
        self._teller.of_ending([order.verdict for order in due], self._verdicts, snapshot)
        # A client can no longer save once its daemon has been told, so that waits for a signal that it cannot handle.
        doomed = (o.verdict.process for o in due if o.signal == KILL or not o.verdict.process.handles_term)
        clients = {p.pid: p.uid for p in doomed if p.devices and p.key not in self._told_mps}
        self._told_mps.update(order.verdict.process.key for order in due if order.verdict.process.pid in clients)
        for message in mps.terminate_clients(clients):
            self._journal.record("mps", message)

    def after_signals(self, sent: Sent, snapshot: Snapshot) -> None:
        self._events.write(snapshot)
        self._events.signalled(sent, snapshot)

    def verify_and_report(self, orders: Sequence[Order], snapshot: Snapshot) -> list[Order]:
        """Returns the orders that the sweep has yet to see through."""
        hopeful = self._ending.worth_waiting_for(orders, snapshot.now)
        self._deal_with_survivors(
            [o.verdict for o in orders if self._ending.outlived_kill(o.verdict, snapshot.now)], snapshot
        )
        in_the_way = [order for order in hopeful if waits.is_in_the_way(order, snapshot)]
        pinning = {order.verdict.owner for order in hopeful if waits.pins(order.verdict, snapshot)}
        if snapshot.settled:
            self._count(snapshot, but=pinning)
        if not self._caller.released and self._moment.kind.waits_for != moments.EVERYTHING:
            self._hold_or_release([order.verdict for order in in_the_way], hopeful, snapshot)
        # Whoever may drain stays to see whether its job's holders outlive SIGKILL.
        moment = self._moment
        watched = (o for o in hopeful if moment.kind.drains and o.verdict.stake and o.verdict.job == moment.job)
        passed = {o.verdict.process.key for o in hopeful if custody.can_pass_by(o.verdict, snapshot, self._claims)}
        passed -= {order.verdict.process.key for order in (*in_the_way, *watched)}
        return [order for order in hopeful if order.verdict.process.key not in passed]

    def _count(self, snapshot: Snapshot, but: set[int], last: bool = False) -> None:
        def releases(owner: int, gone: bool) -> list[verify.Release]:
            others = [verdict.process.devices for verdict in self._verdicts if verdict.owner != owner]
            for kind in LOGGED.values():  # Other sweeps' leaks.
                others += [claim.devices for claim in self._claims.living(kind).values() if claim.owner != owner]
            attributable = proc.has_host_pids() or not snapshot.live  # In a container, NVML lists the host's pids.

            def is_alone(gpu: int) -> bool:
                return attributable and not any(may_pin(devices, gpu) for devices in others)

            seconds = HEALTH_NVML_SECONDS if self._moment.kind.resumes else verify.RELEASE_SECONDS
            return self._verifier.releases(owner, seconds if gone else None, is_alone)

        if any(not custody.acts_on(verdict, self._moment) for verdict in self._holders):
            self._meter.first()
            self._note_memory()
        if self._moment.kind.ends:
            self._ledger.count(snapshot, releases, but, last)

    def _hold_or_release(self, in_the_way: list[Verdict], orders: Sequence[Order], snapshot: Snapshot) -> None:
        """The caller also waits while another sweep confirms that the memory of what it waited for is back."""
        moment = self._moment
        self._waited_for.update({v.process.key: v for v in in_the_way if v.stake})
        present = {verdict.process.key for verdict in self._verdicts}
        gone = [key for key in self._waited_for if key not in present and self._claims.get(key, LOGGED[True])]
        unconfirmed = [
            k for k in gone if snapshot.now < self._gone_at.setdefault(k, snapshot.now) + verify.RELEASE_SECONDS
        ]
        over = self._ending.is_over(in_the_way, snapshot)  # Asked at each look: it times from the last that found any.
        slipping = moment.kind.waits_for != moments.NOTHING and not over
        waiting = bool(in_the_way or unconfirmed or slipping or self._teller.is_waiting(self._verdicts, snapshot))
        if waiting and snapshot.now < waits.latest_release(snapshot):
            return self._teller.of_waiting(in_the_way, snapshot)
        if moment.kind.opens_job:
            self._teller.leave_note(bool(in_the_way), list(self._waited_for.values()), self._verdicts, snapshot)
        self._teller.at_release(orders, self._verdicts, snapshot)
        self._events.waited(list(self._waited_for.values()), snapshot)
        self._journal.publish()
        self._tidy(snapshot)
        self._caller.release(self._code)

    def _deal_with_survivors(self, survivors: list[Verdict], snapshot: Snapshot) -> None:
        if self._survivors.issuperset(verdict.process.key for verdict in survivors):
            return
        from gpuleash.kill import drain

        self._survivors.update(verdict.process.key for verdict in survivors)
        self._events.survivors(survivors)
        proven, moment = drain.grounds(survivors) if self._moment.kind.drains else [], self._moment
        for node in {_node_of(verdict, moment.node) for verdict in proven}:
            theirs = [verdict for verdict in proven if _node_of(verdict, moment.node) == node]
            drain.drain(theirs, node, self._survey.inquiry.controller, self._journal)
        if moment.kind.opens_job and moment.gpus and any(waits.is_on_its_gpus(v.stake, None, snapshot) for v in proven):
            self._code = REFUSE_JOB

    def is_done(self, awaited: Sequence[Order], snapshot: Snapshot) -> bool:
        kind, age = self._moment.kind, snapshot.now - self._moment.time
        if age > kind.seconds or not (self._caller.released or kind.waits_for == moments.EVERYTHING):
            return age > kind.seconds
        # A dead rank's worker takes a while to show what it is, and one that only draws a warning may yet finish.
        undecided = kind.watches_ranks and any(verdict.reason == "dead-rank-worker" for verdict in self._verdicts)
        if self._is_used_within_its_job(snapshot):
            return False
        if (undecided and age < 2 * IDLE_SECONDS) or self._teller.warn(self._verdicts, snapshot):
            return False
        return self._ending.is_over(awaited, snapshot)

    def _is_used_within_its_job(self, snapshot: Snapshot) -> bool:
        """When the step or task that uses it ends, no hook may start. So this sweep goes on looking."""
        step = snapshot.records.steps.get(self._moment.step or 0)
        if self._moment.kind.seeks != moments.ITS_STEP or not step or snapshot.job_end(step) is not None:
            return False
        return any(verdict.reason == "has-client" and verdict.jobs == (step.job,) for verdict in self._verdicts)

    def finish(self, orders: Sequence[Order], snapshot: Snapshot) -> Result:
        self._count(snapshot, but=set(), last=True)
        observer, kind = self._survey.observer, self._moment.kind
        stock.say_what_was_missed(snapshot, observer.scan, self._ending.refused, self._journal)
        if self._first:
            survivors = [verdict for verdict in self._verdicts if verdict.process.key in self._survivors]
            gpus = [] if self._waited_for or self._ledger.outcomes else self._meter.read(HEALTH_NVML_SECONDS)
            stock.take(*self._first, survivors, observer.scan.denied, gpus, self._claims, self._journal)
            if snapshot.settings.mode == "enforce" and snapshot.settings.drain and not self._moment.dry_run:
                from gpuleash.kill import drain

                drain.resume(snapshot, self._survey.inquiry.controller, self._journal)
        self._meter.close()
        self._journal.publish()
        self._tidy(snapshot)
        if kind.strangers and self._moment.writes:
            records.remove_drafts()
        entries = self._events.entries
        outcomes = self._ledger.outcomes_of({key: e["job"] for key, e in entries.items() if e["action"] == END})
        for key, entry in entries.items():
            entry["outcome"] = outcomes.get(key)
        return Result(list(entries.values()), self._journal.events, len(orders))

    def _tidy(self, snapshot: Snapshot) -> None:
        observer = self._survey.observer
        pending = (v for v in self._verdicts if custody.acts_on(v, self._moment) or v.reason in custody.IN_USE)
        complete = snapshot.settled and not observer.scan.denied and not snapshot.settings.is_off
        tidy.tidy(snapshot, observer.sought, complete, {verdict.step.id for verdict in pending if verdict.step})


def _node_of(verdict: Verdict, default: str) -> str:
    """Several slurmds can share one machine."""
    return verdict.step.node if verdict.step and verdict.step.node else default
