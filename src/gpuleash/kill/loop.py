"""The loop: at each look, send the signals that the rule says are due. It knows nothing of Slurm."""

from __future__ import annotations

import signal
from collections.abc import Callable, Sequence

from gpuleash.kill.signal import send
from gpuleash.model import END, KILL, RELAYED, TERM, WORKED, Key, Snapshot, Verdict
from gpuleash.node.claims import Claims
from gpuleash.rule import finished
from gpuleash.rule.finished import MOMENT_SECONDS, Order

POLL_SECONDS = 0.01  # Just after a signal.
SLOW_POLL_SECONDS = 0.2
IDLE_POLL_SECONDS = 1.0  # While it only waits for a client to go.
UNSETTLED_SECONDS = 3.0  # How long to keep looking for something that may have slipped past.
GPULESS_KILL_WAIT_SECONDS = 2.0
SPARE_SECONDS = 10.0  # After the grace and KillWaitSeconds, nothing more can be done.

Sent = dict[signal.Signals, list[Verdict]]


class Ending:
    """Call `plan` and then `signal` for each look, until `is_over`."""

    def __init__(self, claims: Claims, send: Callable[..., bool] = send) -> None:
        self._claims, self._send = claims, send
        self._clocks = finished.Clocks()
        self._last_needed: float | None = None
        self._last_sent = 0.0
        self.refused: set[Key] = set()  # What the kernel would not let us signal.

    def plan(self, verdicts: list[Verdict], snapshot: Snapshot) -> list[Order]:
        self._clocks = self._clocks.after(verdicts, snapshot)
        for verdict in verdicts:  # For a sweep that takes over.
            watched = verdict.action == END or verdict.reason == "dead-rank-worker"
            if watched and finished.has_worked(snapshot.traces[verdict.process.key]):
                self._claims.take(verdict.process.key, WORKED)
        return finished.plan(verdicts, snapshot, self._clocks)

    def due(self, orders: Sequence[Order], snapshot: Snapshot) -> list[Order]:
        """Parents come before their children, and otherwise the newest first."""
        due = [order for order in orders if order.due <= snapshot.now and order.verdict.process.key not in self.refused]
        due = [order for order in due if not self._claims.get(order.verdict.process.key, KILL)]
        return sorted(due, key=lambda o: (len(snapshot.ancestors(o.verdict.process)), -o.verdict.process.started))

    def signal(self, due: Sequence[Order], snapshot: Snapshot) -> Sent:
        sent: Sent = {}
        for order in due:
            verdict, key = order.verdict, order.verdict.process.key
            try:
                # The claim comes first: a second SIGTERM makes many programs abandon their checkpoint.
                if order.signal == TERM and self._claim(verdict, TERM):
                    if self._send(*key, signal.SIGTERM, signal.SIGCONT):  # A stopped process has to be woken.
                        sent.setdefault(signal.SIGTERM, []).append(verdict)
                elif order.signal == KILL and self._send(*key, signal.SIGKILL):
                    self._claim(verdict, TERM)
                    self._claim(verdict, KILL)
                    sent.setdefault(signal.SIGKILL, []).append(verdict)
            except PermissionError:
                self.refused.add(key)
        self._last_sent = snapshot.now if due else self._last_sent  # One that had just gone may have left a child.
        for process in snapshot.suspects.values():
            terms = (self._claims.get(above.key, TERM) for above in snapshot.ancestors(process))
            if term := next(filter(None, terms), None):
                self._claims.take(process.key, RELAYED, term.job, time=term.time)
        return sent

    def outlived_kill(self, verdict: Verdict, now: float) -> bool:
        claim, wait = self._claims.get(verdict.process.key, KILL), verdict.settings.kill_wait_seconds
        wait = wait if verdict.stake else min(wait, GPULESS_KILL_WAIT_SECONDS)
        return claim is not None and now >= claim.time + max(wait, MOMENT_SECONDS)

    def worth_waiting_for(self, orders: Sequence[Order], now: float) -> list[Order]:
        def may_yet_go(order: Order) -> bool:
            verdict = order.verdict
            limit = self._clocks.closed.get((verdict.owner, order.grace_ends), now) + verdict.settings.kill_wait_seconds
            hopeless = verdict.process.key in self.refused or now > limit + SPARE_SECONDS
            return not (hopeless or self.outlived_kill(verdict, now))

        return list(filter(may_yet_go, orders))

    def is_over(self, awaited: Sequence[object], snapshot: Snapshot) -> bool:
        if awaited or self._last_needed is None:
            self._last_needed = snapshot.now
        return not awaited and (snapshot.settled or snapshot.now > self._last_needed + UNSETTLED_SECONDS)

    def pause(self, awaited: Sequence[Order], snapshot: Snapshot) -> float:
        """Seconds until the next look. Only speed catches a process that keeps changing its pid."""
        now = snapshot.now
        if not snapshot.settled and any(now > closed for closed in self._clocks.closed.values()):
            return 0.0
        if not (awaited or snapshot.settled) and now < (self._last_needed or now) + UNSETTLED_SECONDS:
            return POLL_SECONDS
        if not awaited and now > snapshot.moment.time + SPARE_SECONDS:
            return IDLE_POLL_SECONDS
        soonest = min((order.due - now for order in awaited if order.due > now), default=SLOW_POLL_SECONDS)
        since_news = now - max(self._last_sent, snapshot.moment.time)
        return max(POLL_SECONDS, min(soonest, since_news / 8, SLOW_POLL_SECONDS))

    def _claim(self, verdict: Verdict, kind: str) -> bool:
        return self._claims.take(verdict.process.key, kind, verdict.job, verdict.stake)
