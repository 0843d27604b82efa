"""3. Has it finished? Idle is not finished: only what is known to be useless is hurried.

The sweep and `gpuleash run` share this.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from gpuleash.model import (
    DESCENT,
    END,
    KILL,
    LONG_AGO,
    NEVER,
    PROTECTED,
    RELAYED,
    SEEN,
    TERM,
    WORKED,
    Frozen,
    Process,
    Snapshot,
    Trace,
    Verdict,
)

DEAD_END_SECONDS = 0.25
SERVER_SECONDS = 3.0  # Of only polling, for a server that nobody uses.
IDLE_SECONDS = 5.0
MOMENT_SECONDS = 1.0  # The least time from SIGTERM to SIGKILL.
AFTER_HOLDERS_SECONDS = 3.0  # A log filter or torch_shm_manager can finish only once the GPU holders have gone.
WORK_CPU_SECONDS = 0.25  # Less is only waking up.

Family = list[Verdict]


class Order(Frozen):
    """The next signal for a condemned process, as things stand."""

    verdict: Verdict
    signal: str  # TERM or KILL.
    due: float
    grace_ends: float


class Clocks(Frozen):
    """The times that belong to no one process. Otherwise one that keeps changing its pid would never run out."""

    first_seen: Mapping[int, float] = {}  # By owner.
    holders_seen: Mapping[int | None, float] = {}  # By job.
    closed: Mapping[tuple[int, float], float] = {}  # By owner and end of grace: the first look after it.

    def after(self, verdicts: Iterable[Verdict], snapshot: Snapshot) -> Clocks:
        first_seen, holders_seen, closed = dict(self.first_seen), dict(self.holders_seen), dict(self.closed)
        for verdict in (verdict for verdict in verdicts if verdict.action == END):
            seen = snapshot.claim(verdict.process, SEEN)
            first_seen.setdefault(verdict.owner, seen.time if seen else snapshot.now)
            if verdict.stake and not snapshot.claim(verdict.process, KILL):
                holders_seen[verdict.job] = snapshot.now
            if snapshot.now >= (end := _grace_ends(verdict, first_seen)):
                closed.setdefault((verdict.owner, end), snapshot.now)
        return Clocks(first_seen=first_seen, holders_seen=holders_seen, closed=closed)


def _grace_ends(verdict: Verdict, first_seen: Mapping[int, float]) -> float:
    return (first_seen[verdict.owner] if verdict.since is None else verdict.since) + verdict.settings.grace_seconds


def plan(verdicts: list[Verdict], snapshot: Snapshot, clocks: Clocks) -> list[Order]:
    condemned = {verdict.process.pid: verdict.process for verdict in verdicts if verdict.action == END}
    terms = (snapshot.claim(process, TERM) for process in condemned.values())
    last_term = max((term.time for term in terms if term), default=LONG_AGO)
    orders = []
    for trees in _families(verdicts, snapshot) if condemned else ():
        family = _Family([verdict for tree in trees for verdict in tree], snapshot)
        for tree in trees:
            dead_end = family.dead_end_at(tree)
            for verdict in (verdict for verdict in tree if verdict.action == END):
                end = _grace_ends(verdict, clocks.first_seen)
                closed = clocks.closed.get((verdict.owner, end), NEVER)
                if term := snapshot.claim(verdict.process, TERM):
                    signal, due = KILL, max(end, term.time + MOMENT_SECONDS)
                elif verdict.process.started > closed:  # Born after its family's time was up.
                    signal, due = KILL, max(closed, last_term) + MOMENT_SECONDS
                elif dead_end < min(end, snapshot.now + IDLE_SECONDS):
                    signal, due = TERM, dead_end
                else:
                    signal, due = _first_signal(verdict, family, end, condemned, snapshot, clocks)
                orders.append(Order(verdict=verdict, signal=signal, due=due, grace_ends=end))
    return orders


def _first_signal(
    verdict: Verdict, family: _Family, end: float, condemned: Mapping[int, Process], snapshot: Snapshot, clocks: Clocks
) -> tuple[str, float]:
    """One request to stop per process, counting Slurm's and the one that a launcher passes on."""
    process, trace = verdict.process, snapshot.traces[verdict.process.key]
    above = [p for p in snapshot.ancestors(process) if p.pid in condemned]
    due = LONG_AGO if verdict.hurry else min(end, family.ripe_at)
    if not (verdict.stake or verdict.hurry or family.is_forgotten_server):
        wait = min(AFTER_HOLDERS_SECONDS, verdict.settings.grace_seconds)
        due = max(due, clocks.holders_seen.get(verdict.job, LONG_AGO) + wait)
    if verdict.had_term:
        return KILL, max(due, end)
    if relayed := snapshot.claim(process, RELAYED):
        # While the launcher lives it may yet pass the signal on. Once it has gone, one that slept through it had none.
        woken = trace.active > relayed.time
        was_idle = process.started < relayed.time < end and not (verdict.hurry or family.is_forgotten_server)
        if woken and trace.stirred and was_idle:
            return KILL, max(end, relayed.time + MOMENT_SECONDS)
        pending = woken or any(snapshot.claim(p, TERM) for p in above)
        return TERM, max(end, relayed.time + MOMENT_SECONDS) if pending else max(due, relayed.time + DEAD_END_SECONDS)
    if any(p.handles_term or snapshot.claim(p, TERM) for p in above):  # The top of a family comes first.
        return TERM, max(end, snapshot.now) + MOMENT_SECONDS
    return TERM, due


def has_worked(trace: Trace) -> bool:
    return trace.latest.written > trace.first.written or trace.latest.cpu > trace.first.cpu + WORK_CPU_SECONDS


class _Family:
    """Processes that are one piece of work. An idle worker must not be ended under a trainer that is saving."""

    def __init__(self, members: Family, snapshot: Snapshot) -> None:
        self._snapshot, self._processes = snapshot, [verdict.process for verdict in members]
        traces = [snapshot.traces[process.key] for process in self._processes]
        self._active = max(trace.active for trace in traces)
        self._jammed = [process.jammed for process in self._processes]
        sockets = {inode for process in self._processes for inode in process.sockets if inode in snapshot.sockets}
        listens = any(snapshot.sockets[inode].listens for inode in sockets)
        self._outside = {inode for inode in sockets if _leads_outside(inode, sockets, snapshot)}
        asked, worked = any(verdict.asked for verdict in members), self._worked(self._processes)
        pins = any(process.devices and pins_memory(process, snapshot) for process in self._processes)
        self.is_forgotten_server = listens and not (pins or self._outside or worked)
        if self.is_forgotten_server and not asked:
            self.ripe_at = max(trace.calm[0] for trace in traces) + SERVER_SECONDS
        else:
            self.ripe_at = NEVER if asked or worked or self._outside else self._active + IDLE_SECONDS

    def dead_end_at(self, tree: Family) -> float:
        """When the tree will have been shown to be a dead end: forks of a maker that is gone, which do no work."""
        processes = [verdict.process for verdict in tree]
        if not all(process.forked for process in processes):
            return NEVER
        if all(self._jammed):
            return LONG_AGO
        own_last = max(self._snapshot.traces[process.key].active for process in processes)
        if all(process.jammed for process in processes):  # Another leftover may yet read the pipe.
            return min(self._active + DEAD_END_SECONDS, own_last + IDLE_SECONDS)
        queued, worked = all(process.queued for process in processes), self._worked(processes)
        bereft = all(verdict.crashed for verdict in tree) and any(process.devices for process in processes)
        if self._has_own_peer(tree):
            return NEVER
        if (bereft or (queued and any(self._jammed))) and not worked:
            return self._active + DEAD_END_SECONDS
        return self._active + IDLE_SECONDS if queued else NEVER

    def _worked(self, processes: list[Process]) -> bool:
        return any(self._snapshot.claim(p, WORKED) or has_worked(self._snapshot.traces[p.key]) for p in processes)

    def _has_own_peer(self, tree: Family) -> bool:
        """A socket that forks share, or that leads to another rank, was their maker's."""
        snapshot, pids = self._snapshot, {verdict.process.pid for verdict in tree}
        for inode in self._outside & {inode for verdict in tree for inode in verdict.process.sockets}:
            peers = [snapshot.tree[p] for peer in snapshot.sockets[inode].peers for p in snapshot.clients.get(peer, ())]
            shared = any(inode in p.sockets for p in snapshot.suspects.values() if p.pid not in pids)
            if not (shared or any(peer.step_id == tree[0].process.step_id != 0 for peer in peers)):
                return True
        return False


def _leads_outside(inode: int, own: set[int], snapshot: Snapshot) -> bool:
    socket = snapshot.sockets[inode]
    return not own.issuperset(socket.peers) if socket.peers else not socket.listens


def pins_memory(process: Process, snapshot: Snapshot) -> bool:
    """With no word from NVML, a holder pins. NVML never names a fork, which may pin what no live pid explains."""
    if snapshot.pinned is None or process.pid in snapshot.blamed:
        return True
    if any(not name.startswith("nvidia") for name in process.devices):
        return True
    numbers = [int(name[6:]) for name in process.devices if name[6:].isdigit()]
    return bool(snapshot.pinned.intersection(numbers) if numbers else snapshot.pinned)


def _families(verdicts: Iterable[Verdict], snapshot: Snapshot) -> Iterator[list[Family]]:
    """Each as its trees. Trees of one job are one family if one writes to a pipe that the other reads."""
    members = {v.process.pid: v for v in verdicts if v.action == END or v.evidence not in (PROTECTED, DESCENT)}
    members = {pid: v for pid, v in members.items() if v.process.key in snapshot.traces}
    trees: dict[int, Family] = {}
    for verdict in members.values():
        line = (verdict.process, *snapshot.ancestors(verdict.process))
        top = [p.pid for p in line if p.pid in members and members[p.pid].job == verdict.job][-1]
        trees.setdefault(top, []).append(verdict)
    read = {(v.job, pipe) for v in members.values() for pipe in v.process.reads}
    live = read & {(v.job, pipe) for v in members.values() for pipe in v.process.writes}
    pipes = {top: {(v.job, p) for v in tree for p in v.process.reads | v.process.writes} for top, tree in trees.items()}
    holders: dict[tuple[int | None, int], list[int]] = {}
    for top, pipe in ((top, pipe) for top, own in pipes.items() for pipe in own & live):
        holders.setdefault(pipe, []).append(top)
    while trees:
        family = [trees.popitem()]
        for top, _ in family:
            linked = {other for pipe in pipes[top] for other in holders.pop(pipe, ()) if other in trees}
            family += [(other, trees.pop(other)) for other in linked]
        yield [tree for _, tree in family]


def condemn_dead_ranks(verdicts: dict[int, Verdict], snapshot: Snapshot) -> dict[int, Verdict]:
    """In a running step nobody knows how a rank ended. Its workers go only if they show that they are dead ends."""
    if not snapshot.moment.kind.watches_ranks:
        return verdicts
    verdicts = dict(verdicts)
    for trees in _families(list(verdicts.values()), snapshot):
        family = _Family([verdict for tree in trees for verdict in tree], snapshot)
        for tree in trees:
            for verdict in (verdict for verdict in tree if verdict.reason == "dead-rank-worker"):
                seen, process = snapshot.claim(verdict.process, SEEN), verdict.process
                wanted = verdict.settings.reap_at == "rank" or (verdict.step and verdict.step.by_rank)
                if wanted and (seen or family.dead_end_at(tree) <= snapshot.now):
                    verdicts[process.pid] = verdict.but(action=END, reason="dead-rank", stake=process.devices)
    return verdicts
