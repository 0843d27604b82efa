"""One pass over /proc that picks out suspects, and pays little for live jobs and nothing for kernel threads."""

from __future__ import annotations

import os

from gpuleash.node import proc
from gpuleash.node.proc import Process
from gpuleash.node.state import Step, step_id

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

MOST_ROUNDS = 64
WIDEST_WINDOW = 4096  # Past this many new pids, listing /proc again is cheaper than trying each.
FORKS_UNDER_WAY = 16  # A fork takes its pid before it shows in /proc.
MOST_SINGLE_READS = 64  # Past this many, a live step's processes are mostly orphans or only children.


def is_stepd(process: Process) -> bool:
    """A user can give a process this name, but not this real uid."""
    return process.uid == 0 and process.program_name == "slurmstepd"


class Scan:
    """Finds the processes of the `sought` steps, and those of no step whose uid passes `is_stranger`.

    With `everything`, what runs under any slurmstepd is found too.
    """

    def __init__(
        self,
        steps: dict[int, Step],
        sought: set[int],
        is_stranger: Callable[[int], bool] | None,
        everything: bool = False,
    ) -> None:
        self._steps = steps
        self._sought = sought
        self._sought_stepds = {steps[step].stepd for step in sought}
        self._is_stranger = is_stranger
        self._everything = everything
        self._newest = 0
        self._accounted: set[int] = set()
        self._expanded: set[int] = set()
        self._read_singly: dict[int, int] = {}  # By step.
        self.found: dict[int, Process] = {}
        self.tree: dict[int, Process] = {}  # What was found, with its ancestors.
        self.fresh: set[int] = set()  # Pids that may have changed hands since the pass before.
        self.denied = 0
        self.complete = False

    def run(self) -> None:
        """The first pass lists /proc. Later ones look at what was found, and at pids handed out since.

        A process that forks and exits in a loop is gone by the time its listed pid is read. So each round is
        followed by one over the pids handed out meanwhile, oldest first, until a round has nothing to follow.
        """
        earlier = list(self.found)
        self.found, self.tree, self.fresh = {}, {}, set()
        self._accounted, self._expanded, self._read_singly, self.denied = set(), set(), {}, 0
        for pid in earlier:
            self._sort(pid)
        for round_ in range(MOST_ROUNDS):
            known, self._newest = self._newest, proc.last_pid()
            listed = not (known > 0 and 0 <= self._newest - known <= WIDEST_WINDOW)
            if listed:  # The first round, or the pids have wrapped around.
                self._accounted = set(proc.kernel_threads())
                pids: Iterable[int] = proc.pids()
                self.fresh.update(pids)
            else:
                if known == self._newest and round_:
                    break
                self._accounted.difference_update(range(known + 1, self._newest + 1))
                self.fresh.update(range(known + 1, self._newest + 1))
                pids = range(max(1, known + 1 - FORKS_UNDER_WAY * (round_ <= 1)), self._newest + 1)
            loose = [pid for pid in pids if pid not in self._accounted and pid not in self.found and self._sort(pid)]
            if not self._newest or not (loose or listed):
                break
        else:
            self.complete = False
            return
        self.complete = True

    def _sort(self, pid: int) -> bool:
        """Returns whether the process may have children that are suspects."""
        try:
            mark = proc.mark_of(pid) if self._steps else 0
            if mark is None:
                return True
            step = self._steps.get(step_id(mark))
            if not step and not (self._is_stranger and self._is_stranger(os.stat(f"/proc/{pid}").st_uid)):
                return False
            if step and self._goes_by_mark_alone(step) and os.stat(f"/proc/{pid}").st_uid == step.uid:
                return False
            process = proc.process(pid)
            if process is None or process.dead:
                return True
            if process.is_thread:
                return False
            process.mark = mark
            stepd = self._stepd_above(process)
        except proc.GONE:
            return True
        except PermissionError:
            self.denied += 1
            return False
        if step and step.uid != process.uid:
            step = None
        if stepd:
            sought = self._everything or stepd.pid in self._sought_stepds
        elif step:
            sought = step.id in self._sought
        else:
            sought = bool(self._is_stranger and self._is_stranger(process.uid))
        if sought:
            self.found[pid] = self.tree[pid] = process
        elif process.ppid not in self._expanded:
            # One read accounts for all its siblings. Any that the list lacks are just read one by one.
            self._expanded.add(process.ppid)
            if stepd or (step and step_id(proc.mark_of(process.ppid) or 0) == step.id):
                self._accounted.update(proc.children(process.ppid))
        return sought

    def _goes_by_mark_alone(self, step: Step) -> bool:
        """Finding a parent costs several times what the mark did, and pays only if it has many children."""
        if step.id in self._sought:
            return False
        self._read_singly[step.id] = self._read_singly.get(step.id, 0) + 1
        return self._read_singly[step.id] > MOST_SINGLE_READS

    def _stepd_above(self, process: Process) -> Process | None:
        child, passed = process, {process.pid}
        while child.ppid > 1 and child.ppid not in passed:
            try:
                parent = self.tree.get(child.ppid) or proc.process(child.ppid)
            except PermissionError:
                return None
            if parent is None:  # It has just ended, and the child has a new one.
                again = proc.process(child.pid)
                if again is None or again.ppid == child.ppid:
                    return None
                child.ppid = again.ppid
                continue
            self.tree[parent.pid] = child = parent
            passed.add(parent.pid)
            if is_stepd(parent) and not self._carries_mark(parent):
                return parent
        return None

    def _carries_mark(self, process: Process) -> bool:
        """A job of root's can take slurmstepd's name. Then its program has to tell, once it is examined."""
        step = self._steps.get(step_id(proc.mark_of(process.pid) or 0))
        return step is not None and step.uid == 0 and step.id in self._sought
