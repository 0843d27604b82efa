"""What `gpuleash reap --orphans` means. Ana's job 1 and ben's job 2 are running."""

import pytest

from gpuleash.hooks import table
from gpuleash.kill import activity, on_request, rule
from gpuleash.model import Request
from lab.scene import (
    ALL_GPUS,
    ANA,
    BEN,
    GPU1,
    NOW,
    STUCK,
    WORKER,
    connect,
    helper,
    job,
    nvml,
    process,
    scene,
    schedule,
    step,
    stepd,
    verdicts,
)

JOBS = step(ended=None), stepd(), job(), step(2, 2, None, uid=BEN), stepd(2), job(2, uid=BEN)
BENS = process(200, of=2, uid=BEN)
IN_JOB, NO_JOB, ROOT = Request(uid=ANA, job=1), Request(uid=ANA), Request(uid=0)
CONTAINERS_SHELL = helper(1, of=0, ppid=0, program="/bin/bash")
RANK = process(devices=ALL_GPUS)
FINISHED = step(3, 3), job(3, NOW)
OTHER_JOB = step(3, 3, None), stepd(3), job(3)


def named(*pids, **facts):
    return Request(uid=ANA, pids=frozenset(pids)).but(**facts)


def on_gpu(request, *gpus, names_a_gpu=True):
    return request.but(gpus=frozenset(gpus), names_a_gpu=names_a_gpu)


def asking(request, **call):
    return {"hook": table.REAP_ORPHANS, "call": {"step": None, "request": request, **call}}


def meant(request, snapshot):
    trees = on_request.within_reach(request, rule.decide(snapshot), snapshot)
    return [tree for tree in trees if on_request.is_meant(tree, request, snapshot)]


def with_job(request, number):
    return asking(request.but(job=number), only_job=number)


# The pids of each tree that the request means.
MEANT = {
    "in a job, its orphans": (IN_JOB, [process(), process(101), BENS], {}, [[100], [101]]),
    "with the launcher above": (IN_JOB, [process(ppid=101), helper()], {}, [[101, 100]]),
    "not an orphan of no job": (IN_JOB, [process(of=0)], {}, []),
    "unless it is on its GPU": (on_gpu(IN_JOB, 0), [process(of=0), process(101, of=0, devices=GPU1)], {}, [[100]]),
    "and the job is the caller's own": (on_gpu(IN_JOB, 0), [process(of=0)], with_job(on_gpu(IN_JOB, 0), 1), []),
    "not one of her other job": (on_gpu(IN_JOB, 0), [process(of=3), *OTHER_JOB], {}, []),
    "unless it is a dead end": (IN_JOB, [process(of=3, **STUCK), *OTHER_JOB], {}, [[100]]),
    "and she has named no job": (IN_JOB, [process(of=3, **STUCK), *OTHER_JOB], with_job(IN_JOB, 1), []),
    "one that only names the job": (IN_JOB, [process(of=0, job=1, terminal=True)], {}, [[100]]),
    "a finished job's": (IN_JOB, [process(of=3), *FINISHED], {}, [[100]]),
    "one that this job keeps in use": (
        IN_JOB, [process(of=3, ppid=101, job=1), helper(of=3), *FINISHED], {}, [[101, 100]],
    ),
    "nothing of ben's, though she names his job": (Request(uid=ANA, job=2), [BENS], {}, []),

    "outside a job, the orphans of no job": (NO_JOB, [process(of=0), process(101), BENS.but(mark=0)], {}, [[100]]),
    "not one that names a job": (NO_JOB, [process(of=0, job=7)], {}, []),
    "nor one with a mark and no record": (NO_JOB, [process(of=9)], {}, []),
    "root with --job, that job's": (ROOT.but(job=2), [process(), BENS], with_job(ROOT, 2), [[200]]),

    "--pid, that one and all below it": (
        named(101), [helper(), process(ppid=101), helper(102, ppid=100), process(103)], {}, [[101, 100, 102]],
    ),
    "one below an orphan, and not that orphan": (named(100), [helper(), process(ppid=101)], {}, [[100]]),
    "anyone's, for root": (named(200, 100, uid=0), [process(of=0, uid=0), BENS], {}, [[100], [200]]),
    "not a tree with no GPU": (named(101), [helper(), process()], {}, []),
    "nor a task": (named(100), [process(ppid=11)], {}, []),
    "nor a command in a login": (
        named(100), [process(of=0, ppid=101), helper(of=0, ppid=9), helper(9, of=0, uid=0, name="sshd")], {}, [],
    ),
    "nor ben's": (named(200), [BENS], {}, []),
    "nor one that is gone": (named(300), [process()], {}, []),
    "--pid with its --job": (named(100, job=1), [process()], with_job(named(100), 1), [[100]]),
    "--pid with another --job": (named(100, job=3), [process()], with_job(named(100), 3), []),
    "a child of a container's PID 1": (named(100), [process(of=0), CONTAINERS_SHELL], {}, [[100]]),
    "and never that PID 1": (named(1), [process(of=0), CONTAINERS_SHELL], {}, []),

    "--gpu, by what is open": (on_gpu(IN_JOB, 1), [process(), process(101, devices=GPU1)], {}, [[101]]),
    "by what NVML lists": (on_gpu(IN_JOB, 1), [RANK, RANK.but(pid=101)], nvml({100: [0], 101: [1]}), [[101]]),
    "a whole tree, for one holder in it": (
        on_gpu(IN_JOB, 1), [process(), process(101, ppid=100, devices=GPU1)], {}, [[100, 101]],
    ),
    "one whose device names no GPU": (on_gpu(IN_JOB, 1), [process(devices=frozenset({"kfd"}))], {}, [[100]]),
    "--gpu with a --pid on another": (on_gpu(named(100), 1), [process()], {}, []),
}  # fmt: skip


@pytest.mark.parametrize("name", MEANT)
def test_what_is_meant(name):
    request, things, options, expected = MEANT[name]
    trees = meant(request, scene(*JOBS, *things, **asking(request) | options))
    assert sorted([each.process.pid for each in tree] for tree in trees) == expected


NOHUP, FORK = process(ignores_hangup=True), RANK.but(forked=True)
UNMARKED_FORK, IN_THE_JOBS_GPUS = FORK.but(mark=0), on_gpu(IN_JOB, 0, names_a_gpu=False)

# Why the one orphan has to be named.
DOUBTS = {
    "an idle engine need not": (IN_JOB, [process()], {}, None),
    "a nohup run": (IN_JOB, [NOHUP], {}, on_request.IGNORES_SIGHUP),
    "--pid names it": (named(100), [NOHUP], {}, None),
    "and so does --yes": (IN_JOB.but(yes=True), [NOHUP], {}, None),
    "what is under a daemon": (IN_JOB, [process(ppid=101), helper()], {"listening": [101]}, on_request.IS_A_DAEMON),
    "or under one that a script runs": (
        IN_JOB, [process(ppid=101), helper(ppid=102), helper(102)], {"listening": [101]}, on_request.IS_A_DAEMON,
    ),
    "an engine that listens is none": (IN_JOB, [process()], {"listening": [100]}, None),
    "nor is its helper": (IN_JOB, [process(), helper(ppid=100)], {"listening": [101]}, None),
    "a child of a container's PID 1, even with --yes": (
        NO_JOB.but(yes=True), [process(of=0), CONTAINERS_SHELL], {}, on_request.MAY_HAVE_A_PARENT,
    ),
    "but not a dead kernel's fork there": (NO_JOB, [process(of=0, forked=True), CONTAINERS_SHELL], {}, None),
    "anything, for root": (ROOT, [process(of=0)], {}, on_request.NOT_THE_CALLERS),
    "unless root names its job": (ROOT.but(job=1), [process()], {}, None),

    "NVML lists it on the GPU": (on_gpu(IN_JOB, 0), [RANK], nvml({100: [0, 1]}), None),
    "a fork that can be nowhere else": (on_gpu(IN_JOB, 0), [FORK], nvml(unexplained=[0]), None),
    "a fork that may be on another": (on_gpu(IN_JOB, 0), [FORK], nvml(unexplained=[0, 1]), on_request.GPU_UNKNOWN),
    "with no NVML": (on_gpu(IN_JOB, 0), [FORK], {}, on_request.GPU_UNKNOWN),
    "one that has only that GPU open": (on_gpu(IN_JOB, 0), [process()], {}, None),
    "what may be a monitor": (on_gpu(IN_JOB, 0), [RANK], nvml(unexplained=[0]), on_request.GPU_UNKNOWN),
    "a rank with a context is none": (on_gpu(IN_JOB, 0), [RANK.but(has_context=True)], nvml(unexplained=[0]), None),
    "a device with no number": (on_gpu(IN_JOB, 0), [process(devices=frozenset({"kfd"}))], {}, on_request.GPU_UNKNOWN),
    "the job's own is on the job's GPUs": (IN_THE_JOBS_GPUS, [FORK], nvml(unexplained=[0, 1]), None),
    "under MIG, any of no job": (NO_JOB.but(gpus_unknown=True), [process(of=0)], {}, on_request.GPU_UNKNOWN),
    "one of no job may not be": (IN_THE_JOBS_GPUS, [UNMARKED_FORK], nvml(unexplained=[0, 1]), on_request.GPU_UNKNOWN),
}  # fmt: skip


@pytest.mark.parametrize("name", DOUBTS)
def test_what_has_to_be_named(name):
    request, things, options, expected = DOUBTS[name]
    things, options = connect(*JOBS, *things, **asking(request) | options)
    snapshot = scene(*things, **options)
    (tree,) = meant(request, snapshot)
    assert on_request.doubt_about(tree, request, snapshot) == expected


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ({}, False),
        ({100: {"written": 9}}, True),
        ({100: {"wakes": 9}}, True),
        ({101: {"written": 9}}, True),
        ({101: {"wakes": 9}}, False),
        ({102: {"wakes": 9}}, False),
    ],
    ids=["idle", "a holder writes", "or polls", "its launcher writes", "or only polls", "a worker only polls"],
)
def test_whether_an_orphan_is_working(changed, expected):
    watch, things = activity.Watch(), [process(ppid=101), helper(), process(102, ppid=100, **WORKER)]
    (tree,) = meant(IN_JOB, watch.add_to(scene(*JOBS, *things, **asking(IN_JOB))))
    later = scene(*JOBS, *(each.but(**changed.get(each.pid, {})) for each in things), now=NOW + 1, **asking(IN_JOB))
    assert on_request.is_working(tree, watch.add_to(later)) is expected


def chosen(request, *processes):
    return request.but(chosen=frozenset(each.key for each in processes), chosen_at=NOW)


ASKED = "end user-asked"
FOR_JOB_1 = process(of=3, job=1)
IF_A_DEAD_END = ROOT.but(chosen_if_dead_ends=frozenset({process().key}))

# What pid 100 then is.
VERDICTS = {
    "one that was chosen": (chosen(IN_JOB, process()), [process()], ASKED),
    "one that was not": (chosen(IN_JOB, process(101)), [process(), process(101)], "spare orphan"),
    "not what is above it in a running step": (
        chosen(named(101), process(101)), [helper(100), process(101, ppid=100)], "spare step-live",
    ),
    "another process with its pid": (chosen(IN_JOB, process()), [process(started=NOW + 1)], "spare orphan"),
    "a worker that a chosen one starts since": (
        chosen(IN_JOB, process(101)), [process(ppid=101, started=NOW + 1), process(101)], ASKED,
    ),
    "not an older one, which was not meant": (
        chosen(IN_JOB, process(101)), [process(ppid=101, started=NOW), process(101)], "spare step-live",
    ),
    "nor a new child with no GPU": (
        chosen(IN_JOB, process(101)), [helper(100, ppid=101, started=NOW + 1), process(101)], "spare step-live",
    ),
    "a leftover keeps its own reason": (chosen(IN_JOB, process()), [process(of=3), *FINISHED], "end job-over"),
    "one that only seems to work for a job stays": (IN_JOB, [FOR_JOB_1, *FINISHED], "spare runs-for-job"),
    "until its user asks": (chosen(IN_JOB, FOR_JOB_1), [FOR_JOB_1, *FINISHED], "end job-over"),
    "a dead end that was in doubt": (IF_A_DEAD_END, [process(**STUCK)], ASKED),
    "not before it has been shown to be one": (IF_A_DEAD_END, [process(**STUCK, threads=2)], "spare orphan"),
    "nor once it works again": (IF_A_DEAD_END, [process()], "spare orphan"),
    "but while it exits": (IF_A_DEAD_END, [process(exiting=True)], ASKED),
    "root's own daemon, by its pid": (chosen(named(100, uid=0), process()), [process(of=0, uid=0)], ASKED),
    "never slurmd": (
        chosen(named(100, uid=0), process()), [process(of=0, uid=0, program="/sbin/slurmd")], "spare system",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict(name):
    request, things, expected = VERDICTS[name]
    assert verdicts(scene(*JOBS, *things, **asking(request)))[100] == expected


@pytest.mark.parametrize(
    ("asked", "server", "expected"),
    [
        (IN_JOB, process(), "spare has-client"),
        (named(100), process(), ASKED),
        (IN_JOB.but(yes=True), process(), ASKED),
        (IN_JOB, process(session=100, **WORKER), ASKED),
    ],
)
def test_a_server_with_a_running_client_goes_only_if_it_is_named_or_inherited_the_connection(asked, server, expected):
    things, options = connect(*JOBS, server, process(101, ppid=11), calls=[(101, 100)], **asking(chosen(asked, server)))
    assert verdicts(scene(*things, **options))[100] == expected


def test_a_named_supervisor_goes_no_later_than_its_worker():
    """Or it would respawn it."""
    things = helper(), process(ppid=101)
    sent = schedule(*JOBS, *things, dies_of_term={100, 101}, **asking(chosen(named(101), *things)))
    assert list(sent.items()) == [(101, [("TERM", 0)]), (100, [("TERM", 0)])]


def test_an_orphan_that_is_working_gets_sigterm_at_once_and_then_its_grace():
    sent = schedule(*JOBS, process(waits_for_work=True), **asking(chosen(IN_JOB, process())))
    assert sent == {100: [("TERM", 0), ("KILL", 30)]}


@pytest.mark.parametrize(("aim", "ended"), [(NO_JOB, {100, 101}), (on_gpu(NO_JOB, 1), {101}), (named(7), set())])
def test_leftovers_that_were_not_chosen_keep_their_own_time_and_only_within_the_aim(aim, ended):
    sent = schedule(process(of=3), process(101, of=3, devices=GPU1), *FINISHED, **asking(aim))
    assert sent == {pid: [("TERM", 5), ("KILL", 30)] for pid in ended}
