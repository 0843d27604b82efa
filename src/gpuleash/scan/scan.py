"""One pass over /proc that picks out suspects, and pays little for live jobs and nothing for kernel threads."""

from __future__ import annotations

import os

from gpuleash.model import TASK_BITS, Process, Step
from gpuleash.node import accounts, proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping

MOST_ROUNDS = 64
WIDEST_WINDOW = 4096  # Past this many new pids, listing /proc again is cheaper than trying each.
FORKS_UNDER_WAY = 16  # A fork takes its pid before it shows in /proc.
MOST_SINGLE_READS = 64  # Past this many, a live step's processes are mostly orphans or only children.
LIST_SECONDS = 2.0  # An old process can become a suspect: by losing its parent, or its mark.


def stepd_above(process: Process, tree: dict[int, Process]) -> tuple[Process, Process | None]:
    """Add the process's ancestors to `tree`, up to a slurmstepd. Returns it with its present parent, and that one."""
    child, passed = process, {process.pid}
    while child.ppid > 1 and child.ppid not in passed:
        try:
            parent = tree.get(child.ppid) or proc.process(child.ppid)
        except PermissionError:
            break
        if parent is None:  # It has just ended, and the child has a new one.
            again = proc.process(child.pid)
            if again is None or again.ppid == child.ppid:
                break
            child = child.but(ppid=again.ppid)
            if child.pid == process.pid:
                process = child
            else:
                tree[child.pid] = child
            continue
        if parent.is_stepd and parent.start is None:  # A slurmstepd is its pid and its start time.
            stat = proc.stat(parent.pid)
            parent = parent.but(start=stat.start if stat else 0, mark=proc.mark_of(parent.pid) or 0)
        tree[parent.pid] = child = parent
        passed.add(parent.pid)
        if parent.is_stepd:
            return process, parent
    return process, None


class Scan:
    def __init__(self) -> None:
        self._newest, self._listed = 0, 0.0
        self._scene: object = None
        self.found: dict[int, Process] = {}
        self.tree: dict[int, Process] = {}  # What was found, with its ancestors.
        self.denied = 0
        self.complete = False

    def run(
        self,
        steps: Mapping[int, Step],
        sought: frozenset[int],
        live: frozenset[int],
        is_stranger: Callable[[int], bool] | None,
        everything: bool = False,
        also: Iterable[int] = (),
    ) -> None:
        """Find the processes of the `sought` steps, those of no step whose uid passes `is_stranger`, and `also`.

        With `everything`, what runs under any slurmstepd is found too. The first pass lists /proc. Later ones look
        at what was found, and at pids handed out since. A process that forks and exits in a loop is gone by the time
        its listed pid is read. So each round is followed by one over the pids handed out meanwhile, oldest first,
        until a round has nothing to follow.
        """
        self._steps, self._sought, self._is_stranger, self._everything = steps, sought, is_stranger, everything
        self._sought_stepds = {steps[step].stepd for step in sought}
        if self._scene != (sought, sought & live) or proc.now() > self._listed + LIST_SECONDS:
            self._scene, self._listed, self._newest = (sought, sought & live), proc.now(), 0
        earlier = list(self.found)
        self.found, self.tree, self.denied, self.complete = {}, {}, 0, True
        self._accounted, self._expanded, self._read_singly = set[int](), set[int](), dict[int, int]()
        for pid in also:
            self._sort(pid, wanted=True)
        for pid in earlier:
            self._sort(pid)
        recheck = True  # A process that has gone may have had a fork under way, which no list of /proc had.
        for round_ in range(MOST_ROUNDS):
            known, self._newest = self._newest, proc.last_pid()
            listed = not (known > 0 and 0 <= self._newest - known <= WIDEST_WINDOW)
            if listed:  # The first round, or the pids have wrapped around.
                self._accounted = set(proc.kernel_threads())
                pids: Iterable[int] = proc.pids()
            else:
                if known == self._newest and not recheck:
                    return
                self._accounted.difference_update(range(known + 1, self._newest + 1))
                pids = range(max(1, known + 1 - FORKS_UNDER_WAY * (recheck or round_ <= 1)), self._newest + 1)
            loose = [pid for pid in pids if pid not in self._accounted and pid not in self.found and self._sort(pid)]
            if not self._newest or not (loose or listed):
                return
            recheck = listed and bool(loose)
        self.complete = False

    def _sort(self, pid: int, wanted: bool = False) -> bool:
        """Returns whether the process may have children that are leftovers."""
        try:
            mark = proc.mark_of(pid) if self._steps else 0
            if mark is None:
                return True
            step = self._steps.get(mark >> TASK_BITS)
            if not (step or wanted or (self._is_stranger and self._is_stranger(os.stat(f"/proc/{pid}").st_uid))):
                return False
            if step and not wanted and self._goes_by_mark_alone(step) and os.stat(f"/proc/{pid}").st_uid == step.uid:
                return False
            process = proc.process(pid, mark if self._steps else proc.mark_of(pid) or 0)
            if process is None or process.dead:
                return True
            if process.is_thread:
                return False
            process, stepd = stepd_above(process, self.tree)
        except proc.GONE:
            return True
        except PermissionError:
            self.denied += 1
            return False
        if step and step.uid != process.uid:
            owns = accounts.owns_subuid(step.uid, step.user, process.uid)  # It is in a rootless container.
            process, step = (process.but(uid=step.uid), step) if owns else (process, None)
        if stepd and not self._is_an_impostor(stepd):
            sought = self._everything or stepd.key in self._sought_stepds
        elif step:
            sought = step.id in self._sought
        else:
            sought = bool(self._is_stranger and self._is_stranger(process.uid))
        if sought or wanted:
            self.found[pid] = self.tree[pid] = process
        elif process.ppid not in self._expanded:
            # One read accounts for all its siblings. Any that the list lacks are just read one by one.
            self._expanded.add(process.ppid)
            if stepd or (step and (proc.mark_of(process.ppid) or 0) >> TASK_BITS == step.id):
                self._accounted.update(proc.children(process.ppid))
        return sought and not (stepd and self._everything)

    def _goes_by_mark_alone(self, step: Step) -> bool:
        """Finding a parent costs several times what the mark did, and pays only if it has many children."""
        if step.id in self._sought:
            return False
        self._read_singly[step.id] = self._read_singly.get(step.id, 0) + 1
        return self._read_singly[step.id] > MOST_SINGLE_READS

    def _is_an_impostor(self, stepd: Process) -> bool:
        """A job of root's can take slurmstepd's name. Then its program has to tell, once it is examined."""
        step = self._steps.get(stepd.step_id)
        return step is not None and step.uid == 0 and step.id in self._sought
