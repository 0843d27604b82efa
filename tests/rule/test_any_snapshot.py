"""The real loop, on snapshots that need make no sense and in which any fact may be unknown.

What must never get a signal is worked out here from the scene itself, with none of the rule's code.
"""

from random import Random

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuleash.hooks import table
from gpuleash.model import IN_USE, SEEN, TERM, TERM_ABOVE, UNKNOWN_PID, WORKED, Process, Request, Socket, Step
from lab.scene import (
    ALL_GPUS,
    ANA,
    BEN,
    GPU0,
    NOW,
    SITE,
    STUCK,
    WORKER,
    Disk,
    FakeSweep,
    answer,
    job,
    noted,
    nvml,
    process,
    scene,
    step,
    stepd,
)

HOOKS = [table.PROLOG, table.EPILOG, table.BEFORE_STEP, table.AFTER_TASK, table.AFTER_STEP, table.STEP_KILLED]
HOOKS += [table.DEAD_RANK, table.REAP, table.REAP_ORPHANS, table.HEALTH]
DAEMON_UID = 117
UIDS = [ANA, ANA, ANA, BEN, 0, 0, DAEMON_UID]
PIDS = [1, 100, 101, 102, 103]
SERVER = "/bin/server"  # What ExemptPrograms names, if anything.


def any_process(pick, pid):
    made = process(
        pid,
        of=pick(0, 0, 1, 1, 1, 2, 9),
        task=pick(0, 0, 1),
        started=pick(2, 20, 20, 95),
        ppid=pick(*[1] * 6, 11, 12, 77, *PIDS) if pid != 1 else 0,
        uid=pick(*UIDS),
        name=pick("python", "python", "a b", "systemd", "nvidia-cuda-mps"),
        program=pick(*["/bin/python"] * 5, None, SERVER, "/bin/tmux", "/sbin/slurmd"),
        script=pick(*[None] * 7, SERVER),
        devices=pick(GPU0, ALL_GPUS, ALL_GPUS, frozenset()),
        job=pick(None, 1, 2),
        handles_term=pick(False, False, True, None),
        sockets=pick(frozenset(), frozenset(), frozenset(), frozenset({1}), frozenset({2})),
    )
    odd = (
        {"unseen": "denied"},
        {"start": None},
        {"wakes": None},
        {"exiting": True},
        {"zombie": True},
        {"waits_for_work": True},
    )
    return made.but(**pick({}, {}, STUCK, STUCK | WORKER)).but(**pick(*[{}] * 8, *odd))


def any_records(pick, id, uid):
    """A job, one of its steps and that step's slurmstepd. Each may be missing, and they may disagree."""
    its_step = step(id, id, pick(None, None, 50.0, NOW), uid=uid, keep=pick(False, False, True))
    its_step = its_step.but(gpus=pick("", "0", "?", None), failures=pick((), (), ((0, 9, 60.0),)))
    its_job = job(id, pick(None, 8.0, 50.0, 50.0), uid=pick(uid, uid, None), began=pick(5.0, 5.0, 90.0, None))
    its_stepd = stepd(id, start=pick(5, 5, 5, 9000))
    return [each for each in (its_step, its_job, its_stepd) if pick(True, True, True, False)]


def any_options(pick, processes):
    hook, call = pick(*HOOKS), {"job": pick(1, 2), "step": pick(1, 2), "tasks": frozenset({0}), "limit": 5}
    if hook in (table.REAP, table.REAP_ORPHANS):
        call |= {"only_uid": pick(None, None, ANA), "force": pick(False, True), "dry_run": pick(False, False, True)}
    if hook is table.REAP_ORPHANS:  # Nothing has been chosen, so nothing has been asked for.
        call["request"] = Request(uid=pick(ANA, 0), job=pick(None, 1), pids=pick(frozenset(), frozenset({100})))
    states = None, answer("RUNNING"), answer("RUNNING", 89.0), answer("PENDING", None), answer("FAILED", ended=50.0)
    notes = (noted(pick(SEEN, SEEN, TERM, TERM_ABOVE, IN_USE, WORKED), each, 60.0) for each in processes)
    return {
        "hook": hook,
        "call": call,
        "settings": {
            "mode": pick(*["enforce"] * 9, "warn", "audit", "off"),
            "reap_at": pick("step", "step", "rank", "rank", "job"),
            "scope": pick("all", "all", "gpu"),
            "unowned": pick("report", "adopt", "reap"),
            "exempt_users": pick((), (), (), ("someone",)),
            "exempt_programs": pick((), (), (SERVER,)),
        },
        "exempt_as": {uid: pick({}, *({"someone": each} for each in (True, False, None))) for uid in sorted(set(UIDS))},
        "answers": {id: each for id in (1, 2) if (each := pick(*states, answer("GONE", None)))},
        "jobs_of": {uid: frozenset(pick((), (1,), (1, 2))) for uid in sorted(set(UIDS)) if pick(True, True, False)},
        "jobs_asked_at": NOW,
        "history": {name: note for each in notes if pick(False, True) for name, note in each.items()},
        "own": pick(frozenset(), frozenset(), frozenset({100})),
        "sockets": pick({}, {1: Socket(listens=True)}, {1: Socket(peers=(2,)), 2: Socket(peers=(1,), outbound=True)}),
        "clients": {2: (pick(UNKNOWN_PID, *PIDS),)},
        "site": pick(SITE, SITE, SITE.but(minors=None), SITE.but(cgroup=True), SITE.but(gres=False)),
        **pick({}, nvml(), nvml({100: [0]}, unexplained=[1])),
    }


def line_of(each, things):
    """The process and those above it."""
    by_pid, line = {thing.pid: thing for thing in things if isinstance(thing, Process)}, [each]
    while line[-1].ppid in by_pid and by_pid[line[-1].ppid] not in line:
        line.append(by_pid[line[-1].ppid])
    return line


def is_exempt(each, line, options):
    """Or may be."""
    chosen = options["settings"]
    if chosen["exempt_users"] and options["exempt_as"][each.uid].get("someone") is not False:
        return True
    named = any(SERVER in (above.program, above.script) for above in line)
    return bool(chosen["exempt_programs"]) and (named or (each.program is None and not each.exiting))


def is_allowed(each, options):
    call, mode = options["call"], options["settings"]["mode"]
    acts = mode == "enforce" or (call.get("force") and mode != "off")
    return acts and not call.get("dry_run") and call.get("only_uid") in (None, each.uid)


def check(each, things, options):
    """Fails unless this process may have a signal."""
    hook, call, line = options["hook"], options["call"], line_of(each, things)
    steps = {thing.id: thing for thing in things if isinstance(thing, Step)}
    keys = {thing.key for thing in things if isinstance(thing, Process)}
    its_stepd = next((above for above in line[1:] if above.name == "slurmstepd"), None)
    if its_stepd:
        its_step = next((one for one in steps.values() if one.stepd == its_stepd.key), None)
        assert its_step, "a task of a step that has no record"
    else:
        its_step = next((one for one in steps.values() if (one.id, one.uid) == (each.step_id, each.uid)), None)

    assert each.pid != 1, "PID 1"
    assert each.start is not None, "a process with no identity"
    assert each.pid not in options["own"], "what gpuleash was started from"
    assert not (each.uid == 0 and each.program == "/sbin/slurmd"), "slurmd"
    assert each.uid >= 1000 or its_step, "a system account's daemon"
    assert each.uid != 0 or its_step.uid == 0, "root's helper in a user's step"
    assert not is_exempt(each, line, options), "what is exempt"
    assert is_allowed(each, options), "what the mode or the caller's rights forbid"
    if its_step and its_step.ended is None and its_step.stepd in keys:
        is_this_step = call["step"] == its_step.id
        if its_stepd:
            assert hook is table.STEP_KILLED and is_this_step, "a running task"
        else:
            task_failed = each.task == 0 and (its_step.failures or (hook is table.AFTER_TASK and is_this_step))
            step_is_closing = hook is table.AFTER_STEP and is_this_step
            by_rank = hook is table.DEAD_RANK and options["settings"]["reap_at"] == "rank" and each.forked
            assert task_failed or step_is_closing or by_rank, "an orphan of a running step"


def signalled_in(random):
    """Sweeps one random scene until after the grace, checks each signal, and returns how many there were."""

    def pick(*choices):
        return random.choice(choices)

    processes = {pid: any_process(pick, pid) for pid in PIDS}
    things = [*processes.values(), *any_records(pick, 1, pick(ANA, ANA, ANA, 0)), *any_records(pick, 2, pick(*UIDS))]
    options, sent, disk, now = any_options(pick, processes.values()), [], Disk(), NOW
    disk.notes.update(options.pop("history"))
    sweep = FakeSweep(disk, lambda: now, lambda pid, *rest: sent.append(pid) or True)
    for now in (NOW, NOW + 40, NOW + 50):
        if not sweep.turn(scene(*things, now=now, **options)):
            break
    for pid in sent:
        check(processes[pid], things, options)
    return len(sent)


# Hypothesis gives the seed. To draw each of a scene's 130 facts from it would cost ten times as much as the rule does.
@given(st.randoms(use_true_random=True))
@settings(derandomize=True, database=None, deadline=None, max_examples=4000, suppress_health_check=list(HealthCheck))
def test_what_must_never_be_signalled_never_is(random):
    signalled_in(random)


def test_the_scenes_do_lead_to_signals():
    assert sum(bool(signalled_in(Random(seed))) for seed in range(200)) > 20
