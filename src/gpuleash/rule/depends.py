"""2. Does running work depend on it? One daemon may serve several jobs or tasks, and has the mark of the first."""

from __future__ import annotations

from gpuleash.model import (
    DESCENT,
    END,
    NEVER,
    SHARED,
    SPARE,
    UNSHARED,
    Process,
    Running,
    Snapshot,
    Verdict,
    gpu_numbers,
    slurm_indexes,
)
from gpuleash.rule import unmarked, whose

FIRST_PANE_SECONDS = 2.0


def spare_what_is_used(verdicts: dict[int, Verdict], snapshot: Snapshot) -> dict[int, Verdict]:
    # A crashed rank's workers hold its sockets, and serve nobody. What Slurm is killing is not the rule's to spare.
    able = {pid: v for pid, v in verdicts.items() if v.action == END and not (v.hurry or _is_dead_worker(v))}
    tops = {pid: _top(verdict.process, able, snapshot) for pid, verdict in able.items()}
    used: dict[int, tuple[str, int | None]] = {}
    serving: dict[int, tuple[str, int | None]] = {}  # By the top of a tree, all of which stays.
    for pid, verdict in able.items():
        for client in _clients(verdict, snapshot):
            job = _running_job(client, verdict, verdicts, snapshot)
            if job is not False:
                serving[tops[pid]] = "has-client", job
        for running in snapshot.running.values():
            if running.uid == verdict.process.uid and (reason := _works_for(verdict, running, snapshot)):
                used[pid] = reason, running.job
    for pid, why in list(used.items()):
        # Of its tree, only what is plainly the finished job's own may go: another holder, with its supervisors.
        above = {p.pid for p in snapshot.ancestors(able[pid].process)}
        for other in (v for v in able.values() if tops[v.process.pid] == tops[pid]):
            line = [other.process, *snapshot.ancestors(other.process)]
            if other.process.pid in above or not other.stake or any(p.pid == pid for p in line):
                used.setdefault(other.process.pid, why)
    _follow_connections(used, serving, able, tops, snapshot)
    return {pid: _spared_or_timed(verdict, used.get(pid), snapshot) for pid, verdict in verdicts.items()}


def _is_dead_worker(verdict: Verdict) -> bool:
    process = verdict.process
    bereft = verdict.crashed or (verdict.reason in ("dead-rank", "user-asked") and process.session != process.pid)
    return process.forked and (bereft or process.jammed)


def _top(process: Process, able: dict[int, Verdict], snapshot: Snapshot) -> int:
    return [p.pid for p in (process, *snapshot.ancestors(process)) if p.pid in able][-1]


def _clients(verdict: Verdict, snapshot: Snapshot) -> list[Process | None]:
    """Who is connected to it. Between the tasks of a running step, it does not matter which end called.

    None stands for one that the kernel does not name.
    """
    found: list[Process | None] = []
    in_live_step = verdict.step is not None and verdict.step.id in snapshot.live
    for socket in filter(None, map(snapshot.sockets.get, verdict.process.sockets)):
        if socket.local and not (socket.peers or socket.listens or socket.outbound):
            found.append(None)
        for pid in (pid for peer in socket.peers for pid in snapshot.clients.get(peer, ())):
            client = snapshot.tree[pid]
            same_step = in_live_step and whose.owner_of(client, snapshot)[1] == verdict.step
            if client.uid == verdict.process.uid and (same_step or not socket.outbound):
                found.append(client)
    return found


def _running_job(
    client: Process | None, server: Verdict, verdicts: dict[int, Verdict], snapshot: Snapshot
) -> int | bool | None:
    """The job whose running work the client is, None if that job is not known, or False."""
    if client is None:
        return next((job for job, running in snapshot.running.items() if running.uid == server.process.uid), False)
    evidence, step = whose.owner_of(client, snapshot)
    if client.pid in verdicts and verdicts[client.pid].action == END:
        return False
    if step is None:
        return client.job if evidence == DESCENT or client.job in snapshot.running else False
    if evidence == DESCENT or step != server.step:
        return step.job if snapshot.job_end(step) is None else False
    failed = {task for task, _, _ in step.failures} | {server.process.task}
    return step.job if step.id in snapshot.live and client.task not in failed else False


def _works_for(verdict: Verdict, running: Running, snapshot: Snapshot) -> str | None:
    """Whether a daemon runs it for that job. Having another job is not enough, or job arrays would keep every leak."""
    process, site, record = verdict.process, snapshot.site, snapshot.records.job(verdict.job)
    if running.job == verdict.job:
        return None
    if process.job == running.job:
        return "runs-for-job"

    def minors(indexes: str) -> frozenset[int]:
        return site.gpus(indexes) or slurm_indexes(indexes)  # The two most often agree, and this only spares.

    held, ended = set(gpu_numbers(process.devices)), NEVER if verdict.since is None else verdict.since
    own = minors(record.gpus if record else "") | minors((verdict.step and verdict.step.gpus) or process.gpus)
    theirs = held & minors(running.gpus)
    if theirs - own and running.began < max(ended, process.started):
        return "on-jobs-gpu"
    if theirs and process.started > max(ended, running.began):  # The finished job's own GPU may be the other's by now.
        return "on-jobs-gpu"
    return "shared-terminal" if _may_be_its_pane(process, running, snapshot) else None


def _may_be_its_pane(process: Process, running: Running, snapshot: Snapshot) -> bool:
    """A pane has its server's mark, environment and so GPUs, whoever opened it. Only the times can tell."""
    line = [process, *snapshot.ancestors(process)]
    at = next((at for at, above in enumerate(line) if at and unmarked.is_multiplexer(above)), 0)
    work = next((p for p in reversed(line[:at]) if p.devices), process)
    came_with_server = running.began < line[at].started and work.started < line[at].started + FIRST_PANE_SECONDS
    return bool(at) and work.started >= running.began - 0.01 and not came_with_server


def _follow_connections(
    used: dict[int, tuple[str, int | None]],
    serving: dict[int, tuple[str, int | None]],
    able: dict[int, Verdict],
    tops: dict[int, int],
    snapshot: Snapshot,
) -> None:
    """A service such as Ray is several daemons that talk to each other, and needs them all."""
    followed: set[int] = set()
    while True:
        used.update({pid: serving[tops[pid]] for pid in able if tops[pid] in serving and pid not in used})
        if not (new := used.keys() - followed):
            return
        followed |= new
        for pid in new:
            sockets = filter(None, map(snapshot.sockets.get, able[pid].process.sockets))
            for other in (p for socket in sockets for peer in socket.peers for p in snapshot.clients.get(peer, ())):
                if other in able and other not in used and able[other].process.uid == able[pid].process.uid:
                    serving.setdefault(tops[other], used[pid])


def _spared_or_timed(verdict: Verdict, why: tuple[str, int | None] | None, snapshot: Snapshot) -> Verdict:
    """The grace of one that was in use begins when it no longer is."""
    if why:
        return verdict.but(action=SPARE, reason=why[0], jobs=(why[1],) if why[1] else ())
    if verdict.action == END and snapshot.claim(verdict.process, SHARED):
        freed = snapshot.claim(verdict.process, UNSHARED)
        return verdict.but(since=freed.time if freed else snapshot.now)
    return verdict
