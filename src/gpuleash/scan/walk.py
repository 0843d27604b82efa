"""A pass over /proc that picks the processes to look at. It pays little for live jobs and kernel threads."""

from __future__ import annotations

import os

from gpuleash.model import TASK_BITS, Process, Step
from gpuleash.node import accounts, proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Mapping

MOST_ROUNDS = 64
WIDEST_WINDOW = 4096  # Past this many new pids, listing /proc again is cheaper than trying each.
FORKS_UNDER_WAY = 16  # A fork takes its pid before it shows in /proc.
MOST_SINGLE_READS = 64  # Past this many, a live step's processes are mostly orphans or only children.
LIST_SECONDS = 2.0  # An old process can become one to look at: by losing its parent, or its mark.


def stepd_above(process: Process, tree: dict[int, Process]) -> tuple[Process, Process | None]:
    """Add the process's ancestors to `tree`, up to a slurmstepd. Returns it with its present parent, and that one."""
    line = [process]
    while (parent := _parent_of_last(line, tree)) and all(parent.pid != each.pid for each in line):
        if parent.is_stepd and parent.start is None:
            parent = _with_identity(parent)
        line.append(parent)
        if parent.is_stepd:
            break
    tree.update({each.pid: each for each in line[1:]})
    return line[0], line[-1] if len(line) > 1 and line[-1].is_stepd else None


def _parent_of_last(line: list[Process], tree: Mapping[int, Process]) -> Process | None:
    """If its parent has just ended, the last of the line is given its new one."""
    try:
        while line[-1].ppid > 1:
            if parent := tree.get(line[-1].ppid) or proc.process(line[-1].ppid):
                return parent
            again = proc.process(line[-1].pid)
            if again is None or again.ppid == line[-1].ppid:
                break
            line[-1] = line[-1].but(ppid=again.ppid)
    except PermissionError:
        pass
    return None


def _with_identity(stepd: Process) -> Process:
    """A slurmstepd is its pid and its start time."""
    stat = proc.stat(stepd.pid)
    return stepd.but(start=stat.start if stat else 0, mark=proc.mark_of(stepd.pid) or 0)


class Walk:
    def __init__(self) -> None:
        self._newest, self._listed_at = 0, 0.0
        self._listed_for: object = None
        self.found: dict[int, Process] = {}
        self.tree: dict[int, Process] = {}  # What was found, with its ancestors.
        self.denied = 0
        self.complete = False

    def run(
        self,
        steps: Mapping[int, Step],
        sought: frozenset[int],
        live: frozenset[int],
        seeks_unmarked: Callable[[int], bool] | None,
        everything: bool = False,
        also: Iterable[int] = (),
    ) -> None:
        """Find the processes of the `sought` steps, those of no step whose uid passes `seeks_unmarked`, and `also`.

        With `everything`, what runs under any slurmstepd is found too. The first pass lists /proc. Later ones look
        at what was found, and at pids handed out since.
        """
        self._steps, self._sought, self._seeks_unmarked, self._everything = steps, sought, seeks_unmarked, everything
        self._sought_stepds = {steps[step].stepd for step in sought}
        self._other_stepds = set() if everything else {steps[step].stepd for step in live} - self._sought_stepds
        is_stale = proc.now() > self._listed_at + LIST_SECONDS
        self._has_just_listed = is_stale or self._listed_for != (sought, sought & live)
        if self._has_just_listed:
            self._listed_for, self._listed_at, self._newest = (sought, sought & live), proc.now(), 0
        earlier = list(self.found)
        self.found, self.tree, self.denied = {}, {}, 0
        self._accounted, self._expanded, self._read_singly = set[int](), set[int](), dict[int, int]()
        for pid in also:
            self._visit(pid, wanted=True)
        for pid in earlier:
            self._visit(pid)
        self.complete = self._follow_new_pids()

    def narrow_to(self, pids: Collection[int]) -> None:
        """Forget the rest of what was found, until /proc is next listed."""
        self.found = {pid: self.found[pid] for pid in pids}
        self._listed_at = proc.now() if self._has_just_listed else self._listed_at  # The narrowing took time too.

    def _follow_new_pids(self) -> bool:
        """Returns whether it caught up with them.

        A process that forks and exits in a loop is gone by the time its listed pid is read. So each round is followed
        by one over the pids handed out meanwhile, oldest first, until a round has nothing to follow.
        """
        recheck = True  # A process that has gone may have had a fork under way, which no list of /proc had.
        for number in range(MOST_ROUNDS):
            known, self._newest = self._newest, proc.last_pid()
            if known == 0 or not 0 <= self._newest - known <= WIDEST_WINDOW:  # The first round, or pids have wrapped.
                recheck = self._visit_every_pid()
                if not self._newest:  # The kernel does not say which pids are new.
                    return True
            elif self._visit_pids_after(known, recheck, is_early=number <= 1):
                recheck = False
            else:
                return True
        return False

    def _visit_every_pid(self) -> bool:
        self._accounted = set(proc.kernel_threads())
        for stepd, _ in self._other_stepds:  # One read accounts for a running step's tasks and canaries.
            self._accounted.update([stepd, *proc.children(stepd)])
        return self._visit_all(proc.pids())

    def _visit_pids_after(self, known: int, recheck: bool, is_early: bool) -> bool:
        if known == self._newest and not recheck:
            return False
        self._accounted.difference_update(range(known + 1, self._newest + 1))
        first = known + 1 - (FORKS_UNDER_WAY if recheck or is_early else 0)
        return self._visit_all(range(max(1, first), self._newest + 1))

    def _visit_all(self, pids: Iterable[int]) -> bool:
        """Returns whether any of them may have children that are yet to be found."""
        unknown = (pid for pid in pids if pid not in self._accounted and pid not in self.found)
        return sum(map(self._visit, unknown)) > 0

    def _visit(self, pid: int, wanted: bool = False) -> bool:
        """Returns whether the process may have children that are yet to be found. One that has gone may."""
        try:
            mark = proc.mark_of(pid) if self._steps else 0
            if mark is None:
                return True
            if not (wanted or self._is_worth_reading(pid, self._steps.get(mark >> TASK_BITS))):
                return False
            return self._read(pid, mark, wanted)
        except proc.GONE:
            return True
        except PermissionError:
            self.denied += 1
            return False

    def _is_worth_reading(self, pid: int, step: Step | None) -> bool:
        if step is None:
            return self._seeks_unmarked is not None and self._seeks_unmarked(os.stat(f"/proc/{pid}").st_uid)
        if step.id in self._sought:
            return True
        # Finding a parent costs several times what the mark did, and pays only if that has many children.
        self._read_singly[step.id] = self._read_singly.get(step.id, 0) + 1
        return self._read_singly[step.id] <= MOST_SINGLE_READS or os.stat(f"/proc/{pid}").st_uid != step.uid

    def _read(self, pid: int, mark: int, wanted: bool) -> bool:
        process = proc.process(pid, mark if self._steps else proc.mark_of(pid) or 0)
        if process is None or process.dead:
            return True
        if process.is_thread:
            return False
        process, stepd = stepd_above(process, self.tree)
        process, step = _with_its_step(process, self._steps.get(mark >> TASK_BITS))
        sought = self._is_sought(process, step, stepd)
        if sought or wanted:
            self.found[pid] = self.tree[pid] = process
        else:
            self._pass_over_siblings(process, step, stepd)
        return sought and not (stepd and self._everything)

    def _is_sought(self, process: Process, step: Step | None, stepd: Process | None) -> bool:
        if stepd and not self._is_an_impostor(stepd):
            return self._everything or stepd.key in self._sought_stepds
        if step:
            return step.id in self._sought
        return self._seeks_unmarked is not None and self._seeks_unmarked(process.uid)

    def _pass_over_siblings(self, process: Process, step: Step | None, stepd: Process | None) -> None:
        """One read accounts for all that the same step's process has started. Any that it lacks are read one by one."""
        if process.ppid not in self._expanded:
            self._expanded.add(process.ppid)
            if stepd or (step and (proc.mark_of(process.ppid) or 0) >> TASK_BITS == step.id):
                self._accounted.update(proc.children(process.ppid))

    def _is_an_impostor(self, stepd: Process) -> bool:
        """A job of root's can take slurmstepd's name. Then its program has to tell, once it is examined."""
        step = self._steps.get(stepd.step_id)
        return step is not None and step.uid == 0 and step.id in self._sought


def _with_its_step(process: Process, marked: Step | None) -> tuple[Process, Step | None]:
    """A mark counts only for the step's own user, whose rootless containers have uids of their own."""
    if marked is None or marked.uid == process.uid:
        return process, marked
    if accounts.owns_subuid(marked.uid, marked.user, process.uid):
        return process.but(uid=marked.uid), marked
    return process, None
