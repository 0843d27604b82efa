"""Whose is a process that has no mark and no slurmstepd above it? Unless a row says otherwise, it began at 20 s."""

import pytest

from gpuleash.hooks import table
from gpuleash.kill import unmarked
from gpuleash.model import ENVIRONMENT, NO_EVIDENCE, TERM, TERM_ABOVE, Job, Settings
from lab.scene import (
    ANA,
    BEN,
    EPILOG,
    HEALTH,
    NOW,
    SESSION,
    answer,
    decisions,
    fields,
    helper,
    job,
    noted,
    process,
    scene,
    step,
    stepd,
    verdicts,
)

OVER = job(ended=NOW)
ADOPT, REAP = (EPILOG | {"settings": {"unowned": choice}} for choice in ("adopt", "reap"))
FINISHED = answer("FAILED", ended=90.0)
SSHD = helper(9, of=0, uid=0, name="sshd", program="/usr/sbin/sshd")
UNOWNED, ADOPTED, ENDS, ENDS_ADOPTED = "report unowned", "spare adopted", "end job-over", "end adopted-job-over"


def holder(pid=100, **facts):
    return process(pid, of=0, **facts)


def idler(pid=101, **facts):
    return helper(pid, of=0, **facts)


def said(*arguments, **facts):
    return HEALTH | {"answers": {1: answer(*arguments, **facts)}}


def had(asked=NOW, **jobs):
    """The controller's answers about ana's jobs on this node: j1 is job 1's."""
    answers = {int(name[1:]): each for name, each in jobs.items()}
    known = {job: each for job, each in answers.items() if each}
    return {"jobs_of": {ANA: frozenset(answers)}, "jobs_asked_at": asked, "answers": known}


def first_hook(time):
    return {"recorded": {"first_hook": time}}


def in_cluster(name):
    return {"hook": table.EPILOG, "call": {"step": None, "cluster": name}}


AS_ANA = {"hook": table.REAP, "call": {"step": None, "only_uid": ANA}}
ON_B = {"call": {"step": None, "node": "b"}}

# What pid 100 is, in a scene of these things.
TABLE = {
    # By its cgroup
    "one in the cgroup of a finished job": ([holder(job=1, cgroup="job_1", ppid=9), OVER], EPILOG, ENDS),
    "one in the cgroup of a later run, whose Prolog was lost": (
        [holder(job=1, cgroup="job_1", started=60), job(ended=50.0)], said("RUNNING", 55.0), "spare job-not-over",
    ),
    "one born in that cgroup after the Epilog, with no word from the controller": (
        [holder(job=1, cgroup="job_1", started=60), job(ended=50.0)], HEALTH, "spare job-not-over",
    ),
    "or with its word that the job is over": (
        [holder(job=1, cgroup="job_1", started=60), job(ended=50.0)], said("COMPLETED", ended=49.0), ENDS,
    ),
    # By SLURM_JOB_ID
    "an orphan that names a finished job": ([holder(job=1), OVER], EPILOG, ENDS),
    "one that names a running job": ([holder(job=1), job()], EPILOG, "spare job-not-over"),
    "a mark with no record": ([process(job=1)], HEALTH, "spare job-not-over"),
    "one that names none": ([holder(), OVER], EPILOG, UNOWNED),
    "one under a subreaper": ([holder(job=1, ppid=9), OVER], EPILOG | {"adopters": frozenset({1, 9})}, ENDS),
    "one that is no orphan": ([holder(job=1, ppid=9), OVER], EPILOG, UNOWNED),
    "one with a terminal": ([holder(job=1, terminal=True), OVER], EPILOG, UNOWNED),
    "one with a terminal below it": ([holder(job=1), idler(ppid=100, terminal=True), OVER], EPILOG, UNOWNED),
    "one with a child of unknown age": ([holder(job=1), idler(ppid=100, start=None), OVER], EPILOG, UNOWNED),
    "one with no GPU": ([idler(100, job=1), OVER], EPILOG, "spare no-gpu"),
    "one above a holder": ([idler(100, job=1), holder(101, ppid=100), OVER], EPILOG, ENDS),
    "the same under Scope=gpu": (
        [idler(100, job=1), holder(101, ppid=100), OVER], EPILOG | {"settings": {"scope": "gpu"}}, ENDS,
    ),
    "a holder below one": ([holder(ppid=101), idler(job=1), OVER], EPILOG, ENDS),
    "a holder that names a job, below an orphan that does not": (
        [holder(ppid=101, job=1), idler(), OVER], EPILOG, UNOWNED,
    ),
    "a holder below a marked orphan": ([holder(ppid=101), helper(of=2, job=1), step(2, 2), OVER], EPILOG, UNOWNED),
    "one of a system account": ([holder(job=1, uid=117), OVER], EPILOG, UNOWNED),
    "one of another cluster": ([holder(job=1, cluster="b"), OVER], in_cluster("a"), UNOWNED),
    "one of this cluster": ([holder(job=1, cluster="a"), OVER], in_cluster("a"), ENDS),
    "one that names no cluster": ([holder(job=1), OVER], in_cluster("a"), ENDS),
    "one where this cluster's name is not known": ([holder(job=1, cluster="b"), OVER], EPILOG, ENDS),
    "one whose mark a damaged record gives to another job": (
        [process(job=1), OVER], EPILOG | {"recorded": {"damaged": {1: 2}}}, UNOWNED,
    ),
    "or to the same": ([process(job=1), OVER], EPILOG | {"recorded": {"damaged": {1: 1}}}, ENDS),
    "one born after the end": ([holder(job=1, started=60), job(ended=50.0)], said("COMPLETED", ended=49.0), UNOWNED),
    "one born while the job was completing": (
        [holder(job=1, started=55), job(ended=55.0)], said("COMPLETED", ended=49.0), ENDS,
    ),
    "one born after the Epilog here, while other nodes complete": (
        [holder(job=1, started=60), job(ended=50.0)], said("COMPLETING"), UNOWNED,
    ),
    "one born in a later run, whose Prolog was lost": (
        [holder(job=1, started=60), job(ended=50.0)], said("RUNNING", 55.0), "spare job-not-over",
    ),
    "or whose start the controller does not give": (
        [holder(job=1, started=60), job(ended=50.0)], said("RUNNING", None), "spare job-not-over",
    ),
    "or that only its Prolog shows": (
        [holder(job=1, started=60), job(began=55.0, ended=50.0)], said("RUNNING"), "spare job-not-over",
    ),
    "one born in the second that the controller rounds off": (
        [holder(job=1, started=49.5), job(ended=49.2)], said("COMPLETED", ended=49.0), UNOWNED,
    ),
    "the same, if the job's Epilog was lost": ([holder(job=1, started=50), job()], said("COMPLETED", ended=49.0), ENDS),
    "not after that second": ([holder(job=1, started=50.5), job()], said("COMPLETED", ended=49.0), UNOWNED),
    "the same, of a job with no record": ([holder(job=1, started=49.5)], said("COMPLETED", ended=49.0), UNOWNED),
    "but before that second": ([holder(job=1, started=48)], said("COMPLETED", ended=49.0), ENDS),
    "or in it, before hooks were running": (
        [holder(job=1, started=49.5)], said("COMPLETED", ended=49.0) | first_hook(80.0), ENDS,
    ),
    "one of a forgotten job, from before the first hook": (
        [holder(job=1)], said("GONE", None) | first_hook(30.0), ENDS,
    ),
    "the same, where no hook has run": ([holder(job=1)], said("GONE", None) | first_hook(None), ENDS),
    "the same, from after the first hook": ([holder(job=1)], said("GONE", None), UNOWNED),
    "one of a running job, by the controller": ([holder(job=1), job()], said("RUNNING"), "spare job-not-over"),
    "one of a job that waits and never ran here": ([holder(job=1)], said("PENDING", None), "spare job-not-over"),
    "or first ran after it began": ([holder(job=1), step(born=30.0)], said("PENDING", None), "spare job-not-over"),
    "or last ran before it began": (
        [holder(job=1), step(), job(ended=15.0)], said("PENDING", None), "spare job-not-over",
    ),
    "or had its Prolog after it began": (
        [holder(job=1), job(began=30.0)], said("PENDING", None), "spare job-not-over",
    ),
    "one of a job that ran and waits again": ([holder(job=1), job()], said("PENDING", None), ENDS),
    "one whose job has a step from before its Epilog": (
        [holder(job=1), OVER, step(ended=None, node="a"), stepd()], EPILOG, "spare job-not-over",
    ),
    "without root, one's own forgotten job": (
        [holder(job=1, job_uid=ANA)], said("GONE", None) | first_hook(30.0) | AS_ANA, ENDS,
    ),
    "the same with no SLURM_JOB_UID": ([holder(job=1)], said("GONE", None) | first_hook(30.0) | AS_ANA, ENDS),
    "another's job, which PrivateData may hide": (
        [holder(job=1, job_uid=BEN)], said("GONE", None) | first_hook(30.0) | AS_ANA, "spare job-not-over",
    ),
    "another's job with no answer": ([holder(job=1, job_uid=BEN)], AS_ANA, "spare job-not-over"),
    "another's job that is seen to be over": ([holder(job=1, job_uid=BEN)], said("FAILED", ended=50.0) | AS_ANA, ENDS),
    "nothing is hidden from root": ([holder(job=1, job_uid=BEN)], said("GONE", None) | first_hook(30.0), ENDS),

    # By gpuleash's own SIGTERM
    "one that had SIGTERM for a finished job": ([holder(), OVER], HEALTH | {"history": noted(TERM, holder())}, ENDS),
    "one whose parent had": ([holder(), OVER], HEALTH | {"history": noted(TERM_ABOVE, holder())}, ENDS),
    "the new child of one that had": (
        [holder(ppid=101), idler(), OVER], HEALTH | {"history": noted(TERM, idler())}, ENDS,
    ),
    "not another user's child": (
        [holder(ppid=101, uid=BEN), idler(), OVER], HEALTH | {"history": noted(TERM, idler())}, UNOWNED,
    ),
    "one that had SIGTERM for a job that may run on": (
        [holder()], HEALTH | {"history": noted(TERM, holder())}, "spare job-not-over",
    ),
    "or that runs again": (
        [holder(), job(began=60.0, ended=50.0)], HEALTH | {"history": noted(TERM, holder())}, "spare job-not-over",
    ),
    "or for no job": ([holder(), OVER], HEALTH | {"history": noted(TERM, holder(), job=None)}, UNOWNED),

    # Unowned=reap
    "a login's, whose user has no job": ([holder()], REAP | had(), "end user-has-no-job"),
    "or only a finished one": ([holder()], REAP | had(j1=FINISHED), "end user-has-no-job"),
    "or one that has had its Epilog": ([holder(), OVER], REAP | had(j1=answer("COMPLETING")), "end user-has-no-job"),
    "or one with an Epilog and no answer": ([holder(), OVER], REAP | had(j1=None), "end user-has-no-job"),
    "beside another user's job": ([holder(), job(2, uid=BEN)], REAP | had(), "end user-has-no-job"),
    "not with a running job": ([holder()], REAP | had(j1=FINISHED, j2=answer("RUNNING")), UNOWNED),
    "nor with one that runs again": ([holder(), job(ended=50.0)], REAP | had(j1=answer("RUNNING", 60.0)), UNOWNED),
    "nor with one that is over only on another slurmd": (
        [holder(), job(node="a", ended=NOW)], REAP | had(j1=answer("RUNNING")) | ON_B, UNOWNED,
    ),
    "nor with a job since the answer": ([holder(), job(2)], REAP | had(), UNOWNED),
    "nor if it began since the answer": ([holder(started=NOW)], REAP | had(), UNOWNED),
    "nor with no answer": ([holder()], REAP | {"jobs_asked_at": NOW}, UNOWNED),
    "nor under Unowned=report": ([holder()], EPILOG | had(), UNOWNED),
    "nor without a GPU": ([idler(100)], REAP | had(), "spare no-gpu"),
    "nor the shell above one": ([idler(100), holder(101, ppid=100)], REAP | had(), "spare no-gpu"),
    "nor one that is only exiting": ([idler(100, exiting=True)], REAP | had(), "spare no-gpu"),
    "one that is exiting of gpuleash's SIGTERM": (
        [idler(100, exiting=True)], REAP | had() | {"history": noted(TERM, holder(), job=None)}, "end user-has-no-job",
    ),

    # Unowned=adopt
    "one that began during a finished job": ([holder()], ADOPT | had(j1=FINISHED), ENDS_ADOPTED),
    "and during one that runs": ([holder()], ADOPT | had(j1=FINISHED, j2=answer("RUNNING")), ADOPTED),
    "and during one that may have begun": ([holder()], ADOPT | had(j1=FINISHED, j2=answer("RUNNING", 21.5)), ADOPTED),
    "and during one whose start is not known": ([holder()], ADOPT | had(j1=FINISHED, j2=None), ADOPTED),
    "but before one that runs": ([holder()], ADOPT | had(j1=FINISHED, j2=answer("RUNNING", 22.0)), ENDS_ADOPTED),
    "the same, by that job's Prolog": (
        [holder(), job(2, began=21.0)], ADOPT | had(j1=FINISHED, j2=answer("RUNNING", 20.5)), ENDS_ADOPTED,
    ),
    "the same, by its Prolog alone": ([holder(), job(2, began=21.0)], ADOPT | had(j1=FINISHED, j2=None), ENDS_ADOPTED),
    "not by another slurmd's Prolog": (
        [holder(), job(2, began=21.0, node="a")], ADOPT | had(j1=FINISHED, j2=None) | ON_B, ADOPTED,
    ),
    "only during one that may have begun": ([holder()], ADOPT | had(j1=answer("FAILED", 19.0, 90.0)), UNOWNED),
    "just after one surely began": ([holder()], ADOPT | had(j1=answer("FAILED", 18.5, 90.0)), ENDS_ADOPTED),
    "just after its Prolog": ([holder(), job(began=19.8)], ADOPT | had(j1=answer("FAILED", 19.5, 90.0)), ENDS_ADOPTED),
    "before a late Prolog": ([holder(), job(began=25.0)], ADOPT | had(j1=answer("FAILED", 18.5, 90.0)), ENDS_ADOPTED),
    "in doubt, before a late Prolog": (
        [holder(), job(began=25.0)], ADOPT | had(j1=answer("FAILED", 19.5, 90.0)), UNOWNED,
    ),
    "only during one whose start is not known": ([holder()], ADOPT | had(j1=None), UNOWNED),
    "after the job's end": ([holder(started=95)], ADOPT | had(j1=FINISHED), UNOWNED),
    "during one that only its Epilog's record remembers": ([holder(), job(ended=90.0)], ADOPT | had(), ENDS_ADOPTED),
    "not another user's": ([holder(), job(ended=90.0, uid=BEN)], ADOPT | had(), UNOWNED),
    "nor one that was over by then": ([holder(), job(ended=15.0)], ADOPT | had(), UNOWNED),
    "nor one that ended only later on another slurmd": (
        [holder(started=95), job(node="a", ended=NOW)], ADOPT | had(j1=FINISHED) | ON_B, UNOWNED,
    ),
    "a record with no Prolog does not keep it": (
        [holder(), Job(job=1, uid=ANA, ended=90.0)], ADOPT | had(j2=FINISHED), ENDS_ADOPTED,
    ),
    "during one that is over only on another slurmd": (
        [holder(), job(node="a", ended=NOW)], ADOPT | had(j1=answer("RUNNING")) | ON_B, ADOPTED,
    ),
    "since the answer, during a job that it lacks": (
        [holder(started=80), job(ended=90.0), job(2, began=70.0)], ADOPT | had(asked=60.0), ADOPTED,
    ),
    "since the answer, during a job that the controller lists and the node does not": (
        [holder(started=80), job(ended=90.0)], ADOPT | had(asked=60.0, j2=answer("RUNNING")), ADOPTED,
    ),
    "since the answer, during a job that runs again": (
        [holder(started=80), job(ended=90.0), job(2, began=70.0, ended=30.0)], ADOPT | had(asked=60.0), ADOPTED,
    ),
    "one that began before any job, while one runs": ([holder(started=2)], ADOPT | had(j1=answer("RUNNING")), UNOWNED),
    "with no answer": ([holder()], ADOPT, UNOWNED),
    "under Unowned=report": ([holder()], EPILOG | had(j1=FINISHED), UNOWNED),
    "in a partition that adopts": (
        [holder(), job(ended=90.0, partition="p")],
        EPILOG | had() | {"settings": {"partitions": {"p": Settings(unowned="adopt")}}}, ENDS_ADOPTED,
    ),
    "one with no GPU is not adopted": ([idler(100)], ADOPT | had(j1=FINISHED), "spare no-gpu"),
    "a loop that would respawn one": ([idler(100), holder(101, ppid=100)], ADOPT | had(j1=FINISHED), ENDS_ADOPTED),
    "the same in a login": (
        [idler(100, ppid=102), holder(101, ppid=100), idler(102, ppid=9), SSHD], ADOPT | had(j1=FINISHED), ENDS_ADOPTED,
    ),
    "not one that is older than the job": (
        [idler(100, started=2), holder(101, ppid=100)], ADOPT | had(j1=FINISHED), "spare no-gpu",
    ),
    "though its holder goes": ([idler(started=2), holder(ppid=101)], ADOPT | had(j1=FINISHED), ENDS_ADOPTED),
    "unless it works for an older holder": (
        [holder(101, started=2), holder(ppid=101)], ADOPT | had(j1=FINISHED), UNOWNED,
    ),
    "a holder that was respawned after the job's end": (
        [idler(), holder(ppid=101, started=95)], ADOPT | had(j1=FINISHED), ENDS_ADOPTED,
    ),
    "a loop that has started a holder for a newer job": (
        [idler(100), holder(101, ppid=100, started=95)], ADOPT | had(j1=FINISHED, j2=answer("RUNNING", 91.0)), ADOPTED,
    ),
    "a shell with a terminal above one": (
        [idler(100, terminal=True), holder(101, ppid=100)], ADOPT | had(j1=FINISHED), "spare no-gpu",
    ),
    "tmux above one": (
        [idler(100, program="/bin/tmux"), holder(101, ppid=100)], ADOPT | had(j1=FINISHED), "spare no-gpu",
    ),
    "the user's sshd above one": (
        [idler(100, program="/sbin/sshd"), holder(101, ppid=100)], ADOPT | had(j1=FINISHED), "spare no-gpu",
    ),
    "a shell that root's sshd started": (
        [idler(100, ppid=9), holder(101, ppid=100), SSHD], ADOPT | had(j1=FINISHED), "spare no-gpu",
    ),
    "a shell whose parent cannot be read": (
        [idler(100, ppid=9), holder(101, ppid=100)], ADOPT | had(j1=FINISHED), "spare no-gpu",
    ),
    "what is above a login": (
        [idler(100), idler(ppid=100, terminal=True), holder(102, ppid=101)], ADOPT | had(j1=FINISHED), "spare no-gpu",
    ),
    "another user's process above one": (
        [idler(100, uid=BEN), holder(101, ppid=100)], ADOPT | had(j1=FINISHED), "spare no-gpu",
    ),
    "what is above a process that was not scanned": (
        [idler(100), idler(ppid=100), holder(102, ppid=101)], ADOPT | had(j1=FINISHED) | {"passed_over": {101}},
        "spare no-gpu",
    ),
    "a holder that works for an older one with a terminal": (
        [holder(101, started=2, terminal=True), holder(ppid=101)], ADOPT | had(j1=FINISHED), UNOWNED,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLE)
def test_verdict(name):
    things, options, expected = TABLE[name]
    assert verdicts(scene(*things, **options))[100] == expected


# What else the decision on pid 100 says.
DETAILS = {
    "by its environment": ([holder(job=1), job(ended=90.0)], EPILOG, {"evidence": ENVIRONMENT, "job": 1, "since": 90}),
    "by a SIGTERM": (
        [holder(), OVER], HEALTH | {"history": noted(TERM, holder())}, {"evidence": ENVIRONMENT, "job": 1},
    ),
    "adopted, it is named for the job that ends last": (
        [holder()], ADOPT | had(j3=FINISHED, j2=answer("FAILED", ended=95.0), j1=FINISHED),
        {"evidence": NO_EVIDENCE, "job": 2, "jobs": (1, 2, 3), "since": 96},
    ),
    "or for one that runs": ([holder()], ADOPT | had(j1=FINISHED, j2=answer("RUNNING")), {"job": 2, "jobs": (1, 2)}),
    "nobody's": ([holder()], REAP | had(j1=FINISHED), {"evidence": NO_EVIDENCE, "job": None, "jobs": (), "since": NOW}),
}  # fmt: skip


@pytest.mark.parametrize("name", DETAILS)
def test_details(name):
    things, options, expected = DETAILS[name]
    assert fields(decisions(scene(*things, **options))[100], expected) == expected


SHELL_AS_INIT = idler(1, ppid=0, program="/bin/bash", session=SESSION)
USERS_SYSTEMD = idler(9, name="systemd")

# Whether the first process has lost the parent that started it.
ORPHANS = {
    "a child of init": ([holder(), idler(1, ppid=0, uid=0)], True),
    "a child of root's sshd": ([holder(ppid=9), SSHD], False),
    "a child of its user's shell": ([holder(ppid=101), idler(session=50)], False),
    "a child of systemd --user": ([holder(ppid=9), USERS_SYSTEMD], True),
    "a child of a job's process that is named systemd": ([holder(ppid=9), USERS_SYSTEMD.but(job=1)], False),
    "a child of a systemd that is not init's": ([holder(ppid=9), USERS_SYSTEMD.but(ppid=8)], False),
    "a command of a container's PID 1, which is the user's shell": ([holder(), SHELL_AS_INIT], False),
    "one that it started with setsid": ([holder(session=100), SHELL_AS_INIT], False),
    "that shell's own fork": ([holder(forked=True, program="/bin/bash"), SHELL_AS_INIT], False),
    "another program's fork, which that shell adopted": ([holder(forked=True), SHELL_AS_INIT], True),
    "one from another session": ([holder(session=50), SHELL_AS_INIT], True),
    "one with another mark": ([process(), SHELL_AS_INIT], True),
}


@pytest.mark.parametrize("name", ORPHANS)
def test_orphans(name):
    things, expected = ORPHANS[name]
    assert unmarked.is_orphan(things[0], scene(*things)) == expected
