"""The log's values, in words for people."""

from __future__ import annotations

from gpuleash.model import END, NEVER, Decision, Snapshot

ENDED, FINISHED, WOULD_END, LEFT = "ended", "finished", "would-end", "left"
VERBS = {ENDED: "ended", FINISHED: "let finish", WOULD_END: "would end", LEFT: "could not yet end"}

# The keys are part of the log's format.
REASONS = {
    "system": "it is PID 1, or Slurm's or gpuleash's own",
    "exempt": "it is exempt in the settings",
    "maybe-exempt": "its program or its user's name cannot be read, and it may be exempt",
    "mps-server": "it is an MPS server that a system daemon runs for its user",
    "step-live": "its step is running",
    "dead-rank-worker": "its rank is dead, and its step runs on",
    "orphan": "its parent is gone, and its step runs on",
    "kept-for-job": "it belongs to its job, which is not known to be over",
    "job-not-over": "its job is not known to be over",
    "adopted": "a job that its user had here when it began is not over",
    "has-client": "running work of its user is connected to it, or to a daemon that it is part of",
    "on-jobs-gpu": "it is, or runs, work that a daemon started on a GPU of a running job or step of its user",
    "runs-for-job": "it is, or runs, work with the environment of a running job of its user",
    "shared-terminal": "it is, or runs, a tmux or screen pane that its user's running job or step may have opened",
    "no-gpu": "it holds no GPU and supervises no holder",
    "task-crashed": "its task died abnormally",
    "dead-rank": "its rank is dead, and it is blocked for good",
    "hidden-task": "Slurm sent its step SIGKILL, and linuxproc cannot see it",
    "step-over": "its step is over",
    "job-over": "its job is over",
    "adopted-job-over": "every job that its user had here when it began is over, and Unowned=adopt",
    "parent-gone": "it has lost its parent, or is below a process that has, and ReapAt=parent",
    "user-asked": "it is an orphan, and its user ran `gpuleash reap --orphans`",
    "unowned": "no job is known to have started it",
    "user-has-no-job": "no job started it, its user has no job on this node, and Unowned=reap",
    "unreadable": "it cannot be read",
}


def why(decision: Decision, snapshot: Snapshot) -> str:
    """The reason in words. Of what no step explains, they also tell a crashed run from one that is only detached."""
    if decision.claimed_by:
        return (
            f"it was in use, but its job is over, and job {decision.claimed_by} of another user has been given its GPU"
        )
    if decision.action == END and decision.since == NEVER:
        return (
            f"{REASONS[decision.reason]}, but it may be saving after a request to stop, and no step needs its GPU yet"
        )
    if decision.process.exiting and decision.pins:
        return "it is exiting, and its GPU is not free until it has gone"
    has_crashed = decision.is_dead_ranks_worker or decision.dead_end_at < NEVER
    if decision.reason == "unowned" and not snapshot.site.conf:  # There is no Slurm, and so there are no jobs.
        return "it is a worker of a trainer that has crashed" if has_crashed else "nothing shows that its run is over"
    if has_crashed and decision.reason in ("unowned", "job-not-over", "kept-for-job", "adopted", "orphan"):
        return f"its trainer has crashed, but {REASONS[decision.reason]}"
    return REASONS[decision.reason]


def owner_name(job: int | None, step: str | None) -> str:
    return f"step {job}.{step}" if step else f"job {job}" if job else "no job"
