"""What is never signalled, and who may have the rest signalled."""

from __future__ import annotations

from gpuleash.model import CANNOT_SEE, DESCENT, END, EXEMPT, MARK, REPORT, SPARE, Decision, Occasion, Process, Snapshot

SLURM_PROGRAMS = ("slurmd", "slurmstepd", "slurmctld", "slurmdbd", "slurmscriptd")
MPS_DAEMON = "nvidia-cuda-mps"  # The kernel cuts the name short.


def unless_exempt(decision: Decision, snapshot: Snapshot) -> Decision:
    """Returns the decision, or one that spares the process because it is exempt, or may be."""
    if reason := _exemption(decision, snapshot):
        return decision.but(action=SPARE, evidence=EXEMPT, reason=reason, is_out_of_scope=False)
    if decision.action != END:
        return decision
    if decision.process.start is None:  # It has no identity to signal.
        return decision.but(action=CANNOT_SEE, reason="unreadable")
    if _may_be_exempt(decision, snapshot):
        return decision.but(action=CANNOT_SEE, evidence=EXEMPT, reason="maybe-exempt")
    if _is_a_system_daemon(decision, snapshot):
        return decision.but(action=REPORT, reason="unowned")
    return decision


def _exemption(decision: Decision, snapshot: Snapshot) -> str | None:
    process = decision.process
    if process.pid == 1 or process.pid in snapshot.own or _is_slurms(decision, snapshot):
        return "system"
    if any(_is_exempt_user(decision, snapshot)) or _runs_an_exempt_program(decision, snapshot):
        return "exempt"
    if decision.step is None and _is_the_systems_mps_server(process, snapshot):
        return "mps-server"
    return None


def _is_slurms(decision: Decision, snapshot: Snapshot) -> bool:
    """Returns whether it is one of Slurm's daemons, or their helper.

    Under slurmstepd, so is all of root's but root's step.
    """
    if decision.process.uid != 0:
        return False
    for each in snapshot.with_ancestors(decision.process):
        if each.uid == 0 and each.program_name in SLURM_PROGRAMS:
            in_roots_step = each.is_stepd and decision.step is not None and decision.step.uid == 0
            return each is decision.process or not in_roots_step
    return False


def _is_exempt_user(decision: Decision, snapshot: Snapshot) -> list[bool | None]:
    """Returns for each entry of ExemptUsers whether it means the process's user, or None if that is unknown."""
    answers = snapshot.exempt_as.get(decision.process.uid, {})
    return [answers.get(entry) for entry in decision.settings.exempt_users]


def _runs_an_exempt_program(decision: Decision, snapshot: Snapshot) -> bool:
    """Returns whether ExemptPrograms names its program or its script, or those of a process above it."""
    named = decision.settings.exempt_programs
    paths = {*named, *(snapshot.real_paths.get(path, path) for path in named)}
    line = snapshot.with_ancestors(decision.process)
    return any(each.program in paths or each.script in paths for each in line)


def _is_the_systems_mps_server(process: Process, snapshot: Snapshot) -> bool:
    parent = snapshot.tree.get(process.ppid)
    return parent is not None and parent.name == MPS_DAEMON and not snapshot.is_a_person(parent.uid)


def _may_be_exempt(decision: Decision, snapshot: Snapshot) -> bool:
    process = decision.process
    program_is_unknown = not process.exiting and (process.program is None or bool(process.unseen))
    return None in _is_exempt_user(decision, snapshot) or (
        program_is_unknown and bool(decision.settings.exempt_programs)
    )


def _is_a_system_daemon(decision: Decision, snapshot: Snapshot) -> bool:
    """Returns whether it has to be spared as a system account's.

    A system account's process goes only if it surely came from a job, or if it was asked for.
    """
    surely_a_jobs = decision.evidence in (DESCENT, MARK)
    return not (snapshot.is_a_person(decision.process.uid) or surely_a_jobs or decision.asked_for)


def may_signal(decision: Decision, occasion: Occasion) -> bool:
    """Returns whether this hook or command may signal the process."""
    is_the_callers = occasion.user in (None, decision.process.uid)
    return decision.action == END and is_the_callers and decision.settings.mode in occasion.signals_under
