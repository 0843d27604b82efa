"""Settling what `reap --orphans` ends, and saying afterwards what it has left."""

from __future__ import annotations

import os
import time

from gpuleash.cli import advice
from gpuleash.cli.by_hand import Remarks
from gpuleash.cli.outcome import Refusal
from gpuleash.cli.reap import aim
from gpuleash.hooks.sweep import Result, Sweep
from gpuleash.kill import activity, on_request, rule
from gpuleash.kill.orphans import Tree
from gpuleash.model import END, Key, Request, Snapshot
from gpuleash.node import proc

WATCH_SECONDS = 1.0  # To see which orphans are working.


class Choice:
    """`gpu` is the number after --gpu."""

    def __init__(self, request: Request, gpu: int | None) -> None:
        self._request, self._gpu = request, gpu
        self._doubts: dict[Key, str] = {}  # By orphan.

    def settle(self, sweep: Sweep) -> None:
        """Find out which processes the request means, and give the sweep those."""
        watch, full, request = activity.Watch(), sweep.full, self._request
        snapshot = sweep.ask_controller(full.scan())
        if any(process.devices for process in snapshot.processes.values()):
            full.nvml.first()
        if self._gpu is not None or not request.pids:
            request = request.but(gpus=aim.gpus_meant(self._gpu, full.nvml), names_a_gpu=self._gpu is not None)
            request = request.but(gpus_unknown=request.gpus is None and aim.VARIABLE in os.environ)
        snapshot = watch.add_to(full.with_gpu_memory(snapshot))
        trees = on_request.within_reach(request, rule.decide(snapshot), snapshot)
        trees = [tree for tree in trees if on_request.is_meant(tree, request, snapshot)]
        _check_pids(request, trees, snapshot)
        self._doubts = {_key(tree): why for tree in trees if (why := on_request.doubt_about(tree, request, snapshot))}
        in_question = [
            tree for tree in trees if _key(tree) not in self._doubts and not _is_plainly_dead(tree, snapshot)
        ]
        if in_question and not (request.pids or request.yes):
            time.sleep(WATCH_SECONDS)
            later = watch.add_to(full.scan())
            self._doubts |= {_key(tree): on_request.WORKS for tree in in_question if on_request.is_working(tree, later)}
        doubtful = [tree for tree in trees if _key(tree) in self._doubts]
        self._request = request.but(
            chosen=_keys([tree for tree in trees if _key(tree) not in self._doubts]),
            chosen_if_dead_ends=_keys(list(filter(on_request.is_all_dead_ends, doubtful))),
            chosen_at=snapshot.now - 1,
        )
        full.quick.learn(request=self._request, time=proc.now())

    def remarks(self, result: Result) -> Remarks:
        """Returns how to end each orphan that is left. With --gpu, to leave one that may be there is a failure."""
        if (snapshot := result.snapshot) is None:
            return Remarks()
        trees = on_request.within_reach(self._request, list(result.decisions), snapshot)
        stays = any(each.action != END or not snapshot.hook.dry_run for tree in trees for each in tree if each.pins)
        spared = [tree for tree in trees if tree[0].action != END and _key(tree) in self._doubts]
        lines = [f"Pid {tree[0].process.pid} has to be named: {self._doubts[_key(tree)]}." for tree in spared]
        return Remarks([*lines, *advice.lines(result)], failed=stays and self._gpu is not None)


def _key(tree: Tree) -> Key:
    return tree[0].process.key


def _keys(trees: list[Tree]) -> frozenset[Key]:
    return frozenset(each.process.key for tree in trees for each in tree)


def _is_plainly_dead(tree: Tree, snapshot: Snapshot) -> bool:
    return all(each.dead_end_at <= snapshot.now for each in tree)


def _check_pids(request: Request, trees: list[Tree], snapshot: Snapshot) -> None:
    for pid in sorted(request.pids - {each.process.pid for tree in trees for each in tree}):
        process = snapshot.processes.get(pid) or proc.process(pid)
        if process is None:
            why = "is not yours" if os.path.exists(f"/proc/{pid}") else "is not there"
        elif request.uid not in (0, process.uid):
            why = "is not yours"
        elif pid in snapshot.processes and not on_request.can_be_named(process, snapshot):
            why = f"is no orphan: what started it is still running. To end it, use `kill {pid}`"
        else:
            why = "holds no GPU, or not the one or in the job that you named"
        raise Refusal(f"nothing was ended, because pid {pid} {why}")
