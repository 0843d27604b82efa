"""A process that is exiting shows no fds, while the driver may take half a minute to free its GPU."""

import pytest

from gpuleash.hooks import table, wait
from gpuleash.kill import drain
from gpuleash.model import Site
from lab.scene import (
    ALL_GPUS,
    EPILOG,
    GPU0,
    GPU1,
    HEALTH,
    NOW,
    decisions,
    helper,
    job,
    nvml,
    scene,
    schedule,
    step,
    stepd,
)

EXITING = helper(100, exiting=True, program=None)
OVER = step(keep=True), job(ended=NOW, gpus="0")
SCOPE_GPU = {"settings": {"scope": "gpu"}}
NOTHING = frozenset()

# Its verdict, and what it pins.
TABLE = {
    "where NVML lists it": (OVER, EPILOG | nvml({100: [1]}, unexplained=[0, 1]), "end job-over", GPU1),
    "else its job's GPUs that have an unexplained pid": (OVER, EPILOG | nvml(unexplained=[0, 1]), "end job-over", GPU0),
    "none of them has": (OVER, EPILOG | nvml(unexplained=[1]), "spare no-gpu", NOTHING),
    "all its job's, until NVML has answered": (OVER, EPILOG, "end job-over", GPU0),
    "any, if its job's are not known": (OVER, EPILOG | {"site": Site()}, "end job-over", ALL_GPUS),
    "its job had none": ((OVER[0], job(ended=NOW)), EPILOG, "spare no-gpu", NOTHING),
    "at its step's end": ((step(), job(gpus="0")), {}, "end step-over", GPU0),
    "not if it was seen with no GPU then": (
        (step(), job(gpus="0")), {"had_no_gpu": frozenset({EXITING.key})}, "spare no-gpu", NOTHING,
    ),
    "nor long after that step": ((step(), job(gpus="0")), HEALTH, "spare no-gpu", NOTHING),
    "in a running step, only by NVML's word": (
        (step(ended=None), stepd(), job(gpus="0")), HEALTH, "spare step-live", NOTHING,
    ),
    "which names it": ((step(ended=None), stepd(), job(gpus="0")), HEALTH | nvml({100: [0]}), "spare step-live", GPU0),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLE)
def test_what_it_pins(name):
    things, options, verdict, pins = TABLE[name]
    found = decisions(scene(EXITING, *things, **options, **SCOPE_GPU))[100]
    assert (f"{found.action} {found.reason}", found.pins) == (verdict, pins)


@pytest.mark.parametrize("things", [OVER, (step(), job(gpus="0"))], ids=["job", "step"])
def test_it_takes_no_daemon_along(things):
    assert decisions(scene(EXITING.but(ppid=101), helper(), *things, **SCOPE_GPU))[101].action == "spare"


def test_it_gets_no_sigterm_and_sigkill_only_to_start_the_clock_of_a_drain():
    assert schedule(EXITING, *OVER, **EPILOG) == {100: [("KILL", 30)]}


@pytest.mark.parametrize(("memory", "drains"), [(nvml(unexplained=[0]), True), ({}, False)], ids=["NVML", "none"])
def test_one_that_was_never_seen_to_hold_a_gpu_drains_the_node_only_on_nvmls_word(memory, drains):
    assert drain.is_grounds(decisions(scene(EXITING, *OVER, **EPILOG, **memory))[100]) == drains


@pytest.mark.parametrize(
    ("options", "waits"),
    [
        (nvml({100: [0]}), True),
        (nvml(unexplained=[0]), False),
        (nvml({100: [0]}) | {"now": NOW + 60}, False),
        (nvml({100: [0]}) | {"settings": {"mode": "audit"}}, False),
    ],
    ids=["listed", "not listed", "stuck", "audit"],
)
def test_a_job_waits_for_one_of_no_known_job_if_nvml_lists_it(options, waits):
    snapshot = scene(EXITING.but(mark=0), hook=table.PROLOG, **options)
    assert wait.may_soon_free_its_gpus(decisions(snapshot)[100], False, snapshot) == waits
