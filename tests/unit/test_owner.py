"""1. Whose is it?"""

import pytest

from gpuleash.hooks import table
from gpuleash.model import SEEN, TERM, GpuMemory, JobAnswer, Note, Process, Request
from gpuleash.settings import Settings
from lab.scene import ANA, BEN, GPU1, NOW, helper, job, process, scene, step, stepd, verdicts

LIVE = step(ended=None), stepd()
HEALTH, EPILOG = {"hook": table.HEALTH, "call": {"step": None}}, {"hook": table.EPILOG, "call": {"step": None}}
CRASH = {"hook": table.AFTER_TASK, "call": {"tasks": frozenset({0})}}
KILLED = {"hook": table.STEP_KILLED, "call": {"limit": 30}}
WORKER = {"forked": True, "devices": frozenset({"nvidia0", "nvidia-uvm"})}
ADOPT = EPILOG | {"settings": {"unowned": "adopt"}}


def claimed(kind, of, time=NOW):
    return {(*of.key, kind): Note(time=time, job=1)}


def answer(state, started=5.0, ended=None):
    return JobAnswer(state=state, over=state not in ("RUNNING", "COMPLETING"), asked=NOW, started=started, ended=ended)


def had(**jobs):
    answers = {int(name[1:]): each for name, each in jobs.items()}
    return {"jobs_of": {ANA: frozenset(answers)}, "jobs_asked_at": NOW, "answers": answers}


# What pid 100 is, in a scene of these things.
TABLE = {
    "a holder that its step's own sweep finds": ([process(), step()], {}, "end step-over"),
    "its supervisor": ([helper(100), process(101, ppid=100), step()], {}, "end step-over"),
    "a holder beside a daemon": ([process(), helper(), step()], {}, "end step-over"),
    "a daemon with no GPU": ([helper(100), step()], {}, "spare no-gpu"),
    "a holder that another sweep finds": ([process(), step()], HEALTH, "spare kept-for-job"),
    "one that its own sweep had found": (
        [process(), step()], HEALTH | {"history": claimed(SEEN, process())}, "end step-over",
    ),
    "a worker that such a one respawns": (
        [process(ppid=101), helper(), step()], HEALTH | {"history": claimed(SEEN, helper())}, "end step-over",
    ),
    "a daemon that opens its GPU during the sweep": (
        [process(), step()], {"had_no_gpu": frozenset({process().key})}, "spare kept-for-job",
    ),
    "a holder of a killed slurmstepd": ([process(), step(ended=None)], HEALTH, "spare kept-for-job"),
    "--gpuleash=job": ([process(), step(keep=True)], {}, "spare kept-for-job"),
    "--gpuleash=job, by the Prolog": ([process(), step(), job(keep=True)], {}, "spare kept-for-job"),
    "ReapAt=job": ([process(), step()], {"settings": {"reap_at": "job"}}, "spare kept-for-job"),
    "anything of a job that had its Epilog": ([helper(100), step(), job(ended=NOW)], EPILOG, "end job-over"),
    "the same under Scope=gpu": (
        [helper(100), step(), job(ended=NOW)], EPILOG | {"settings": {"scope": "gpu"}}, "spare no-gpu",
    ),
    "a later run of a requeued job": ([process(), step(keep=True), job(ended=8.0)], EPILOG, "spare kept-for-job"),
    "a requeued job that waits, whose Epilog was lost": (
        [process(), step(keep=True), job()], HEALTH | {"answers": {1: answer("PENDING", None)}}, "end job-over",
    ),
    "a run that began after that answer": (
        [process(), step(keep=True, born=NOW + 1)], HEALTH | {"answers": {1: answer("PENDING", None)}},
        "spare kept-for-job",
    ),
    "an earlier run whose Epilog was lost": (
        [process(), step(keep=True), job(began=90.0)], HEALTH | {"answers": {1: answer("RUNNING", 89.0)}},
        "end job-over",
    ),
    "a Prolog that only ran twice": (
        [process(), step(keep=True), job(began=90.0)], HEALTH | {"answers": {1: answer("RUNNING")}},
        "spare kept-for-job",
    ),
    "a job that the controller says is over": (
        [process(), step(keep=True)], HEALTH | {"answers": {1: answer("FAILED", ended=50.0)}}, "end job-over",
    ),
    "a task": ([process(ppid=11), *LIVE], HEALTH, "spare step-live"),
    "a task with a finished job's mark": (
        [process(ppid=11, of=2), step(2, 2), job(2, NOW), *LIVE], EPILOG, "spare step-live",
    ),
    "a task whose slurmstepd has a finished one's pid": (
        [process(ppid=11, of=0), step(), job(ended=NOW), stepd(start=9000)], EPILOG, "spare step-live",
    ),
    "an orphan of a running step": ([process(), *LIVE], HEALTH, "spare orphan"),
    "a dead rank's worker": ([process(**WORKER), *LIVE], HEALTH, "spare dead-rank-worker"),
    "a fork with a context": ([process(**WORKER, has_context=True), *LIVE], HEALTH, "spare orphan"),
    "a fork that NVML lists": ([process(**WORKER), *LIVE], HEALTH | {"memory": GpuMemory(listed={100: frozenset({0})})}, "spare orphan"),
    "a crashed task's orphan": ([process(), *LIVE], CRASH, "end task-crashed"),
    "another task's orphan": ([process(task=1), *LIVE], CRASH, "spare orphan"),
    "a task that Slurm's SIGKILL missed": ([process(ppid=11, name="a b"), *LIVE], KILLED, "end hidden-task"),
    "a task that it can see": ([process(ppid=11), *LIVE], KILLED, "spare step-live"),
    "another user with the mark": ([process(uid=BEN), step(), job(ended=NOW)], EPILOG, "report unowned"),
    "a mark with no record": ([process(job=1)], HEALTH, "spare job-not-over"),
    "an orphan that names a finished job": ([process(of=0, job=1), job(ended=NOW)], EPILOG, "end job-over"),
    "the same under a subreaper": (
        [process(of=0, job=1, ppid=9), job(ended=NOW)], EPILOG | {"adopters": frozenset({1, 9})}, "end job-over",
    ),
    "the same, but no orphan": ([process(of=0, job=1, ppid=9), job(ended=NOW)], EPILOG, "report unowned"),
    "the same with a terminal": ([process(of=0, job=1, terminal=True), job(ended=NOW)], EPILOG, "report unowned"),
    "the same, born later": (
        [process(of=0, job=1, started=60), job(ended=50.0)],
        EPILOG | {"answers": {1: answer("COMPLETED", ended=49.0)}}, "report unowned",
    ),
    "the same, born in the second that the controller rounds off": (
        [process(of=0, job=1, started=49.5), job(ended=49.2)],
        HEALTH | {"answers": {1: answer("COMPLETED", ended=49.0)}}, "report unowned",
    ),
    "the same, if the job's Epilog was lost": (
        [process(of=0, job=1, started=49.5), job()],
        HEALTH | {"answers": {1: answer("COMPLETED", ended=49.0)}}, "end job-over",
    ),
    "the same of a system account": ([process(of=0, job=1, uid=117), job(ended=NOW)], EPILOG, "report unowned"),
    "one that had SIGTERM for a job that runs on": (
        [process(of=0)], HEALTH | {"history": claimed(TERM, process())}, "spare job-not-over",
    ),
    "a login's, Unowned=reap": (
        [process(of=0)], EPILOG | had() | {"settings": {"unowned": "reap"}}, "end user-has-no-job",
    ),
    "the same, with a job since": (
        [process(of=0), job(2)], EPILOG | had() | {"settings": {"unowned": "reap"}}, "report unowned",
    ),
    "adopted by a finished job": (
        [process(of=0)], ADOPT | had(j1=answer("FAILED", ended=90.0)), "end adopted-job-over",
    ),
    "and by one that runs": (
        [process(of=0)], ADOPT | had(j1=answer("FAILED", ended=90.0), j2=answer("RUNNING")), "spare adopted",
    ),
    "and by one that may have begun": (
        [process(of=0)], ADOPT | had(j1=answer("FAILED", ended=90.0), j2=answer("RUNNING", 21.0)), "spare adopted",
    ),
    "only by one that may have begun": (
        [process(of=0)], ADOPT | had(j1=answer("FAILED", 19.5, 90.0)), "report unowned",
    ),
    "with no answer": ([process(of=0)], ADOPT, "report unowned"),
    "a shell with a terminal above one": (
        [helper(100, of=0, terminal=True), process(101, of=0, ppid=100)],
        ADOPT | had(j1=answer("FAILED", ended=90.0)), "spare no-gpu",
    ),
    "an orphan that its user wants ended": (
        [process(), *LIVE],
        {"hook": table.REAP_ORPHANS, "call": {"request": Request(uid=ANA, chosen=frozenset({process().key}))}},
        "end user-asked",
    ),
    "the same, from another job": (
        [process(), *LIVE], {"hook": table.REAP_ORPHANS, "call": {"request": Request(uid=ANA, job=2)}}, "spare orphan",
    ),
    "an exempt user's": (
        [process(), step()], {"settings": {"exempt_users": ("a",)}, "exempt_as": {ANA: {"a": True}}}, "spare exempt",
    ),
    "one who may be exempt": (
        [process(), step()], {"settings": {"exempt_users": ("a",)}, "exempt_as": {ANA: {"a": None}}},
        "cannot-see maybe-exempt",
    ),
    "an exempt program's child": (
        [process(ppid=101), helper(program="/bin/server"), step()], {"settings": {"exempt_programs": ("/bin/server",)}},
        "spare exempt",
    ),
    "one of a partition that keeps": (
        [process(), step(), job(partition="p")], {"settings": {"partitions": {"p": Settings(reap_at="job")}}},
        "spare kept-for-job",
    ),
    "what the sweep was started from": ([process(), step()], {"own": frozenset({100})}, "spare system"),
    "the system's MPS server": (
        [process(of=0, ppid=9, devices=GPU1), Process(pid=9, ppid=1, uid=0, name="nvidia-cuda-mps")], EPILOG,
        "spare mps-server",
    ),
    "one that cannot be read": ([helper(100, unseen="denied"), step()], {}, "cannot-see unreadable"),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLE)
def test_verdict(name):
    things, options, expected = TABLE[name]
    assert verdicts(scene(*things, **options))[100] == expected


def test_a_snapshot_cannot_be_changed():
    with pytest.raises(AttributeError, match="frozen"):
        scene(process()).processes[100].devices = GPU1
