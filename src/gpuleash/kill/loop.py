"""Scan, decide, signal, sleep. The hooks, `reap`, `run`, `gpu-check` and the model test all run this one loop."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from gpuleash.kill import activity, rule
from gpuleash.kill.signal import Sender, last_check
from gpuleash.kill.timing import HANDLER_SECONDS, TERM_TO_KILL_SECONDS, Timing
from gpuleash.model import (
    CLAIMED,
    END,
    GRACE_BEGAN,
    IN_USE,
    KILL,
    NEVER,
    NO_LONGER_IN_USE,
    SEEN,
    TERM,
    WORKED,
    Decision,
    Key,
    Occasion,
    Request,
    Signal,
    Snapshot,
    Turn,
)
from gpuleash.node import proc
from gpuleash.node.history import History

STALE_SECONDS = 0.5  # If getting ready for a signal takes longer, there is another scan first.
SHORTEST_PAUSE = 0.01  # Just after a signal.
USUAL_PAUSE = 0.2
NO_GPU_KILL_WAIT_SECONDS = 2.0
# After the grace and KillWaitSeconds, a launcher and then its ranks may still have their time to act on SIGTERM.
HOPELESS_SECONDS = 2 * HANDLER_SECONDS + 10.0


class Caller:
    """What runs the loop. It says what is on the node, and when to stop. It has no say in what gets a signal."""

    in_background = False  # It then takes on no other job's leftovers, so that it comes to an end.

    def scan(self) -> Snapshot:
        raise NotImplementedError

    def with_gpu_memory(self, snapshot: Snapshot, decisions: Sequence[Decision]) -> Snapshot:
        """Returns the same snapshot, or one that also has NVML's word, if these decisions show that it is needed."""
        return snapshot

    def reread(self, snapshot: Snapshot) -> Snapshot:
        """Returns the same processes, with their clients, the settings and the records as they are now."""
        return snapshot

    def take_note(self, turn: Turn) -> None:
        """Leave what another sweep needs to count these leftovers, should this one be killed after its signals."""

    def before_signals(self, turn: Turn) -> None:
        """Describe what is about to die. This may be slow, as the last check is yet to come."""

    def announce(self, due: Sequence[Signal], turn: Turn) -> None:
        """The signals have passed the last check. This must not block."""

    def after_signals(self, turn: Turn) -> float | None:
        """Returns the longest that the loop may sleep, or None to end it."""
        raise NotImplementedError


class Loop:
    """`clock` and `send` are for a node that is only a model."""

    def __init__(
        self,
        caller: Caller,
        history: History,
        clock: Callable[[], float] = proc.now,
        send: Callable[..., bool] | None = None,
    ) -> None:
        self._caller, self._history, self._clock = caller, history, clock
        self._watch, self._timing, self._sender = activity.Watch(), Timing(), Sender(history, send)
        self._last_signal_at = 0.0
        self._was_stale = False
        self._seen_without_nvml: set[Key] = set()

    @property
    def refused(self) -> set[Key]:
        """The processes that the kernel would not let it signal."""
        return self._sender.refused

    def run(self) -> None:
        while (pause := self.turn()) is not None:
            time.sleep(pause)

    def turn(self) -> float | None:
        """Returns the seconds until the next turn, or None after the last."""
        snapshot, decisions = self._decide(self._watch.add_to(self._caller.scan()))
        owned = self._take_on(decisions, snapshot)
        planned = [
            each for each in self._timing.plan(decisions, snapshot) if _concerns(each.leftover, snapshot.occasion)
        ]
        turn = Turn(
            snapshot=snapshot,
            decisions=tuple(each for each in decisions if _concerns(each, snapshot.occasion)),
            owned=tuple(owned),
            planned=tuple(planned),
            due=tuple(self._due(planned, snapshot)),
        )
        turn = self._with_outlook(self._signal(turn))
        longest = self._caller.after_signals(turn)
        return None if longest is None else self._pause(turn, longest)

    def _decide(self, scanned: Snapshot) -> tuple[Snapshot, list[Decision]]:
        if scanned.memory:
            self._forget_what_was_only_guessed()
        scanned = scanned.but(history=dict(self._history.notes))
        decisions = rule.decide(scanned)
        snapshot = self._caller.with_gpu_memory(scanned, decisions)
        return snapshot, decisions if snapshot is scanned else rule.decide(snapshot)

    def _forget_what_was_only_guessed(self) -> None:
        """Until NVML answered, a step's monitor passed for a leftover. Judge it afresh, unless it had SIGTERM."""
        while self._seen_without_nvml:
            if not self._history.get(key := self._seen_without_nvml.pop(), TERM):
                self._history.drop(key, SEEN)

    def _take_on(self, decisions: list[Decision], snapshot: Snapshot) -> list[Decision]:
        """Returns the leftovers that this sweep has the lock for, once it has noted what this scan found.

        One sweep has an owner's lock, and it alone signals, logs and counts that owner's leftovers.
        """
        occasion, leftovers = snapshot.occasion, []
        for decision in decisions:
            if not occasion.only_looks and _concerns(decision, occasion):
                self._note(decision, snapshot)
                leftovers += [decision] if decision.action == END else []
        self._lock(leftovers, occasion.job)
        return [each for each in leftovers if each.owner_id in self._history.locked]

    def _lock(self, leftovers: list[Decision], own_job: int | None) -> None:
        for owner_id in {each.owner_id for each in leftovers if each.job == own_job or not self._caller.in_background}:
            self._history.lock(owner_id)

    def _note(self, decision: Decision, snapshot: Snapshot) -> None:
        """For the sweeps that come later, or take over."""
        history, process, is_in_use = self._history, decision.process, bool(decision.use)
        if is_in_use or decision.action == END:
            self._note_seen(decision, snapshot)
        if is_in_use:
            history.add(process.key, IN_USE)
            history.drop(process.key, NO_LONGER_IN_USE)
            history.drop(process.key, CLAIMED)
        elif decision.action == END:
            self._note_start_of_grace(decision)
        if (decision.action == END or decision.is_dead_ranks_worker) and activity.has_worked(process, snapshot):
            history.add(process.key, WORKED)

    def _note_seen(self, leftover: Decision, snapshot: Snapshot) -> None:
        is_first = self._history.add(leftover.process.key, SEEN, leftover.job, leftover.known_pins)
        if is_first and snapshot.memory is None and snapshot.occasion.has_just_ended(leftover.process):
            self._seen_without_nvml.add(leftover.process.key)

    def _note_start_of_grace(self, leftover: Decision) -> None:
        history, key = self._history, leftover.process.key
        if history.get(key, IN_USE):
            history.add(key, NO_LONGER_IN_USE)
        if leftover.claimed_by:
            history.add(key, CLAIMED, leftover.claimed_by)
        if leftover.may_have_had_request and 0 < leftover.since < NEVER:
            history.add(key, GRACE_BEGAN, time=leftover.since)

    def _due(self, planned: list[Signal], snapshot: Snapshot) -> list[Signal]:
        """Returns the signals to send now, in order.

        Parents come before their children, and otherwise the newest first.
        """

        def order(signal: Signal) -> tuple[int, float]:
            return len(snapshot.ancestors(signal.leftover.process)), -signal.leftover.process.started

        return sorted(
            (each for each in planned if each.due <= snapshot.now and self._can_signal(each.leftover)), key=order
        )

    def _can_signal(self, leftover: Decision) -> bool:
        key = leftover.process.key
        return leftover.owner_id in self._history.locked and not (key in self.refused or self._history.get(key, KILL))

    def _signal(self, turn: Turn) -> Turn:
        """Returns the turn, once its signals have been sent.

        All that can be slow comes before the last check. It can put a signal off by one turn, and no more.
        """
        snapshot, due, was_stale = turn.snapshot, list(turn.due), self._was_stale
        self._caller.take_note(turn)
        if not was_stale:
            self._caller.before_signals(turn)
        self._sender.prepare(due)
        self._was_stale = bool(due) and not was_stale and self._clock() > snapshot.now + STALE_SECONDS
        if self._was_stale:
            due = []
        if due:
            self._last_signal_at = snapshot.now
            due = last_check(due, snapshot, self._caller.reread(snapshot))
            self._caller.announce(due, turn)
        sent = self._sender.send_all(due, snapshot)
        notices, self._sender.notices = self._sender.notices, []
        return turn.but(put_off=self._was_stale, sent=tuple(sent), notices=tuple(notices))

    def _with_outlook(self, turn: Turn) -> Turn:
        now = turn.snapshot.now
        survivors = tuple(each.leftover for each in turn.planned if self._has_outlived_sigkill(each.leftover, now))
        return turn.but(
            survivors=survivors, awaited=tuple(each for each in turn.planned if self._may_yet_go(each.leftover, now))
        )

    def _has_outlived_sigkill(self, leftover: Decision, now: float) -> bool:
        """Returns whether it has outlived SIGKILL by KillWaitSeconds.

        A driver can take long to free a large context.
        """
        sigkill, wait = self._history.get(leftover.process.key, KILL), leftover.settings.kill_wait_seconds
        if not (leftover.devices or leftover.process.unseen or leftover.process.exiting):
            wait = min(wait, NO_GPU_KILL_WAIT_SECONDS)
        return sigkill is not None and now >= sigkill.time + max(wait, TERM_TO_KILL_SECONDS)

    def _may_yet_go(self, leftover: Decision, now: float) -> bool:
        hopeless_at = self._timing.overdue_since(leftover) + leftover.settings.kill_wait_seconds + HOPELESS_SECONDS
        return not (
            now > hopeless_at or leftover.process.key in self.refused or self._has_outlived_sigkill(leftover, now)
        )

    def _pause(self, turn: Turn, longest: float) -> float:
        """Returns the seconds until the next scan.

        Scans come fast after a signal, and ever more slowly from then on.
        """
        snapshot = turn.snapshot
        # Only speed catches a process that keeps changing its pid.
        if self._was_stale or (self._timing.has_seen_a_grace_end and not snapshot.settled):
            return 0.0
        until_due = [each.due - snapshot.now for each in turn.awaited if each.due > snapshot.now]
        since_news = snapshot.now - max(self._last_signal_at, snapshot.occasion.time)
        pause = min([since_news / 8, *until_due, *([USUAL_PAUSE] if any(map(is_coming, turn.awaited)) else [])])
        return min(max(pause, SHORTEST_PAUSE), longest)


def _concerns(decision: Decision, occasion: Occasion) -> bool:
    """Returns whether this hook or command attends to the process at all."""
    if decision.settings.mode == "off":
        return False
    if decision.action == END and not (decision.asked_for or _is_within_its_aim(decision, occasion.request)):
        return False
    if occasion.only_step is not None:
        return decision.step is not None and decision.step.id == occasion.only_step
    return occasion.only_job in (None, decision.job) or decision.asked_for


def _is_within_its_aim(leftover: Decision, request: Request | None) -> bool:
    """Returns False for a leftover that `reap --orphans` passes over, because it was given pids or other GPUs."""
    return request is None or (not request.pids and request.is_about_the_gpus_of(leftover))


def is_coming(signal: Signal) -> bool:
    """Returns False for the signal of a leftover that may stay for as long as nobody needs its GPU."""
    return min(signal.due, signal.leftover.since) < NEVER
