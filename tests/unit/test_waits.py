"""4. Who has to wait for it?"""

import pytest

from gpuleash.hooks import table, wait
from gpuleash.kill import rule
from gpuleash.kill.timing import Timing
from gpuleash.model import GpuMemory, Site
from lab.scene import NOW, helper, job, process, scene, step

OVER = step(keep=True), job(ended=NOW, gpus="0")
EPILOG = {"hook": table.EPILOG}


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
    "by Slurm's index, not the minor": (process(), prolog("0", site=Site(gres=True, minors=(2, 3))), False),
}


@pytest.mark.parametrize("name", TABLE)
def test_who_waits(name):
    leftover, options, expected = TABLE[name]
    snapshot = scene(leftover, *OVER, **options)
    (signal,) = Timing().plan(rule.decide(snapshot), snapshot)
    assert wait.is_in_the_way(signal, snapshot) == expected


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        (prolog("0"), 15),
        (prolog("0", site=Site(srun_patience=6)), 3),
        (prolog("0", site=Site(serial=True)), 2),
        (EPILOG | {"site": Site(serial=True)}, 5),
        (EPILOG, 100),
        ({"call": {"limit": 5}}, 4.75),
    ],
)
def test_the_longest_wait(options, seconds):
    assert wait.latest_release(scene(**options)) == NOW + seconds
