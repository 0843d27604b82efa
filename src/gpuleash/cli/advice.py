"""The exact `gpuleash reap` line that would free a holder's GPU for good."""

from __future__ import annotations

import os
from collections.abc import Sequence

from gpuleash.hooks.sweep import Result
from gpuleash.kill import on_request, orphans, owner
from gpuleash.kill.orphans import Tree
from gpuleash.model import END, EXEMPT, NEVER, Decision, Snapshot, gpu_numbers
from gpuleash.scan import gpus


def lines(result: Result) -> list[str]:
    """Returns a sentence for each command that would end holders which the sweep has spared."""
    if result.snapshot is None:
        return []
    commands, by_command = reap_commands(result.decisions, result.snapshot), dict[str, list[int]]()
    for holder in sorted(result.decisions, key=lambda each: each.process.pid):
        if holder.action != END and holder.process.pid in commands:
            by_command.setdefault(commands[holder.process.pid], []).append(holder.process.pid)
    return [
        f"To end pid {pids[0]}{f' and {len(pids) - 1} more' if pids[1:] else ''}: {command}"
        for command, pids in by_command.items()
    ]


def reap_commands(decisions: Sequence[Decision], snapshot: Snapshot) -> dict[int, str]:
    """Returns the command for each holder's pid. A running task, what is exempt and a system service have none."""
    own = {each.process.pid: each for each in decisions if _is_the_callers_to_end(each)}
    commands: dict[int, str] = {}
    for run in _by_run(orphans.find(own, snapshot), snapshot):
        command = _command(run[0][0], "--orphans", *_aim_at(run, snapshot))
        commands |= {each.process.pid: command for tree in run for each in tree if each.process.devices}
    leftovers = (each for each in own.values() if each.process.devices and _plain_reap_ends(each))
    return commands | {each.process.pid: _command(each) for each in leftovers}


def _is_the_callers_to_end(decision: Decision) -> bool:
    is_allowed = decision.evidence != EXEMPT and decision.settings.mode != "off"
    return is_allowed and os.getuid() in (0, decision.process.uid)


def _plain_reap_ends(holder: Decision) -> bool:
    """Without root, it ends only what a job has left that the controller says is over."""
    return holder.action == END and holder.since < NEVER and (os.getuid() == 0 or holder.ended == owner.JOB)


def _by_run(trees: list[Tree], snapshot: Snapshot) -> list[list[Tree]]:
    """Returns the orphans in groups. A dead rank's forks are one, since its GPU is free only once all have gone."""
    runs: dict[object, list[Tree]] = {}
    for tree in trees:
        top = tree[0].process
        is_a_worker = top.forked and top.devices and not gpus.has_own_context(top, snapshot)
        alike = top.uid, top.program, top.script, on_request.job_of(tree[0]), tree[0].pins
        runs.setdefault(alike if is_a_worker else top.pid, []).append(tree)
    return list(runs.values())


def _aim_at(run: list[Tree], snapshot: Snapshot) -> list[str]:
    """Dead ends need no naming, and there may be a hundred. So they go by their GPU, if the caller can name that."""
    numbers = [str(snapshot.smi_numbers[gpu]) for gpu in gpu_numbers(run[0][0].pins) if gpu in snapshot.smi_numbers]
    allowed = [each for each in numbers if each in os.environ.get("CUDA_VISIBLE_DEVICES", each).split(",")]
    if allowed and all(map(on_request.is_all_dead_ends, run)):
        return [f"--gpu {allowed[0]}"]
    return [f"--pid {pid}" for pid in sorted(tree[0].process.pid for tree in run)]


def _command(holder: Decision, *options: str) -> str:
    return " ".join(["gpuleash reap", *options, *([] if holder.settings.mode == "enforce" else ["--force"])])
