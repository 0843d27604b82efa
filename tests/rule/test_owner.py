"""Whose is a process that has a mark or a slurmstepd above it, and has that owner ended?"""

import pytest

from gpuleash.hooks import table
from gpuleash.kill import owner
from gpuleash.model import DESCENT, LONG_AGO, MARK, NEVER, SEEN, TERM, Command, Job, Running, Settings
from lab.scene import (
    ALL_GPUS,
    ANA,
    BEN,
    CRASH,
    EPILOG,
    GPU0,
    GPU1,
    HEALTH,
    KILLED,
    NOW,
    SITE,
    TICK,
    WORKER,
    answer,
    decisions,
    fields,
    helper,
    job,
    noted,
    nvml,
    process,
    scene,
    step,
    stepd,
    verdicts,
)

LIVE = step(ended=None), stepd()
KEPT = step(keep=True)
OVER = KEPT, job(ended=NOW)
CGROUP = {"site": SITE.but(cgroup=True)}
SCOPE_GPU = EPILOG | {"settings": {"scope": "gpu"}}
AS_ANA = {"hook": table.REAP, "call": {"step": None, "only_uid": ANA}}
FAILED_TASK = step(ended=None, failures=((1, 9, 70.0), (0, 9, 90.0))), stepd()
LATE = {"call": {"came_late": True}}
HIDDEN = process(ppid=11, name="a b")
SIGNALLED_AT_90 = noted(SEEN, helper(), 85.0) | noted(TERM, helper(), 90.0)


def said(*arguments, **facts):
    return HEALTH | {"answers": {1: answer(*arguments, **facts)}}


def requeued(state, started):
    return HEALTH | {"answers": {1: answer(state, started).but(restarts=1)}}


def run(ended_at):
    return {"command": Command(pid=50, ended_at=ended_at)}


# What pid 100 is, in a scene of these things.
TABLE = {
    # When a step ends
    "a holder that its step's own sweep finds": ([process(), step()], {}, "end step-over"),
    "its supervisor": ([helper(100), process(101, ppid=100), step()], {}, "end step-over"),
    "its supervisor's supervisor": (
        [helper(100), helper(ppid=100), process(102, ppid=101), step()], {}, "end step-over",
    ),
    "not what is above it and is another step's": (
        [helper(100, of=2), process(101, ppid=100), step(), step(2)], {}, "spare no-gpu",
    ),
    "nor what is above that": (
        [helper(100), helper(ppid=100, of=2), process(102, ppid=101), step(), step(2)], {}, "spare no-gpu",
    ),
    "nor what is above one that was not scanned": (
        [helper(100), helper(ppid=100), process(102, ppid=101), step()], {"passed_over": {101}}, "spare no-gpu",
    ),
    "nor a shell with no mark": ([helper(100, of=0), process(101, ppid=100), step()], {}, "spare no-gpu"),
    "nor the parent of a leftover with no GPU": (
        [helper(100), helper(ppid=100), step()], {"history": noted(SEEN, helper())}, "spare no-gpu",
    ),
    "a holder beside a daemon": ([process(), helper(), step()], {}, "end step-over"),
    "a daemon with no GPU": ([helper(100), step()], {}, "spare no-gpu"),
    "one that cannot be read": ([helper(100, unseen="denied"), step()], {}, "cannot-see unreadable"),
    "one that has only nvidia-uvm open": ([process(devices=frozenset({"nvidia-uvm"})), step()], {}, "end step-over"),
    "a holder that another sweep finds": ([process(), step()], HEALTH, "spare kept-for-job"),
    "one that its own sweep had found": (
        [process(), step()], HEALTH | {"history": noted(SEEN, process())}, "end step-over",
    ),
    "a worker that such a one respawns": (
        [process(ppid=101), helper(), step()], HEALTH | {"history": noted(SEEN, helper())}, "end step-over",
    ),
    "not one with another task's mark": (
        [process(ppid=101, task=1), helper(), step()], HEALTH | {"history": noted(SEEN, helper())},
        "spare kept-for-job",
    ),
    "nor one below a process that was never a leftover": (
        [process(ppid=101), helper(), step()], HEALTH, "spare kept-for-job",
    ),
    "a leftover's child with no GPU": (
        [helper(100, ppid=101), helper(), step()], HEALTH | {"history": noted(SEEN, helper())}, "spare no-gpu",
    ),
    "one that its SIGTERM handler started": (
        [helper(100, ppid=101, started=90 - TICK), helper(), step()], HEALTH | {"history": SIGNALLED_AT_90},
        "end step-over",
    ),
    "one from before that SIGTERM": (
        [helper(100, ppid=101, started=90 - 2 * TICK), helper(), step()], HEALTH | {"history": SIGNALLED_AT_90},
        "spare no-gpu",
    ),
    "a daemon that opens its GPU during the sweep": (
        [process(), step()], {"had_no_gpu": frozenset({process().key})}, "spare kept-for-job",
    ),
    "a late holder, if all that had no GPU is a leftover": (
        [process(), helper(), step()], {"had_no_gpu": frozenset({helper().key}), "history": noted(SEEN, helper())},
        "end step-over",
    ),
    "a holder that is first seen after srun has returned": ([process(), step()], LATE, "spare kept-for-job"),
    "a worker that is": ([process(**WORKER, started=NOW), step()], LATE, "end step-over"),
    "a worker that was forked since": ([process(**WORKER, started=NOW + TICK), step()], LATE, "spare kept-for-job"),
    "a fork that may have made its context since": (
        [process(**WORKER, has_context=True), step()], LATE, "spare kept-for-job",
    ),
    "a fork that has opened its GPU since": (
        [process(**WORKER), step()], LATE | {"had_no_gpu": frozenset({process().key})}, "spare kept-for-job",
    ),
    "a holder of a killed slurmstepd": ([process(), step(ended=None)], HEALTH, "spare kept-for-job"),
    "--gpuleash=job": ([process(), KEPT], {}, "spare kept-for-job"),
    "--gpuleash=job, with no GPU": ([helper(100), KEPT], {}, "spare kept-for-job"),
    "--gpuleash=job, by the Prolog": ([process(), step(), job(keep=True)], {}, "spare kept-for-job"),
    "not by another slurmd's Prolog": (
        [process(), step(node="b"), job(node="a", keep=True), job(node="b")], {}, "end step-over",
    ),
    "ReapAt=job": ([process(), step()], {"settings": {"reap_at": "job"}}, "spare kept-for-job"),
    "one of a partition that keeps": (
        [process(), step(), job(partition="p")], {"settings": {"partitions": {"p": Settings(reap_at="job")}}},
        "spare kept-for-job",
    ),
    "one of another partition": (
        [process(), step(), job(partition="q")], {"settings": {"partitions": {"p": Settings(reap_at="job")}}},
        "end step-over",
    ),
    "the same, by the step's word": (
        [process(), step(partition="q")], {"settings": {"partitions": {"p": Settings(reap_at="job")}}},
        "end step-over",
    ),
    "one whose partition is not known": (
        [process(), step()], {"settings": {"partitions": {"p": Settings(reap_at="job")}}}, "spare kept-for-job",
    ),
    "under proctrack/cgroup, Slurm is ending the step's": ([process(), step()], CGROUP, "spare kept-for-job"),
    "and what escaped goes with the job": ([process(), step(), job(ended=NOW)], EPILOG | CGROUP, "end job-over"),
    "and a crashed task's orphan still goes": ([process(), *LIVE], CRASH | CGROUP, "end task-crashed"),

    # When a job ends
    "anything of a job that had its Epilog": ([helper(100), *OVER], EPILOG, "end job-over"),
    "the same under Scope=gpu": ([helper(100), *OVER], SCOPE_GPU, "spare no-gpu"),
    "a holder under Scope=gpu": ([process(), *OVER], SCOPE_GPU, "end job-over"),
    "its supervisor under Scope=gpu": ([helper(100), process(101, ppid=100), *OVER], SCOPE_GPU, "end job-over"),
    "a leftover that has closed its GPU, under Scope=gpu": (
        [helper(100), *OVER], SCOPE_GPU | {"history": noted(SEEN, helper(100))}, "end job-over",
    ),
    "one that cannot be read, under Scope=gpu": (
        [helper(100, unseen="denied"), *OVER], SCOPE_GPU, "cannot-see unreadable",
    ),
    "another user with the mark": ([process(uid=BEN), *OVER], EPILOG, "report unowned"),
    "a job that is over on another slurmd": (
        [process(), KEPT.but(node="b"), job(node="a", ended=NOW), job(node="b")], EPILOG, "spare kept-for-job",
    ),
    "a job that is over here, with a step on another slurmd": (
        [process(), KEPT.but(node="b"), job(node="b", ended=NOW), step(2, ended=None, node="a"), stepd(2)], EPILOG,
        "end job-over",
    ),
    "an Epilog while a step of the job runs here": (
        [process(), KEPT.but(node="b"), job(node="b", ended=NOW), step(2, ended=None, node="b"), stepd(2)], EPILOG,
        "spare kept-for-job",
    ),
    "a later run of a requeued job": ([process(), KEPT, job(ended=8.0)], EPILOG, "spare kept-for-job"),
    "an earlier run, beside a later one's step": (
        [process(), KEPT, job(ended=50.0), step(2, ended=None, born=60.0), stepd(2)], EPILOG, "end job-over",
    ),

    # When the Epilog was lost
    "a job that the controller says is over": ([process(), KEPT], said("FAILED", ended=50.0), "end job-over"),
    "not while it has a step here": (
        [process(), KEPT, step(2, ended=None), stepd(2)], said("FAILED", ended=50.0), "spare kept-for-job",
    ),
    "nor by an answer from before the step": ([process(), KEPT], said("FAILED", asked=9.0), "spare kept-for-job"),
    "a job that it says is running": ([process(), KEPT, job()], said("RUNNING"), "spare kept-for-job"),
    "a requeued job that waits": ([process(), KEPT, job()], said("PENDING", None), "end job-over"),
    "the same with no record of the job": ([process(), KEPT], said("PENDING", None), "end job-over"),
    "the same with no record of its Prolog": (
        [process(), KEPT, Job(job=1, ended=2.0)], said("PENDING", None), "end job-over",
    ),
    "not while it still has a step here": (
        [process(), KEPT, job(), step(2, ended=None), stepd(2)], said("PENDING", None), "spare kept-for-job",
    ),
    "a run that began after that answer": (
        [process(), step(keep=True, born=NOW + 1)], said("PENDING", None), "spare kept-for-job",
    ),
    "an earlier run": ([process(), KEPT, job(began=90.0)], said("RUNNING", 89.0), "end job-over"),
    "not while one of its steps runs": (
        [process(), KEPT, job(began=90.0), step(2, ended=None), stepd(2)], said("RUNNING", 89.0), "spare kept-for-job",
    ),
    "nor if the later run's Prolog was another slurmd's": (
        [process(), KEPT.but(node="b"), job(node="a", began=90.0), job(node="b")], said("RUNNING", 89.0),
        "spare kept-for-job",
    ),
    "a Prolog that only ran twice": ([process(), KEPT, job(began=90.0)], said("RUNNING"), "spare kept-for-job"),
    "a start that only the controller saw": ([process(), KEPT, job()], said("RUNNING", 89.0), "spare kept-for-job"),
    "the same with no record": ([process(), KEPT], said("RUNNING", 89.0), "spare kept-for-job"),
    "a controller that gives no start": (
        [process(), KEPT, job(began=90.0)], said("RUNNING", None), "spare kept-for-job",
    ),

    # Without root, only the controller's word counts
    "an Epilog's record": ([process(), step(), job(ended=NOW)], AS_ANA, "spare job-not-over"),
    "a step's leftover": ([process(), step()], AS_ANA | {"history": noted(SEEN, process())}, "spare job-not-over"),
    "the controller's word": ([process(), step()], said("FAILED", ended=50.0) | AS_ANA, "end job-over"),

    # While a step runs
    "a task": ([process(ppid=11), *LIVE], HEALTH, "spare step-live"),
    "a task with a finished job's mark": (
        [process(ppid=11, of=2), step(2, 2), job(2, NOW), *LIVE], EPILOG, "spare step-live",
    ),
    "a task whose slurmstepd has a finished one's pid": (
        [process(ppid=11, of=0), step(), job(ended=NOW), stepd(start=9000)], EPILOG, "spare step-live",
    ),
    "a process of a user's that is named slurmstepd is no step": (
        [process(ppid=101), helper(name="slurmstepd", program="/tmp/slurmstepd"), *OVER], EPILOG, "end job-over",
    ),
    "an orphan of a running step": ([process(), *LIVE], HEALTH, "spare orphan"),
    "one with no GPU": ([helper(100), *LIVE], HEALTH, "spare step-live"),
    "the child of one": ([process(ppid=101), helper(), *LIVE], HEALTH, "spare step-live"),
    "a dead rank's worker": ([process(**WORKER), *LIVE], HEALTH, "spare dead-rank-worker"),
    "a fork with a context": ([process(**WORKER, has_context=True), *LIVE], HEALTH, "spare orphan"),
    "a fork that NVML lists": ([process(**WORKER), *LIVE], HEALTH | nvml({100: [0]}), "spare orphan"),
    "a fork that made itself a daemon": ([process(**WORKER, session=100), *LIVE], HEALTH, "spare orphan"),
    "a fork that cannot be read": ([process(**WORKER, unseen="denied"), *LIVE], HEALTH, "spare orphan"),
    "a fork without nvidia-uvm": ([process(forked=True), *LIVE], HEALTH, "spare orphan"),
    "a program with nvidia-uvm": ([process(devices=ALL_GPUS), *LIVE], HEALTH, "spare orphan"),
    "a crashed task's orphan": ([process(), *LIVE], CRASH, "end task-crashed"),
    "another task's orphan": ([process(task=1), *LIVE], CRASH, "spare orphan"),
    "a crashed task's daemon with no GPU": ([helper(100), *LIVE], CRASH, "spare step-live"),
    "a crashed task's orphan under --gpuleash=job": (
        [process(), step(ended=None, keep=True), stepd()], CRASH, "spare orphan",
    ),
    "one that an earlier sweep found": (
        [process(), *FAILED_TASK], HEALTH | {"history": noted(SEEN, process())}, "end task-crashed",
    ),
    "not if its own task has not failed": (
        [process(task=2), *FAILED_TASK], HEALTH | {"history": noted(SEEN, process())}, "spare orphan",
    ),

    # After Slurm's SIGKILL
    "a task that linuxproc cannot see": ([HIDDEN, *LIVE], KILLED, "end hidden-task"),
    "one with a tab in its name": ([process(ppid=11, name="a\tb"), *LIVE], KILLED, "end hidden-task"),
    "one whose first thread has ended": ([process(ppid=11, zombie=True), *LIVE], KILLED, "end hidden-task"),
    "one that is named slurmstepd": ([process(ppid=11, name="slurmstepd"), *LIVE], KILLED, "end hidden-task"),
    "a hidden one's child": ([process(ppid=101), HIDDEN.but(pid=101), *LIVE], KILLED, "end hidden-task"),
    "a hidden task under Scope=gpu": (
        [helper(100, ppid=11, name="a b"), *LIVE], KILLED | {"settings": {"scope": "gpu"}}, "end hidden-task",
    ),
    "a task that it can see": ([process(ppid=11, name="Xvfb"), *LIVE], KILLED, "spare step-live"),
    "the same above a hidden one": (
        [helper(100, ppid=11), HIDDEN.but(pid=101, ppid=100), *LIVE], KILLED, "spare step-live",
    ),
    "the same, whatever is above slurmstepd": (
        [process(ppid=11), LIVE[0], stepd().but(ppid=9), helper(9, of=0, uid=0, name="a b")], KILLED, "spare step-live",
    ),
    "a hidden task that Slurm has not killed": ([HIDDEN, *LIVE], CRASH, "spare step-live"),
    "one of another step": ([HIDDEN.but(ppid=12), step(2, ended=None), stepd(2), *LIVE], KILLED, "spare step-live"),

    # Under `gpuleash run`
    "all that the command left": ([helper(100, of=0)], run(NOW), "end command-over"),
    "the same in a running step": ([process(ppid=11), *LIVE], run(NOW), "end command-over"),

    "an earlier run's orphan, with no records": ([process(of=0, job=1)], requeued("RUNNING", 50.0), "end job-over"),
    "or while its job waits to run again": ([process(of=0, job=1)], requeued("PENDING", None), "end job-over"),
    "not while that run is still completing": (
        [process(of=0, job=1)], requeued("COMPLETING", 50.0), "spare job-not-over",
    ),
    "nor by its count": ([process(of=0, job=1, restarts=1)], requeued("RUNNING", 50.0), "spare job-not-over"),
    "nor by its start": ([process(of=0, job=1)], requeued("RUNNING", 20.0), "spare job-not-over"),

    "one that cannot be read, and that NVML lists": (
        [helper(100, unseen="denied"), *OVER], EPILOG | nvml({100: [0]}) | {"settings": {"scope": "gpu"}},
        "end job-over",
    ),
    "one that NVML does not list": (
        [helper(100, unseen="denied"), *OVER], EPILOG | nvml(unexplained=[0]) | {"settings": {"scope": "gpu"}},
        "cannot-see unreadable",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLE)
def test_verdict(name):
    things, options, expected = TABLE[name]
    assert verdicts(scene(*things, **options))[100] == expected


def seen_at(time):
    return {"history": noted(SEEN, process(), time)}


# When the grace of pid 100 begins.
GRACES = {
    "at its step's end": ([process(), step(ended=90.0)], {}, 90),
    "even if it was first seen later": ([process(), step(ended=90.0)], seen_at(95.0), 90),
    "not while its job runs, if its slurmstepd died": ([process(), step(ended=None)], seen_at(95.0), NEVER),
    "but when the job ends": ([process(), step(ended=None), job(ended=98.0)], EPILOG | seen_at(95.0), 98),
    "at its own task's failure": ([process(), *FAILED_TASK], CRASH, 90),
    "at the hook, if that is not on record": ([process(), *LIVE], CRASH, NOW),
    "at its job's end": ([process(), step(ended=60.0), job(ended=90.0)], EPILOG, 90),
    "a step's leftover gets no second one": (
        [process(), step(ended=60.0), job(ended=90.0)], EPILOG | seen_at(61.0), 61,
    ),
    "but what was kept for the job does": ([process(), KEPT, job(ended=90.0)], EPILOG | seen_at(61.0), 90),
    "after the second that the controller rounds off": ([process(), KEPT], said("FAILED", ended=50.0), 51),
    "by the Epilog, before the controller": ([process(), KEPT, job(ended=70.0)], said("FAILED", ended=50.0), 70),
    "long ago, if the controller has forgotten the job": ([process(), KEPT], said("GONE", None), LONG_AGO),
    "when a requeued job was found waiting": ([process(), KEPT, job()], said("PENDING", None, asked=95.0), 95),
    "when its next run began": ([process(), KEPT, job(began=90.0)], said("RUNNING", 89.0), 90),
    "a supervisor's, with its worker's": ([helper(100), process(101, ppid=100), step(ended=90.0)], {}, 90),
    "a hidden task's, at Slurm's SIGKILL": ([HIDDEN, *LIVE], KILLED | {"call": {"limit": 60}}, NOW),
    "or so early that it ends before Slurm would drain": ([HIDDEN, *LIVE], KILLED | {"call": {"limit": 10}}, 80),
    "by its own partition's grace": (
        [HIDDEN, step(ended=None, partition="q"), stepd()],
        KILLED | {"call": {"limit": 10}, "settings": {"partitions": {"p": Settings(grace_seconds=99)}}}, 80,
    ),
    "or by its job's partition's": (
        [HIDDEN, *LIVE, job(partition="q")],
        KILLED | {"call": {"limit": 10}, "settings": {"partitions": {"p": Settings(grace_seconds=99)}}}, 80,
    ),
    "when the command of `run` ended": ([process(of=0)], run(90.0), 90),
}  # fmt: skip


@pytest.mark.parametrize("name", GRACES)
def test_start_of_grace(name):
    things, options, expected = GRACES[name]
    assert decisions(scene(*things, **options))[100].since == expected


SLOW = Settings(grace_seconds=99)
WITH_SLOW = {"settings": {"partitions": {"slow": SLOW, "slower": Settings(grace_seconds=999)}}}

# What else the decision on pid 100 says, for the log and for those who wait.
DETAILS = {
    "a mark": ([process(task=3), step()], {}, {"evidence": MARK, "job": 1, "step": step(), "task": 3, "jobs": ()}),
    "descent": ([process(ppid=11, of=0), *LIVE], {}, {"evidence": DESCENT, "job": 1, "step": LIVE[0]}),
    "a slurmstepd with no record": ([process(ppid=11, job=7), stepd()], {}, {"evidence": DESCENT, "job": 7}),
    "a command": ([process(of=0)], run(NOW), {"evidence": DESCENT, "kind": owner.COMMAND}),
    "the Prolog's partition": (
        [process(), step(partition="slower"), job(partition="slow")], WITH_SLOW, {"settings": SLOW},
    ),
    "or else the step's": ([process(), step(partition="slow")], WITH_SLOW, {"settings": SLOW}),
    "a supervisor has its workers' GPUs": (
        [helper(100), process(101, ppid=100), process(102, ppid=100, devices=GPU1), step()], nvml({101: [0], 102: [1]}),
        {"devices": GPU0 | GPU1, "pins": GPU0 | GPU1, "kind": owner.STEP},
    ),
    "a leftover that is exiting has those that it had": (
        [helper(100, exiting=True), step()], {"history": noted(SEEN, process(), devices=GPU1)},
        {"devices": GPU1, "pins": GPU1},
    ),
    "also by the note of its SIGTERM": (
        [helper(100), *OVER], EPILOG | {"history": noted(TERM, process(), devices=GPU1)}, {"devices": GPU1},
    ),
    "one that holds a GPU has only that": (
        [process(), step()], {"history": noted(SEEN, process(), devices=GPU1)}, {"devices": GPU0, "pins": GPU0},
    ),
    "what is spared has no past": (
        [helper(100), KEPT], {"history": noted(SEEN, process(), devices=GPU1)}, {"devices": frozenset()},
    ),
    "a fork whose rank lives is no dead rank's": (
        [process(ppid=101, **WORKER), process(101, ppid=11), *LIVE], {}, {"is_dead_ranks_worker": False},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", DETAILS)
def test_details(name):
    things, options, expected = DETAILS[name]
    assert fields(decisions(scene(*things, **options))[100], expected) == expected


def test_a_leftover_does_not_keep_the_sweep_from_another_ones_supervisor():
    things = process(ppid=103), helper(103, of=0), helper(101), process(102, ppid=101), step()
    assert verdicts(scene(*things))[101] == "end step-over"


# By job, when each that is not known to be over began here.
RUNNING = {
    "by its Prolog": ([job()], {}, {1: 5}),
    "by a step": ([step()], {}, {1: 10}),
    "by the earliest of them": ([step(), job(), step(2, born=30.0)], {}, {1: 5}),
    "by a task with no record": ([], {"unrecorded": (Running(job=3, uid=ANA, began=40.0),)}, {3: 40}),
    "not after its Epilog": ([step(), job(ended=NOW), job(2)], {}, {2: 5}),
    "nor by a record that names no user": ([Job(job=1, began=5.0)], {}, {}),
    "nor by one with no Prolog": ([Job(job=1, uid=ANA)], {}, {}),
    "a requeued job, by its last run": ([step(), job(began=60.0, ended=50.0)], {}, {1: 60}),
    "one that is over on only one of two slurmds": ([job(node="a", ended=NOW), job(node="b")], {}, {1: 5}),
    "not one that was requeued after its Prolog": ([job()], said("PENDING", None), {}),
}  # fmt: skip


@pytest.mark.parametrize("name", RUNNING)
def test_running_jobs(name):
    things, options, expected = RUNNING[name]
    found = owner.running_jobs(scene(*things, **options))
    assert found == {job: Running(job=job, uid=ANA, began=began) for job, began in expected.items()}
