"""Asking slurmctld, through pyslurm if it works and otherwise through squeue and scontrol, with the same answers."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from gpuleash.model import JobAnswer
from gpuleash.node import proc, programs, slurmconf
from gpuleash.node.child import Child, NoAnswer

SECONDS = 5.0  # For one question, through either way.
OVER = {
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL"),
    *("PREEMPTED", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"),
}
FORGOTTEN = "FORGOTTEN"  # The controller answered, and no longer knows the job.
# squeue refuses a whole list that has such an id. srun --no-allocate makes them up, and users can set any.
FIRST_UNKNOWN_ID = 1 << 31
ESLURM_INVALID_JOB_ID = 2017
COLUMNS = "JobID:|,State:|,UserID:|,EndTime:|,StartTime:|,RestartCnt:|"


class ControllerError(Exception):
    """No answer. Whatever was asked about counts as alive."""


class JobRow(NamedTuple):
    job: int
    state: str
    uid: int
    end_time: int | None  # Unix time.
    start_time: int | None
    restarts: int


class NodeState(NamedTuple):
    flags: frozenset[str]
    reason: str
    reason_time: int | None  # Unix time, by the controller's clock.


class Controller:
    def __init__(self, slurm_conf: str | None) -> None:
        self._env = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCONTROL_"))}
        self._env.pop("SLURM_CLUSTERS", None)  # It would send the question to another cluster.
        self._env.update(SLURM_TIME_FORMAT="%s", **({"SLURM_CONF": slurm_conf} if slurm_conf else {}))
        self._has_pyslurm = importlib.util.find_spec("pyslurm") is not None
        self.pyslurm_failure = ""

    def jobs(self, ids: Collection[int]) -> dict[int, JobAnswer]:
        asked, ids = proc.now(), sorted(job for job in ids if job < FIRST_UNKNOWN_ID)
        answers = {job: JobAnswer(state=FORGOTTEN, over=True, asked=asked) for job in ids}
        rows = map(JobRow._make, self._ask("jobs", ids)) if ids else ()
        # Rows that are alive come last, and so win. An array's id also brings up its other tasks.
        for row in sorted((row for row in rows if row.job in answers), key=lambda row: row.state not in OVER):
            answers[row.job] = _answer(row, asked)
        return answers

    def jobs_on(self, node: str) -> dict[int, dict[int, JobAnswer]]:
        """Returns, by uid, the jobs that have or lately had the node."""
        asked = proc.now()
        found: dict[int, dict[int, JobAnswer]] = {}
        for row in map(JobRow._make, self._ask("jobs_on", node)):
            found.setdefault(row.uid, {})[row.job] = _answer(row, asked)
        return found

    def gpus(self, job: int, node: str) -> str:
        """Slurm's indexes of the job's GPUs on the node, whole or shared, such as "0,2,3"."""
        try:
            shown = programs.run(["scontrol", "--details", "show", "job", str(job)], SECONDS, self._env)
        except programs.ProgramError as error:
            raise ControllerError(str(error)) from None
        return ",".join(map(str, gpus_shown(shown, node)))

    def node(self, node: str) -> NodeState:
        state, reason, reason_time = self._ask("node", node)
        text = re.sub(r" \[\S+@[^\]]*\]$", "", reason or "")
        return NodeState(frozenset(re.findall("[A-Z_]+", state)), text, reason_time)

    def drain(self, node: str, reason: str) -> None:
        self._ask("update", node, "DRAIN", reason)

    def undrain(self, node: str) -> None:
        """RESUME would also bring up a node that is DOWN."""
        self._ask("update", node, "UNDRAIN", None)

    def _ask(self, question: str, *arguments: object) -> Any:
        deadline = time.monotonic() + SECONDS
        if self._has_pyslurm and not self.pyslurm_failure:
            try:
                with contextlib.closing(Child(self._through_pyslurm)) as child:
                    child.ask([question, arguments])
                    return child.answer(SECONDS / 2)
            except (NoAnswer, TimeoutError, OSError) as error:
                self.pyslurm_failure = str(error) or "it did not answer in time"
        try:
            return getattr(_Commands(self._env, deadline), question)(*arguments)
        except (programs.ProgramError, ValueError) as error:
            raise ControllerError(str(error)) from None

    def _through_pyslurm(self, request: Any) -> object:
        """Importing pyslurm reads slurm.conf, and exits or crashes if its release is not Slurm's."""
        os.environ.clear()
        os.environ.update(self._env)
        return getattr(_Pyslurm(), request[0])(*request[1])


def loads_the_plugin(slurm_conf: str | None, seconds: float) -> bool:
    """srun loads the plugins as slurmstepd does, and its help lists their options. Raises ProgramError."""
    env = {**os.environ, **({"SLURM_CONF": slurm_conf} if slurm_conf else {})}
    return "--gpuleash" in programs.run(["srun", "--help"], seconds, env)


def gpus_shown(shown: str, node: str) -> list[int]:
    """The indexes in `Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=gpu:a100:3(IDX:0,2-3),gpu:t4:1(IDX:5)`.

    Shards and mps read `shard:2(IDX:1)` or, in newer Slurm, `shard:2(0/4,2/4)`: the job's share of each GPU.
    """
    rows = re.findall(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=\S+ GRES=(.*)", shown, re.MULTILINE)
    given = ",".join(gres for nodes, gres in rows if node in slurmconf.expand(nodes))
    indexes: set[int] = set()
    for detail in re.findall(r"(?:^|,)(?:gpu|shard|mps)(?::[^(,]*)?\(([^)]*)\)", given):
        if spans := re.fullmatch(r"IDX:(\d[\d,-]*)", detail):
            indexes.update(map(int, slurmconf.expand(f"[{spans[1]}]")))
        else:
            shares = re.findall(r"(\d+)/\d+", detail)
            indexes.update(index for index, share in enumerate(shares) if int(share))
    return sorted(indexes)


def _answer(row: JobRow, asked: float) -> JobAnswer:
    """A pending job's times are forecasts."""
    boot = time.time() - proc.now()
    started = row.start_time - boot if row.start_time and row.state != "PENDING" else None
    ended = min(asked, row.end_time - boot) if row.end_time else None
    over = row.state in OVER
    return JobAnswer(state=row.state, over=over, asked=asked, started=started, ended=ended, restarts=row.restarts)


def _unix_time(shown: str) -> int | None:
    return int(shown) if shown.isdigit() else None


class _Commands:
    def __init__(self, env: dict[str, str], deadline: float) -> None:
        self._env, self._deadline = env, deadline

    def _run(self, *command: str) -> str:
        return programs.run(command, self._deadline - time.monotonic(), self._env)

    def _squeue(self, *selection: str) -> list[JobRow]:
        listing = self._run("squeue", "--noheader", "--all", "--states=all", f"--Format={COLUMNS}", *selection)
        rows = (line.rstrip("|").split("|") for line in listing.splitlines())
        return [
            JobRow(int(job), state, int(uid), _unix_time(end), _unix_time(start), int(restarts))
            for job, state, uid, end, start, restarts in rows
        ]

    def jobs(self, ids: list[int]) -> list[JobRow]:
        try:
            return self._squeue(f"--jobs={','.join(map(str, ids))}")
        except programs.ProgramError as error:  # squeue exits 1 both for this and for a controller that is down.
            if len(ids) == 1 and "Invalid job id specified" in str(error):
                return []
            raise

    def jobs_on(self, node: str) -> list[JobRow]:
        return self._squeue(f"--nodelist={node}")

    def node(self, node: str) -> tuple[str, str, int | None]:
        shown = self._run("scontrol", "--all", "show", "node", node)
        state, reason = (re.search(rf"^ +{key}=(.*)", shown, re.MULTILINE) for key in ("State", "Reason"))
        if not state:
            raise ValueError(f"scontrol shows no state for {node}")
        stamp = re.search(r"@(\d+)\]$", reason[1]) if reason else None  # `Reason=text [root@1767225600]`
        return state[1].split()[0], reason[1] if reason else "", int(stamp[1]) if stamp else None

    def update(self, node: str, state: str, reason: str | None) -> None:
        self._run("scontrol", "update", f"NodeName={node}", f"State={state}", *[f"Reason={reason}"] * bool(reason))


class _Pyslurm:
    def __init__(self) -> None:
        self._api = importlib.import_module("pyslurm")

    def jobs(self, ids: list[int]) -> list[JobRow]:
        try:
            found = [self._api.Job.load(ids[0])] if len(ids) == 1 else self._api.Jobs.load().values()
        except self._api.RPCError as error:
            if len(ids) == 1 and error.errno == ESLURM_INVALID_JOB_ID:
                return []
            raise
        return [_row(job) for job in found if job.id in ids]

    def jobs_on(self, node: str) -> list[JobRow]:
        self.node(node)  # An unknown name has to be an error, not a node with no jobs.
        every = self._api.Jobs.load().values()
        return [_row(job) for job in every if node in slurmconf.expand(job.allocated_nodes or "")]

    def node(self, node: str) -> tuple[str, str, int | None]:
        found = self._api.Node.load(node)
        return found.state, found.reason, found.reason_time

    def update(self, node: str, state: str, reason: str | None) -> None:
        self._api.Node(node).modify(self._api.Node(state=state, **({"reason": reason} if reason else {})))


def _row(job: Any) -> JobRow:
    return JobRow(job.id, job.state, job.user_id, job.end_time, job.start_time, job.requeue_count or 0)
