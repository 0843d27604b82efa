"""Who has to wait for it?"""

import pytest

from gpuleash.hooks import table, wait
from gpuleash.kill import rule
from gpuleash.kill.timing import Timing
from gpuleash.model import SEEN, GpuMemory, Site
from lab.scene import ALL_GPUS, CRASH, EPILOG, NOW, helper, job, noted, nvml, process, scene, step, stepd

OVER = step(keep=True), job(ended=NOW, gpus="0")


def prolog(gpus, **facts):
    return {"hook": table.PROLOG, "call": {"job": 2, "step": None, "gpus": gpus}} | facts


TABLE = {
    "an Epilog, for a holder": (process(), EPILOG, True),
    "not for long under PrologFlags=Serial": (process(), EPILOG | {"site": Site(serial=True), "now": NOW + 2}, False),
    "not if NVML shows that it pins nothing": (process(), EPILOG | {"memory": GpuMemory()}, False),
    "unless NVML lists it": (process(), EPILOG | {"memory": GpuMemory(listed={100: frozenset({0})})}, True),
    "or its GPU has memory that no pid explains": (
        process(),
        EPILOG | {"memory": GpuMemory(unexplained=frozenset({0}))},
        True,
    ),
    "NVML says nothing of AMD's": (process(devices=frozenset({"kfd"})), EPILOG | {"memory": GpuMemory()}, True),
    "not if the GPU's memory is a running job's": (process(devices=ALL_GPUS), EPILOG | nvml({200: [0]}), False),
    "for one that is exiting": (helper(exiting=True), EPILOG | nvml(unexplained=[0]), True),
    "not for what has no GPU, and a grace ahead": (helper(), EPILOG, False),
    "but for what is about to go": (helper(), EPILOG | {"settings": {"grace_seconds": 2}}, True),
    "and only for five seconds": (helper(), EPILOG | {"settings": {"grace_seconds": 2}, "now": NOW + 5}, False),
    "a Prolog, for its own GPU": (process(), prolog("0,1"), True),
    "not for another": (process(), prolog("1"), False),
    "not if it has none": (process(), prolog(""), False),
    "not for what has no GPU": (helper(), prolog("0"), False),
    "for one that names no GPU": (process(devices=frozenset({"nvidiactl"})), prolog("1"), True),
    "for any where Slurm hands none out": (process(), prolog("", site=Site()), True),
    "for any where the indexes are not known": (process(), prolog("1", site=Site(gres=True)), True),
    "for one that cannot be read": (helper(unseen="denied"), prolog("1"), True),
    "unless NVML explains all the memory": (helper(unseen="denied"), prolog("1") | nvml(), False),
    "not for a rank that only has its GPU open": (process(devices=ALL_GPUS), prolog("1") | nvml({100: [0]}), False),
    "by Slurm's index, not the minor": (process(), prolog("0", site=Site(gres=True, minors=(2, 3))), False),
}


@pytest.mark.parametrize("name", TABLE)
def test_who_waits(name):
    leftover, options, expected = TABLE[name]
    snapshot = scene(leftover, *OVER, **options)
    (signal,) = Timing().plan(rule.decide(snapshot), snapshot)
    assert wait.is_in_the_way(signal, snapshot) == expected


def before_step(gpus):
    """Step 2 of the same job is about to start, with these GPUs."""
    return [step(2, ended=None, gpus=gpus), stepd(2)], {"hook": table.BEFORE_STEP, "call": {"step": 2}}


# Whether the caller waits for what step 1 left on GPU 0, or with no GPU, while its job runs on.
WITHIN_A_JOB = {
    "the step's end, for a holder": (process(), ([], {}), True),
    "not for a leftover with no GPU": (helper(100), ([], {}), False),
    "a failed task's hook, for nothing": (process(), ([], CRASH), False),
    "another job's Epilog, for nothing": (process(), ([], {"hook": table.EPILOG, "call": {"job": 2}}), False),
    "the next step, for its own GPU": (process(), before_step("0"), True),
    "not for another": (process(), before_step("1"), False),
    "nor for a leftover with no GPU": (helper(100), before_step("0"), False),
    "for one on a GPU that the job did not ask Slurm for": (
        process(devices=frozenset({"nvidia3"})), before_step(""), True,
    ),
    "a command, for all": (helper(100), ([], {"hook": table.REAP}), True),
}  # fmt: skip


@pytest.mark.parametrize("name", WITHIN_A_JOB)
def test_who_waits_within_a_job(name):
    leftover, (things, options), expected = WITHIN_A_JOB[name]
    snapshot = scene(leftover, step(gpus="0"), job(gpus="0,1"), *things, history=noted(SEEN, leftover), **options)
    (signal,) = Timing().plan(rule.decide(snapshot), snapshot)
    assert wait.is_in_the_way(signal, snapshot) == expected


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        (prolog("0"), 15),
        (prolog("0", site=Site(srun_patience=6)), 3),
        (prolog("0", site=Site(serial=True)), 2),
        (EPILOG | {"site": Site(serial=True)}, 5),
        (EPILOG, 120),
        (EPILOG | {"site": Site(epilog_timeout=20)}, 15),
        (prolog("0", site=Site(prolog_timeout=12)), 7),
        ({"call": {"limit": 5}}, 4.5),
        ({"call": {"limit": 0.5}}, 0.25),
    ],
)
def test_the_longest_wait(options, seconds):
    assert wait.latest_release(scene(**options)) == NOW + seconds


@pytest.mark.parametrize(
    ("memory", "expected"),
    [(nvml(unexplained=[1]), False), (nvml(unexplained=[1, 2]), True), (nvml({100: [1]}), True), ({}, True)],
    ids=["host pids", "and a GPU that is nobody's", "listed", "no NVML"],
)
def test_an_epilog_does_not_wait_for_memory_that_may_be_a_running_jobs(memory, expected):
    snapshot = scene(process(devices=ALL_GPUS - {"nvidia0"}), *OVER, job(2, gpus="1"), **EPILOG, **memory)
    (signal,) = Timing().plan(rule.decide(snapshot), snapshot)
    assert wait.is_in_the_way(signal, snapshot) == expected
