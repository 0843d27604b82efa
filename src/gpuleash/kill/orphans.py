"""An orphan is a process that has lost the parent which started it. It counts, with all below it, if any of them pins
a GPU.

While its job or session runs, an orphan looks the same whether its parent crashed or detached it on purpose. So it is
ended only at its user's wish: always under ReapAt=parent, or once by `reap --orphans` (on_request.py).
"""

from __future__ import annotations

from collections.abc import Mapping

from gpuleash.kill import owner, unmarked
from gpuleash.model import COMMAND_RUNS, END, MARK, SEEN, Decision, Process, Snapshot
from gpuleash.scan import gpus

Tree = list[Decision]  # An orphan, and then all that is below it.


def find(decisions: Mapping[int, Decision], snapshot: Snapshot) -> list[Tree]:
    """Returns each orphan that pins a GPU or is above a process that does, with all that is below it."""
    tops = (_orphan_at_or_above(each.process, decisions, snapshot) for each in decisions.values() if each.pins)
    return trees_of({top.pid for top in tops if top}, decisions, snapshot)


def trees_of(tops: set[int], decisions: Mapping[int, Decision], snapshot: Snapshot) -> list[Tree]:
    """Returns a tree for each of these pids. A process is in the tree of the highest of them that it is at or below."""
    trees: dict[int, Tree] = {}
    lines = [[each.pid for each in _line_above(one.process, snapshot)] for one in decisions.values()] if tops else []
    for line in sorted(lines, key=len):
        if above := [pid for pid in line if pid in tops]:
            trees.setdefault(above[-1], []).append(decisions[line[0]])
    return list(trees.values())


def _line_above(process: Process, snapshot: Snapshot) -> list[Process]:
    """Returns the process and its user's processes above it, as far as the top of its terminal or its container.

    Whatever hosts a terminal or a container, as tmux does, is an orphan too, and the work inside is not its own.
    """
    line = [process]
    for above in snapshot.ancestors(process):
        last = line[-1]
        is_hosted = (last.terminal and last.leads_session) or (last.contained and not above.contained)
        if above.uid != process.uid or is_hosted or was_adopted(last, snapshot):
            break
        line.append(above)
    return line


def was_adopted(process: Process, snapshot: Snapshot) -> bool:
    """Returns whether it is an orphan, or may be: in a container, PID 1 both starts processes and adopts them."""
    is_the_command = snapshot.command is not None and process.pid == snapshot.command.pid
    return not is_the_command and (process.ppid in snapshot.adopters or unmarked.is_orphan(process, snapshot))


def _orphan_at_or_above(holder: Process, decisions: Mapping[int, Decision], snapshot: Snapshot) -> Process | None:
    top = _line_above(holder, snapshot)[-1]
    if top.pid not in decisions or top.pid in snapshot.own or not was_adopted(top, snapshot):
        return None
    return None if _is_a_system_service(top, holder, decisions[top.pid], snapshot) else top


def _is_a_system_service(top: Process, holder: Process, whose: Decision, snapshot: Snapshot) -> bool:
    """Returns whether a system account's process is a service, and so no orphan.

    Every service is PID 1's child. Those such as DCGM use no CUDA, and those such as sshd only start what does.
    """
    if snapshot.is_a_person(top.uid) or whose.job or snapshot.command:
        return False
    uses_cuda = "nvidia-uvm" in holder.devices or bool(holder.blocked_writing)
    return not uses_cuda or (top.leads_session and not top.devices)


def only_inherited_its_gpu(decision: Decision, snapshot: Snapshot) -> bool:
    """Returns whether it is a fork with no CUDA context of its own. It keeps its maker's memory, and cannot use it."""
    process = decision.process
    return process.forked and "nvidia-uvm" in process.devices and not gpus.has_own_context(process, snapshot)


def ended_for_losing_their_parent(decisions: Mapping[int, Decision], snapshot: Snapshot) -> dict[int, Decision]:
    """Returns, by pid, the decisions that ReapAt=parent changes. One that has been found stays a leftover."""
    covered = {pid: each for pid, each in decisions.items() if _goes_with_its_parent(each, snapshot)}
    found = {each.process.pid for tree in find(covered, snapshot) for each in tree}
    found |= {pid for pid, each in covered.items() if owner.was_or_follows_a_leftover(each.process, snapshot)}
    return {pid: _ended(covered[pid], snapshot) for pid in found}


def _goes_with_its_parent(decision: Decision, snapshot: Snapshot) -> bool:
    """Returns whether ReapAt=parent holds for it, and nothing else has made it a leftover."""
    if decision.action == END:
        return False
    if snapshot.command:
        return snapshot.command.ended_at == COMMAND_RUNS
    step = decision.step
    if step is None or decision.evidence != MARK or step.id not in snapshot.live:
        return False
    return owner.reap_at([step], decision.settings) == "parent"


def _ended(orphan: Decision, snapshot: Snapshot) -> Decision:
    seen = snapshot.note(orphan.process, SEEN)
    return orphan.but(action=END, reason="parent-gone", since=seen.time if seen else snapshot.now, asked_for=True)
