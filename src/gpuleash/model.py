"""Everything that the kill rule may use, as plain data."""

from __future__ import annotations

from gpuleash.moments import Moment
from gpuleash.node.proc import Process
from gpuleash.node.state import Records, Step, step_id

LONG_AGO = float("-inf")


class JobAnswer:
    """What the controller said of a job, at the time `asked`. `ended` is in whole seconds, where known."""

    def __init__(self, state: str, over: bool, asked: float, ended: float | None = None) -> None:
        self.state = state
        self.over = over
        self.asked = asked
        self.ended = ended


class Snapshot:
    def __init__(self, moment: Moment, records: Records, uid_min: int) -> None:
        self.moment = moment
        self.records = records
        self.uid_min = uid_min
        self.suspects: dict[int, Process] = {}
        self.tree: dict[int, Process] = {}  # The suspects and their ancestors.
        self.stepds: dict[int, Step] = {}  # By pid, the recorded slurmstepds that are alive.
        self.live: set[int] = set()  # The steps that are not over.
        self.sweeper = 0  # This gpuleash. What descends from it is its own.
        self.own: set[int] = set()  # What it was started from, and the helpers that earlier sweeps abandoned.
        self.exempt_uids: set[int] = set()
        self.maybe_exempt_uids: set[int] = set()  # They have no name just now, and an exempt name has no uid.
        self.exempt_programs: set[str] = set()
        self.signalled: dict[tuple[int, int], int | None] = {}  # What has had SIGTERM, and for which job.
        self.answers: dict[int, JobAnswer] = {}
        self.jobless: dict[int, float] = {}  # Users with no job on the node, and when the controller said so.
        self.settled = True  # No suspect can have slipped past this look.

    def marked_step(self, process: Process) -> Step | None:
        """Anyone can set any mark, so it counts only for the step's own user."""
        step = self.records.steps.get(step_id(process.mark))
        return step if step and step.uid == process.uid else None

    def live_steps(self, job: int) -> list[Step]:
        return [step for step in map(self.records.steps.__getitem__, self.live) if step.job == job]

    def epilog_time(self, job: int, node: str, born: float) -> float | None:
        """When slurmd ran the Epilog for the run of `job` that was going on at `born`."""
        record = self.records.job(job, node)
        if record is None or record.ended is None or born > record.ended:
            return None
        outlived = any(step.born <= record.ended and step.node == record.node for step in self.live_steps(job))
        return None if outlived else record.ended

    def job_end(self, step: Step) -> float | None:
        """When the step's job ended, if that is known."""
        ended = self.epilog_time(step.job, step.node, step.born)
        answer = self.answers.get(step.job)
        if ended is None and answer and answer.over and step.born <= answer.asked and not self.live_steps(step.job):
            return LONG_AGO if answer.ended is None else answer.ended + 1
        return ended

    def ancestors(self, process: Process) -> list[Process]:
        """Nearest first."""
        chain: dict[int, Process] = {}
        while process.ppid in self.tree and process.ppid not in chain:
            process = self.tree[process.ppid]
            chain[process.pid] = process
        return list(chain.values())
