"""What is never signalled, and who may have the rest signalled."""

import pytest

from gpuleash.hooks import table
from gpuleash.model import EXEMPT, MARK, TERM, Settings
from lab.scene import (
    ANA,
    BEN,
    EPILOG,
    NOW,
    answer,
    decisions,
    helper,
    job,
    noted,
    process,
    scene,
    step,
    stepd,
    verdicts,
)

OVER = step(), job(ended=NOW)
ROOTS_JOB = step(uid=0), job(ended=NOW, uid=0)
ENDS = "end job-over"


def roots(pid, name, **facts):
    return helper(pid, of=0, uid=0, name=name, program=f"/usr/sbin/{name}", **facts)


def users(**answers):
    return {"settings": {"exempt_users": tuple(answers)}, "exempt_as": {ANA: answers}}


def programs(*paths, **facts):
    return {"settings": {"exempt_programs": paths}} | facts


def roots_with_no_job(unowned):
    return {"settings": {"unowned": unowned}, "jobs_of": {0: frozenset({1})}, "jobs_asked_at": NOW}


# What pid 100 is, at an Epilog.
TABLE = {
    "what the sweep was started from": ([process(), *OVER], {"own": frozenset({100})}, "spare system"),
    "one whose start time cannot be read": ([process(start=None), *OVER], {}, "cannot-see unreadable"),

    "slurmd, restarted from a job of root's": ([roots(100, "slurmd", mark=1 << 16), *ROOTS_JOB], {}, "spare system"),
    "slurmd's helper": ([process(uid=0, ppid=9), roots(9, "slurmd"), *ROOTS_JOB], {}, "spare system"),
    "root's helper under a user's slurmstepd": ([process(uid=0, ppid=11), stepd(), *OVER], {}, "spare system"),
    "the same with no record": ([process(uid=0, ppid=11), stepd()], {}, "spare system"),
    "what is left of root's own step": ([process(uid=0, ppid=11), stepd(), *ROOTS_JOB], {}, ENDS),
    "a user's process under slurmd": ([process(ppid=9), roots(9, "slurmd"), *OVER], {}, ENDS),
    "a user's program that is named slurmd": ([process(program="/tmp/slurmd"), *OVER], {}, ENDS),
    "root's process below one": ([process(uid=0, ppid=101), helper(program="/tmp/slurmd"), *ROOTS_JOB], {}, ENDS),

    "a holder of root's job": ([process(uid=0), *ROOTS_JOB], {}, ENDS),
    "root's daemon under Unowned=report": ([process(of=0, uid=0), *ROOTS_JOB], {}, "report unowned"),
    "under Unowned=adopt": ([process(of=0, uid=0), *ROOTS_JOB], roots_with_no_job("adopt"), "report unowned"),
    "under Unowned=reap": ([process(of=0, uid=0), *ROOTS_JOB], roots_with_no_job("reap"), "report unowned"),
    "one that names a finished job": ([process(of=0, uid=0, job=1), *ROOTS_JOB], {}, "report unowned"),
    "one with a user's mark": ([process(uid=0), *OVER], {}, "report unowned"),
    "one with a note of a SIGTERM": (
        [process(of=0, uid=0), *OVER], {"history": noted(TERM, process())}, "report unowned",
    ),
    "nobody's": ([process(of=0, uid=65534, job=1), *OVER], {}, "report unowned"),

    "the system's MPS server": ([process(of=0, ppid=9), roots(9, "nvidia-cuda-mps")], {}, "spare mps-server"),
    "the child of another daemon": ([process(of=0, ppid=9), roots(9, "dockerd")], {}, "report unowned"),
    "a user's MPS server": ([process(of=0, ppid=101), helper(of=0, name="nvidia-cuda-mps")], {}, "report unowned"),
    "a job's MPS server": ([process(ppid=9), roots(9, "nvidia-cuda-mps"), *OVER], {}, ENDS),

    "an exempt user's": ([process(), *OVER], users(ben=False, ana=True), "spare exempt"),
    "a member's of an exempt group": ([process(), *OVER], users(**{"@7000": True, "gone": None}), "spare exempt"),
    "another user's": ([process(), *OVER], users(ben=False, gone=False), ENDS),
    "one who may be exempt": ([process(), *OVER], users(ben=False, gone=None), "cannot-see maybe-exempt"),
    "one who was not looked up": ([process(), *OVER], users(ben=False) | {"exempt_as": {}}, "cannot-see maybe-exempt"),
    "the task of one who may be": ([process(ppid=11), step(ended=None), stepd()], users(gone=None), "spare step-live"),
    "a user who is exempt in the job's partition": (
        [process(), step(), job(ended=NOW, partition="p")],
        users(ana=True) | {"settings": {"partitions": {"p": Settings(exempt_users=("ana",))}}}, "spare exempt",
    ),
    "or only in another": (
        [process(), step(), job(ended=NOW, partition="q")],
        users(ana=True) | {"settings": {"partitions": {"p": Settings(exempt_users=("ana",))}}}, ENDS,
    ),

    "an exempt program": ([process(program="/bin/server"), *OVER], programs("/bin/server"), "spare exempt"),
    "its child": ([process(ppid=101), helper(program="/bin/server"), *OVER], programs("/bin/server"), "spare exempt"),
    "not its parent": ([process(), helper(ppid=100, program="/bin/server"), *OVER], programs("/bin/server"), ENDS),
    "one that is named by a link": (
        [process(program="/v2/server"), *OVER], programs("/bin/server", real_paths={"/bin/server": "/v2/server"}),
        "spare exempt",
    ),
    "not one of the same name elsewhere": ([process(program="/tmp/server"), *OVER], programs("/bin/server"), ENDS),
    "an exempt script": ([process(script="/opt/serve.py"), *OVER], programs("/opt/serve.py"), "spare exempt"),
    "its worker": (
        [process(ppid=101), helper(script="/opt/serve.py"), *OVER], programs("/opt/serve.py"), "spare exempt",
    ),
    "not another script of that interpreter": (
        [process(script="/opt/train.py"), *OVER], programs("/opt/serve.py"), ENDS,
    ),
    "one whose program cannot be read": (
        [process(program=None), *OVER], programs("/bin/server"), "cannot-see maybe-exempt",
    ),
    "one whose script may not have been": (
        [process(unseen="denied"), *OVER], programs("/opt/serve.py"), "cannot-see maybe-exempt",
    ),
    "the same where no program is exempt": ([process(program=None), *OVER], {}, ENDS),
    "one that has no program because it is exiting": (
        [process(program=None, exiting=True), *OVER], programs("/bin/server"), ENDS,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLE)
def test_verdict(name):
    things, options, expected = TABLE[name]
    assert verdicts(scene(*things, **EPILOG, **options))[100] == expected


def test_a_slurmstepd_is_spared_even_within_a_finished_step_of_roots():
    inner = roots(100, "slurmstepd", ppid=11)
    assert verdicts(scene(inner, stepd(), *ROOTS_JOB, **EPILOG, processes={100: inner})) == {100: "spare system"}


def test_pid_1_is_spared_though_it_has_the_mark_of_a_finished_job():
    found = verdicts(scene(process(1, ppid=0), process(2, ppid=0), *OVER, **EPILOG))
    assert found == {1: "spare system", 2: ENDS}


@pytest.mark.parametrize(("is_exempt", "evidence"), [(True, EXEMPT), (None, EXEMPT), (False, MARK)])
def test_the_log_gives_an_exemption_as_the_evidence(is_exempt, evidence):
    assert decisions(scene(process(), step(), **users(ana=is_exempt)))[100].evidence == evidence


# Whether ana's leftover may be signalled: by the mode, and by what the call says.
MAY_SIGNAL = {
    "enforce": ("enforce", {}, True),
    "warn": ("warn", {}, False),
    "audit": ("audit", {}, False),
    "off": ("off", {}, False),
    "--force under enforce": ("enforce", {"force": True}, True),
    "--force under warn": ("warn", {"force": True}, True),
    "--force under audit": ("audit", {"force": True}, True),
    "--force under off": ("off", {"force": True}, False),
    "--dry-run": ("enforce", {"dry_run": True, "force": True}, False),
    "a hook that only looks": ("enforce", {"ends": False}, False),
    "ana, without root": ("enforce", {"only_uid": ANA}, True),
    "ben, without root": ("enforce", {"only_uid": BEN, "force": True}, False),
}


@pytest.mark.parametrize("name", MAY_SIGNAL)
def test_who_may_signal(name):
    mode, call, expected = MAY_SIGNAL[name]
    options = {
        "hook": table.REAP,
        "call": call,
        "settings": {"mode": mode},
        "answers": {1: answer("FAILED", ended=90.0)},
    }
    decision = decisions(scene(process(), step(), **options))[100]
    assert (decision.action, decision.enforced) == ("end", expected)


# Whether a job of partition p has its leftover signalled.
PARTITIONS = {
    "its partition is off": ("enforce", {"p": "off"}, False),
    "only another is": ("enforce", {"q": "off"}, True),
    "its partition enforces on a site that warns": ("warn", {"p": "enforce"}, True),
    "only another does": ("warn", {"q": "enforce"}, False),
}


@pytest.mark.parametrize("name", PARTITIONS)
def test_the_mode_is_that_of_the_leftovers_own_job(name):
    mode, partitions, expected = PARTITIONS[name]
    settings = {"mode": mode, "partitions": {name: Settings(mode=each) for name, each in partitions.items()}}
    things = process(), step(), job(ended=NOW, partition="p"), job(2, partition="q", uid=BEN)
    snapshot = scene(*things, hook=table.PROLOG, call={"job": 2, "step": None}, settings=settings)
    assert decisions(snapshot)[100].enforced == expected
