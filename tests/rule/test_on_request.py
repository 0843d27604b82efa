"""What `gpuleash reap --orphans` means. Ana's job 1 and ben's job 2 are running."""

import pytest

from gpuleash.hooks import table
from gpuleash.kill import on_request, rule
from gpuleash.model import SEEN, Request
from lab.scene import (
    ALL_GPUS,
    ANA,
    BEN,
    GPU1,
    NOW,
    STUCK,
    connect,
    helper,
    job,
    noted,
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


def named(*pids, **facts):
    return Request(uid=ANA, pids=frozenset(pids)).but(**facts)


def choose(request, *things, **options):
    snapshot = scene(*JOBS, *things, **asking(request), **options)
    return on_request.choose(request, rule.decide(snapshot), snapshot)


def asking(request):
    return {"hook": table.REAP_ORPHANS, "call": {"step": None, "request": request}}


# The pids of each tree that the request means.
TABLE = {
    "in a job, its orphaned holders": (IN_JOB, [process(), process(101), BENS], {}, [[100], [101]]),
    "each with the holders below it, the top first": (
        IN_JOB, [process(103, ppid=102), process(102, ppid=101), helper(ppid=100), process()], {}, [[100, 102, 103]],
    ),
    "not a task, nor its child": (IN_JOB, [process(ppid=11), process(101, ppid=100)], {}, []),
    "nor a task that has been noted": (IN_JOB, [process(ppid=11)], {"history": noted(SEEN, process())}, []),
    "nor an orphan with no GPU": (IN_JOB, [helper()], {}, []),
    "nor a holder whose parent lives": (IN_JOB, [process(ppid=101), helper()], {}, []),
    "unless it is a leftover": (
        IN_JOB, [process(ppid=101), helper()], {"history": noted(SEEN, process())}, [[100]],
    ),
    "nested leftovers are one tree": (
        IN_JOB, [process(), process(101, ppid=100), process(102, ppid=101)],
        {"history": noted(SEEN, process(101)) | noted(SEEN, process(102))}, [[100, 101, 102]],
    ),
    "nor what the command was started from": (IN_JOB, [process()], {"own": frozenset({100})}, []),
    "nor an orphan of no job": (IN_JOB, [process(of=0)], {}, []),
    "nor one of her other job": (IN_JOB, [process(of=3), step(3, 3, None), stepd(3)], {}, []),
    "one that only names the job": (IN_JOB, [process(of=0, job=1, terminal=True)], {}, [[100]]),
    "a finished job's holder that this job keeps in use": (
        IN_JOB, [process(of=3, ppid=101, job=1), helper(of=3), step(3, 3), job(3, NOW)], {}, [[100]],
    ),
    "nothing of ben's, though she names his job": (Request(uid=ANA, job=2), [BENS], {}, []),

    "outside a job, the orphans of no job": (NO_JOB, [process(of=0), process(101), BENS.but(mark=0)], {}, [[100]]),
    "not one that names a job": (NO_JOB, [process(of=0, job=7)], {}, []),
    "nor one with a mark and no record": (NO_JOB, [process(of=9)], {}, []),

    "root, only dead ends": (ROOT, [process(of=0, uid=0), process(101), BENS.but(**STUCK)], {}, [[200]]),
    "not one with a holder below it that works": (ROOT, [process(**STUCK), process(101, ppid=100)], {}, []),
    "root with --job, that job's orphans": (ROOT.but(job=2), [process(), BENS], {}, [[200]]),
    "root with --pid, anyone's": (named(200, 100, uid=0), [process(of=0, uid=0), BENS], {}, [[100], [200]]),

    "--pid, that one and all below it": (
        named(101), [helper(), process(ppid=101), helper(102, ppid=100), process(103)], {}, [[101, 100, 102]],
    ),
    "one below an orphan, and not that orphan": (named(100), [helper(), process(ppid=101)], {}, [[100]]),
    "one that systemd --user has adopted": (
        named(100), [helper(9, of=0, name="systemd", ppid=1), process(ppid=9)], {}, [[100]],
    ),
    "not a tree with no GPU": (named(101), [helper(), process()], {}, []),
    "nor a task": (named(100), [process(ppid=11)], {}, []),
    "nor a command in a login": (
        named(100), [process(of=0, ppid=101), helper(of=0, ppid=9), helper(9, of=0, uid=0, name="sshd")], {}, [],
    ),
    "nor ben's": (named(200), [BENS], {}, []),
    "nor one that is gone": (named(300), [process()], {}, []),
    "--pid with its --job": (named(100, job=1), [process()], {}, [[100]]),
    "--pid with another --job": (named(100, job=3), [process()], {}, []),

    "--gpu, by what is open": (IN_JOB.but(gpu=1), [process(), process(101, devices=GPU1)], {}, [[101]]),
    "GPU 0": (IN_JOB.but(gpu=0), [process(), process(101, devices=GPU1)], {}, [[100]]),
    "with no NVML, all that have it open": (
        IN_JOB.but(gpu=1), [RANK, RANK.but(pid=101, forked=True)], {}, [[100], [101]],
    ),
    "by what NVML lists": (IN_JOB.but(gpu=1), [RANK, RANK.but(pid=101)], nvml({100: [0], 101: [1]}), [[101]]),
    "a whole tree, for one holder in it": (
        IN_JOB.but(gpu=1), [process(), process(101, ppid=100, devices=GPU1)], {}, [[100, 101]],
    ),
    "a dead rank's fork, and not a monitor": (
        IN_JOB.but(gpu=1), [RANK, RANK.but(pid=101, forked=True)], nvml(unexplained=[1]), [[101]],
    ),
    "a listed holder, and not a monitor": (
        IN_JOB.but(gpu=1), [RANK, RANK.but(pid=101)], nvml({101: [1]}, unexplained=[1]), [[101]],
    ),
    "a program, if nothing else explains the memory": (IN_JOB.but(gpu=1), [RANK], nvml(unexplained=[1]), [[100]]),
    "--gpu with a --pid on another": (named(100, gpu=1), [process()], {}, []),

    "a leftover with the leftovers above it, which would respawn it": (
        NO_JOB.but(gpu=0), [process(of=3, ppid=101), helper(of=3, ppid=102), helper(102, of=3), *FINISHED], {},
        [[100, 101, 102]],
    ),
    "but not their worker on another GPU": (
        named(100), [process(of=3, ppid=101), process(102, of=3, ppid=101, devices=GPU1), helper(of=3), *FINISHED], {},
        [[100, 101]],
    ),
    "nor another job's leftover above it": (
        named(100), [process(of=3, ppid=101), helper(of=4), *FINISHED, step(4, 4), job(4, NOW)], {}, [[100]],
    ),

    "in a container whose PID 1 is her shell, not that shell's command": (
        NO_JOB, [process(of=0), CONTAINERS_SHELL], {}, [],
    ),
    "but a dead kernel's fork": (NO_JOB, [process(of=0, forked=True), CONTAINERS_SHELL], {}, [[100]]),
    "and a command that she names": (named(100), [process(of=0), CONTAINERS_SHELL], {}, [[100]]),
    "and never the shell": (named(1), [process(of=0), CONTAINERS_SHELL], {}, []),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLE)
def test_what_is_meant(name):
    request, things, options, expected = TABLE[name]
    assert sorted([each.process.pid for each in tree] for tree in choose(request, *things, **options)) == expected


def chosen(request, *processes):
    return request.but(chosen=frozenset(each.key for each in processes))


ASKED = "end user-asked"
FOR_JOB_1 = process(of=3, job=1)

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
    "not an older one, which the user was not asked about": (
        chosen(IN_JOB, process(101)), [process(ppid=101, started=NOW), process(101)], "spare step-live",
    ),
    "nor a new child with no GPU": (
        chosen(IN_JOB, process(101)), [helper(100, ppid=101, started=NOW + 1), process(101)], "spare step-live",
    ),
    "nor the new worker of one that was not chosen": (
        chosen(IN_JOB, process(102)), [process(ppid=101, started=NOW + 1), process(101)], "spare step-live",
    ),
    "a leftover keeps its own reason": (chosen(IN_JOB, process()), [process(of=3), *FINISHED], "end job-over"),
    "one that only seems to work for a job stays": (IN_JOB, [FOR_JOB_1, *FINISHED], "spare runs-for-job"),
    "until its user asks": (chosen(IN_JOB, FOR_JOB_1), [FOR_JOB_1, *FINISHED], "end job-over"),
    "for root, a dead end": (chosen(ROOT, process()), [process(**STUCK)], ASKED),
    "not before it has been shown to be one": (chosen(ROOT, process()), [process(**STUCK, threads=2)], "spare orphan"),
    "nor once it works again": (chosen(ROOT, process()), [process()], "spare orphan"),
    "but while it exits": (chosen(ROOT, process()), [process(exiting=True)], ASKED),
    "root's own daemon, by its pid": (chosen(named(100, uid=0), process()), [process(of=0, uid=0)], ASKED),
    "never slurmd": (
        chosen(named(100, uid=0), process()), [process(of=0, uid=0, program="/sbin/slurmd")], "spare system",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict(name):
    request, things, expected = VERDICTS[name]
    assert verdicts(scene(*JOBS, *things, **asking(request)))[100] == expected


@pytest.mark.parametrize(("asked", "expected"), [(IN_JOB, "spare has-client"), (named(100), ASKED)])
def test_a_server_with_a_running_client_goes_only_if_it_is_named(asked, expected):
    things = *JOBS, process(), process(101, ppid=11)
    things, options = connect(*things, calls=[(101, 100)], **asking(chosen(asked, process())))
    assert verdicts(scene(*things, **options))[100] == expected


def test_a_named_supervisor_goes_no_later_than_its_worker():
    """Or it would respawn it."""
    things = helper(), process(ppid=101)
    sent = schedule(*JOBS, *things, dies_of_term={100, 101}, **asking(chosen(named(101), *things)))
    assert list(sent.items()) == [(101, [("TERM", 0)]), (100, [("TERM", 0)])]


def test_an_orphan_that_is_working_gets_sigterm_at_once_and_then_its_grace():
    sent = schedule(*JOBS, process(waits_for_work=True), **asking(chosen(IN_JOB, process())))
    assert sent == {100: [("TERM", 0), ("KILL", 30)]}


def test_root_ends_a_dead_end_with_threads_as_soon_as_it_is_shown_to_be_one():
    sent = schedule(*JOBS, process(**STUCK, threads=2), **asking(chosen(ROOT, process())))
    assert sent == {100: [("TERM", 0.25), ("KILL", 1.25)]}
