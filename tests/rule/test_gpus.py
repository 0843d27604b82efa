"""Which GPUs does a process pin, which was a job given, and who is on one that it was not given?

Slurm's indexes 0, 1, 2 and 3 are /dev/nvidia0, 1, 3 and 2.
"""

import pytest

from gpuleash.hooks import table
from gpuleash.kill import owner, rule
from gpuleash.model import Job, Running, Site
from gpuleash.report import trespass
from gpuleash.scan import gpus
from lab.scene import (
    ALL_GPUS,
    ANA,
    BATCH,
    BEN,
    GPU0,
    GPU1,
    HEALTH,
    NOW,
    SITE,
    helper,
    job,
    nvml,
    process,
    scene,
    step,
    stepd,
)

RANK = process(devices=ALL_GPUS)
FORK = RANK.but(forked=True)
CONTROL_ONLY = process(devices=frozenset({"nvidiactl"}))

# What pid 100 pins.
PINS = {
    "with no NVML, all that it has open": ([RANK], {}, ALL_GPUS),
    "the GPU on which NVML lists it": ([RANK], nvml({100: [1]}), GPU1),
    "several": ([RANK], nvml({100: [0, 1]}), GPU0 | GPU1),
    "not also one with a dead pid's memory": ([RANK], nvml({100: [1]}, unexplained=[0]), GPU1),
    "a monitor, which NVML does not list": ([RANK], nvml({200: [1]}), set()),
    "a live rank's fork": ([FORK.but(ppid=101), RANK.but(pid=101)], nvml({101: [1]}), GPU1),
    "that fork's fork": ([FORK.but(ppid=102), FORK.but(pid=102, ppid=101), RANK.but(pid=101)], nvml({101: [1]}), GPU1),
    "not a program that the rank ran": ([RANK.but(ppid=101), RANK.but(pid=101)], nvml({101: [1]}), set()),
    "a dead rank's fork, the memory that no live pid explains": ([FORK], nvml({200: [0]}, unexplained=[1]), GPU1),
    "only where it has the GPU open": ([process(forked=True)], nvml(unexplained=[1]), set()),
    "a fork that has closed the GPU": ([helper(100, forked=True)], nvml(unexplained=[0]), set()),
    "one in a container whose pids NVML does not know": ([RANK], nvml(unexplained=[0, 1]), GPU0 | GPU1),
    "a pid that NVML names, and that has no GPU open": ([helper(100)], nvml({100: [0]}), set()),
    "a GPU that NVML cannot list, beside the one where it does": ([RANK], nvml({100: [1]}, unread=[0]), GPU0 | GPU1),
    "not if it is not open": ([process()], nvml(unread=[1]), set()),
    "nvidiactl alone, with no NVML": ([CONTROL_ONLY], {}, {"nvidiactl"}),
    "the same where NVML lists it": ([CONTROL_ONLY], nvml({100: [1]}), GPU1),
    "the same beside memory that no pid explains": ([CONTROL_ONLY], nvml(unexplained=[1]), {"nvidiactl"}),
    "the same where all is explained": ([CONTROL_ONLY], nvml(), set()),
    "devices of which NVML knows nothing": (
        [process(devices=frozenset({"kfd", "dri/renderD128", "nvidia0"}))], nvml(), {"kfd", "dri/renderD128"},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", PINS)
def test_pins(name):
    things, options, expected = PINS[name]
    assert gpus.pinned_by(things[0], scene(*things, **options)) == expected


TYPES = {"site": SITE.but(several_types=True)}

# The N of each /dev/nvidiaN that job 1 was given, or None if that is not known.
GIVEN = {
    "by the Prolog, in Slurm's order": ([job(gpus="0,2")], {}, {0, 3}),
    "none": ([job(gpus="")], {}, set()),
    "no record": ([], {}, None),
    "a record that was written while /run was full": ([Job(job=1, began=5.0)], {}, None),
    "a question mark": ([job(gpus="?")], {}, None),
    "an index that the node does not have": ([job(gpus="0,4")], {}, None),
    "an order that is not known": ([job(gpus="0")], {"site": Site(gres=True)}, None),
    "a site where Slurm hands out none": ([job(gpus="")], {"site": Site()}, None),
    "by the controller, before the records": ([job(gpus="0")], {"job_gpus": {1: "3"}}, {2}),
    "by the batch script": ([step(number=BATCH, gpus="0,1"), step(2, gpus="0")], {}, {0, 1}),
    "by all its steps, where nothing speaks for the whole job": ([step(gpus="0"), step(2, gpus="2")], {}, {0, 3}),
    "not if one of them does not know": ([step(gpus="0"), step(2, gpus="?")], {}, None),
    "by a task with no record": ([], {"unrecorded": (Running(job=1, uid=ANA, began=5.0, gpus="1"),)}, {1}),
    "by both of two slurmds": ([job(node="a", gpus="0"), job(node="b", gpus="1")], {}, {0, 1}),
    "with several types, the Prolog knows only the last": ([job(gpus="2"), step(gpus="2")], TYPES, None),
    "and the batch script knows them all": ([job(gpus="2"), step(number=BATCH, gpus="0,2")], TYPES, {0, 3}),
    "MIG slices or shards of one device": ([job(gpus="0,1,2")], {"site": Site(gres=True, minors=(0, 0, 1, 1))}, {0, 1}),
}  # fmt: skip


@pytest.mark.parametrize("name", GIVEN)
def test_given_to_a_job(name):
    things, options, expected = GIVEN[name]
    assert gpus.given_to_job(1, scene(*things, **options)) == expected


@pytest.mark.parametrize(("indexes", "expected"), [("2", {3}), ("", set()), ("?", {0, 3})])
def test_a_step_that_does_not_say_may_have_all_of_its_jobs_gpus(indexes, expected):
    assert gpus.given_to_caller(scene(step(gpus=indexes), job(gpus="0,2"))) == expected


@pytest.mark.parametrize(("options", "expected"), [({}, {3}), (TYPES, None)])
def test_a_prolog_with_no_record_goes_by_its_environment_unless_there_are_several_types(options, expected):
    assert gpus.given_to_caller(scene(hook=table.PROLOG, call={"step": None, "gpus": "2"}, **options)) == expected


# The GPUs on which a task of a running job trespasses, if the job was given these indexes.
TRESPASS = {
    "on its own GPU": (RANK, "0", nvml({100: [0]}), None),
    "on another": (RANK, "0", nvml({100: [0, 1]}), {1}),
    "by the device, and not by Slurm's index": (RANK, "2", nvml({100: [3]}), None),
    "a job that asked for none": (RANK, "", nvml({100: [1]}), {1}),
    "one that only has them all open": (RANK, "0", nvml({200: [1]}), None),
    "memory that no pid explains may be anyone's": (FORK, "0", nvml(unexplained=[1]), None),
    "but not that of a job which asked for none": (FORK, "", nvml(unexplained=[1]), {1}),
    "with no NVML, one that has them all open": (RANK, "0", {}, None),
    "the same in a job that asked for none": (RANK, "", {}, {0, 1, 2, 3}),
    "with no NVML, one that has only another open": (process(devices=GPU1), "0", {}, {1}),
    "where it is not known what the job was given": (RANK, "?", nvml({100: [1]}), None),
    "where Slurm hands out none": (RANK, "", nvml({100: [1]}) | {"site": Site()}, None),
}


@pytest.mark.parametrize("name", TRESPASS)
def test_trespass_is_reported_and_never_ended(name):
    task, indexes, options, expected = TRESPASS[name]
    snapshot = scene(task.but(ppid=11), step(ended=None), stepd(), job(gpus=indexes), **HEALTH | options)
    (decision,) = rule.decide(snapshot)
    assert trespass.find([decision], owner.running_jobs(snapshot), snapshot).get(task.key) == expected
    assert decision.action == "spare"


@pytest.mark.parametrize("holder", [process(devices=GPU1), process(of=0, devices=GPU1)], ids=["leftover", "login"])
def test_only_a_running_job_can_trespass(holder):
    snapshot = scene(holder, step(), job(ended=NOW, gpus="0"), job(2, uid=BEN, gpus="1"), **HEALTH)
    assert trespass.find(rule.decide(snapshot), owner.running_jobs(snapshot), snapshot) == {}
