"""Does running work have it in use? Ana's job 1, on GPU 0, is over. Her job 2 runs on GPU 1."""

import pytest

from gpuleash.model import IN_USE, NO_LONGER_IN_USE, UNKNOWN_PID, Command, Socket
from lab.scene import (
    ALL_GPUS,
    BATCH,
    BEN,
    CRASH,
    EPILOG,
    GPU1,
    KILLED,
    NOW,
    SITE,
    STUCK,
    TICK,
    connect,
    decisions,
    helper,
    job,
    noted,
    nvml,
    process,
    scene,
    schedule,
    step,
    stepd,
)

OVER = step(keep=True), job(ended=NOW, gpus="0")
JOBS = *OVER, step(2, 2, None, gpus="1"), stepd(2), job(2, gpus="1")
CLIENT = process(200, of=2, ppid=12, devices=GPU1)
ENDS, HAS_CLIENT, ON_ITS_GPU, PANE = "end job-over", "spare has-client", "spare on-jobs-gpu", "spare shared-terminal"
SCOPE_GPU = {"settings": {"scope": "gpu"}}
DAEMON = {"listening": [101]}
RANK = process(devices=ALL_GPUS)
UNREADABLE = {"sockets": {1: Socket(peers=(2,))}, "clients": {1: (100,), 2: (UNKNOWN_PID,)}}


def calls(*pairs):
    return {"calls": pairs}


def socket(**facts):
    return {"sockets": {1: Socket(**facts)}, "clients": {1: (100,)}}


def tmux(pid=101, **facts):
    return helper(pid, name="tmux: server", program="/bin/tmux", **facts)


def judge(things, options):
    things, options = connect(*things, **options)
    return decisions(scene(*things, **options))


def check(found, expected):
    """What is in use is also said to be so for job 2."""
    assert {pid: f"{found[pid].action} {found[pid].reason}" for pid in expected} == expected
    assert all(found[pid].jobs == (() if verdict.startswith("end") else (2,)) for pid, verdict in expected.items())


TABLE = {
    # Connections
    "a leak beside a sibling job": ([process(), CLIENT], {}, {100: ENDS}),
    "a server with a client": ([process(), CLIENT], calls((200, 100)), {100: HAS_CLIENT}),
    "what is above and below it, and not a holder beside it": (
        [process(ppid=101), helper(), process(102, ppid=100), process(103, ppid=101), process(104), CLIENT],
        calls((200, 100)), {101: HAS_CLIENT, 102: HAS_CLIENT, 103: ENDS, 104: ENDS},
    ),
    "the same, deep in a tree": (
        [process(ppid=101), helper(ppid=102), helper(102), helper(103, ppid=102), CLIENT], calls((200, 100)),
        {102: HAS_CLIENT, 103: HAS_CLIENT},
    ),
    "all below a daemon that has a client": (
        [helper(), helper(102, ppid=101), process(ppid=102), CLIENT], calls((200, 101)), {100: HAS_CLIENT},
    ),
    "a server behind a proxy that stays because it holds no GPU": (
        [helper(), process(), CLIENT], calls((200, 101), (101, 100)) | SCOPE_GPU, {100: HAS_CLIENT},
    ),
    "not if the proxy has no client": ([helper(), process(), CLIENT], calls((101, 100)) | SCOPE_GPU, {100: ENDS}),
    "three servers, two in one tree": (
        [process(), helper(ppid=100), process(102), process(103), helper(104, ppid=103), CLIENT],
        calls((200, 100), (200, 101), (200, 102), (200, 103), (200, 104)),
        {100: HAS_CLIENT, 102: HAS_CLIENT, 103: HAS_CLIENT},
    ),
    "a daemon that it has called, and one which that has called": (
        [process(), helper(), helper(102), helper(103, ppid=102), CLIENT], calls((200, 100), (100, 101), (101, 102)),
        {101: HAS_CLIENT, 102: HAS_CLIENT, 103: HAS_CLIENT},
    ),
    "the same where the kernel does not say who called": (
        [process(), helper(), CLIENT],
        calls((200, 100)) | {"sockets": {1: Socket(peers=(2,))}, "clients": {1: (100,), 2: (101,)}}, {101: HAS_CLIENT},
    ),
    "two daemons that have called each other": (
        [process(), helper(), CLIENT], calls((200, 100), (100, 101), (101, 100)), {100: HAS_CLIENT, 101: HAS_CLIENT},
    ),
    "a server that also has a connection to nobody known": (
        [process(), CLIENT], calls((200, 100)) | socket(peers=(2,)), {100: HAS_CLIENT},
    ),
    "not the server's other clients": (
        [process(), process(101), CLIENT], calls((200, 100), (101, 100)), {100: HAS_CLIENT, 101: ENDS},
    ),
    "nor another user's leftover that it has called": (
        [process(), process(101, of=3, uid=BEN), step(3, 3, uid=BEN), job(3, NOW, uid=BEN), CLIENT],
        calls((200, 100), (100, 101)), {100: HAS_CLIENT, 101: ENDS},
    ),
    "a leak that is only a client itself": ([process(), CLIENT], calls((100, 200)), {100: ENDS}),
    "a server that only listens": ([process(), CLIENT], socket(listens=True), {100: ENDS}),
    "another user's client": ([process(), CLIENT.but(uid=BEN)], calls((200, 100)), {100: ENDS}),
    "a client that is a leftover too": ([process(), helper(job=1)], calls((101, 100)), {100: ENDS}),
    "a client in a login": ([process(), helper(of=0)], calls((101, 100)), {100: ENDS}),
    "one with a stale SLURM_JOB_ID": ([process(), helper(of=0, job=1)], calls((101, 100)), {100: ENDS}),
    "one with the running job's": ([process(), helper(of=0, job=2)], calls((101, 100)), {100: HAS_CLIENT}),
    "a daemon of the running job": ([process(), helper(of=2)], calls((101, 100)), {100: HAS_CLIENT}),
    "one of a finished job, which was not scanned": (
        [process(), helper(of=3), step(3, 3), job(3, NOW)], calls((101, 100)) | {"passed_over": {101}}, {100: ENDS},
    ),
    "one of the server's own step, which was not scanned": (
        [process(), helper(task=1)], calls((101, 100)) | {"passed_over": {101}}, {100: ENDS},
    ),
    "a client that cannot be read": ([process()], UNREADABLE, {100: HAS_CLIENT}),
    "a client that the kernel does not name": ([process()], socket(), {100: HAS_CLIENT}),
    "a server that the kernel does not name": ([process()], socket(outbound=True), {100: ENDS}),
    "a client on another machine": ([process()], socket(local=False), {100: ENDS}),
    "a stuck worker with its rank's socket": ([process(**STUCK), CLIENT], calls((200, 100)), {100: ENDS}),
    "idle workers that share their rank's socket": (
        [process(forked=True), process(101, forked=True), CLIENT],
        {"sockets": {1: Socket(peers=(2,))}, "clients": {1: (100, 101), 2: (200,)}}, {100: ENDS, 101: ENDS},
    ),
    "a fork with a client of its own": ([process(forked=True), CLIENT], calls((200, 100)), {100: HAS_CLIENT}),

    # With no daemon above it, nothing is another job's
    "an orphan on the other job's GPU": ([process(devices=GPU1)], {}, {100: ENDS}),
    "one that NVML lists there": ([RANK], nvml({100: [1]}), {100: ENDS}),
    "a fork beside a dead pid on that GPU": ([RANK.but(forked=True)], nvml(unexplained=[0, 1]), {100: ENDS}),
    "a rank with no NVML": ([RANK], {}, {100: ENDS}),
    "one where the indexes are not known": ([RANK], {"site": SITE.but(minors=None)}, {100: ENDS}),
    "what an agent starts, which takes no orders": ([helper(), process(ppid=101, devices=GPU1)], {}, {100: ENDS}),
    "the fork of a rank, although that listens": (
        [RANK.but(pid=101), RANK.but(ppid=101, forked=True)], DAEMON | nvml(unexplained=[0, 1]), {100: ENDS},
    ),
    "the child of a server that NVML lists": (
        [process(101), process(ppid=101, devices=GPU1)], DAEMON | nvml({100: [1], 101: [0]}), {100: ENDS},
    ),
    "what another user's daemon has adopted": (
        [helper(of=0, uid=0), process(ppid=101, devices=GPU1)], DAEMON, {100: ENDS},
    ),

    # What a daemon has started
    "work on the other job's GPU, and its daemon": (
        [helper(), process(ppid=101, devices=GPU1), process(102, ppid=101)], DAEMON,
        {100: ON_ITS_GPU, 101: ON_ITS_GPU, 102: ENDS},
    ),
    "that work's children, and the daemon's other helpers": (
        [helper(), process(ppid=101, devices=GPU1), process(102, ppid=100), helper(103, ppid=101),
         helper(104, ppid=103)], DAEMON, {102: ON_ITS_GPU, 103: ON_ITS_GPU, 104: ON_ITS_GPU},
    ),
    "not the supervisor of the finished job's own holder": (
        [helper(), process(ppid=101, devices=GPU1), helper(103, ppid=101), process(102, ppid=103)], DAEMON,
        {101: ON_ITS_GPU, 102: ENDS, 103: ENDS},
    ),
    "nor that holder, under the same shell": (
        [helper(), helper(103, ppid=101), process(ppid=103, devices=GPU1), process(102, ppid=103)], DAEMON,
        {100: ON_ITS_GPU, 102: ENDS, 103: ON_ITS_GPU},
    ),
    "a daemon that such work has called": (
        [helper(), process(ppid=101, devices=GPU1), helper(102)], DAEMON | calls((100, 102)), {102: ON_ITS_GPU},
    ),
    "not all of its own tree for a call within it": (
        [helper(), helper(103, ppid=101), process(ppid=103, devices=GPU1), process(102, ppid=101)],
        DAEMON | calls((100, 101), (103, 100), (100, 103)), {100: ON_ITS_GPU, 102: ENDS},
    ),
    "under a daemon that cannot be read": (
        [helper(unseen="denied"), process(ppid=101, devices=GPU1)], {}, {100: ON_ITS_GPU},
    ),
    "under one that has only asked NVML": ([process(101), process(ppid=101, devices=GPU1)], DAEMON, {100: ON_ITS_GPU}),
    "under one that has every file open, and pins nothing": (
        [RANK.but(pid=101), RANK.but(ppid=101)], DAEMON | nvml({100: [1]}), {100: ON_ITS_GPU},
    ),
    "a rank that only has every GPU open": ([helper(), RANK.but(ppid=101)], DAEMON | nvml({100: [0]}), {100: ENDS}),
    "one that NVML lists on the other job's": (
        [helper(), RANK.but(ppid=101)], DAEMON | nvml({100: [1]}), {100: ON_ITS_GPU},
    ),
    "one with every GPU open, and no NVML": ([helper(), RANK.but(ppid=101)], DAEMON, {100: ON_ITS_GPU}),
    "a dead end on the other job's GPU": ([helper(program="/bin/init"), process(ppid=101, devices=GPU1, **STUCK)],
                                          DAEMON, {100: ENDS}),
    "one on another user's GPU": (
        [helper(), process(ppid=101, devices=frozenset({"nvidia3"})), job(3, uid=BEN, gpus="2")], DAEMON, {100: ENDS},
    ),
    "where Slurm hands out no GPUs": (
        [helper(), process(ppid=101, devices=GPU1)], DAEMON | {"site": SITE.but(gres=False)}, {100: ENDS},
    ),
    "where the indexes are not known, any may be the other job's": (
        [helper(), process(ppid=101)], DAEMON | {"site": SITE.but(minors=None)}, {100: ON_ITS_GPU},
    ),
    "not for what pins nothing": ([helper(), helper(102, ppid=101)], DAEMON | {"site": SITE.but(minors=None)},
                                  {102: ENDS}),
    "what it started before the other job began": (
        [helper(started=2), process(ppid=101, devices=GPU1, started=4)], DAEMON, {100: ENDS},
    ),
    "a new worker of that": (
        [helper(started=2), process(102, ppid=101, devices=GPU1, started=4), process(ppid=102, devices=GPU1)], DAEMON,
        {100: ENDS},
    ),

    # Environments and panes
    "work with the other job's environment": ([helper(job=2)], {}, {101: "spare runs-for-job"}),
    "work with its own job's": ([helper(job=1)], {}, {101: ENDS}),
    "a pane opened since the other job began": (
        [tmux(), process(102, ppid=101, started=50)], {}, {101: PANE, 102: PANE},
    ),
    "one of screen": ([helper(program="/bin/screen"), helper(102, ppid=101, started=50)], {}, {102: PANE}),
    "an older pane": ([tmux(started=2), helper(102, ppid=101, started=5 - 2 * TICK)], {}, {101: ENDS, 102: ENDS}),
    "one opened as the job began": ([tmux(started=4), helper(102, ppid=101, started=5 - TICK)], {}, {102: PANE}),
    "the pane that came with the server": ([tmux(), process(ppid=101, started=21.9)], {}, {100: ENDS, 101: ENDS}),
    "a second pane that was opened as soon": (
        [tmux(), process(102, ppid=101, started=20.1), process(ppid=101, started=20.2)], {}, {100: PANE, 102: ENDS},
    ),
    "a first pane whose server is older than the other job": (
        [tmux(started=4.5), process(ppid=101, started=5.5)], {}, {100: PANE},
    ),
    "a pane with no GPU yet keeps its server, under Scope=gpu too": (
        [tmux(started=2), process(ppid=101, started=3), helper(102, ppid=101, started=50)], SCOPE_GPU,
        {100: ENDS, 101: PANE},
    ),
    "one from two seconds later": ([tmux(), process(ppid=101, started=22)], {}, {100: PANE}),
    "a new command in an old pane": (
        [tmux(started=2), helper(102, ppid=101, started=3), process(ppid=102, started=50)], {}, {100: PANE},
    ),
    "a new worker of an old holder in a pane": (
        [tmux(started=2), process(102, ppid=101, started=3), process(ppid=102, started=50)], {}, {100: ENDS},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLE)
def test_beside_another_job(name):
    things, options, expected = TABLE[name]
    check(judge((*JOBS, *things), EPILOG | options), expected)


def sharing(began):
    """Job 2 has the same device as job 1: through MIG or shards, or after it."""
    return *OVER, job(2, gpus="0", began=began)


SAME_DEVICE = {
    "what was on it before the next job got it": ([process(ppid=101), helper(), *sharing(NOW + 1)], ENDS),
    "what an old daemon starts on it for the next job": (
        [process(ppid=101, started=NOW + 2), helper(), *sharing(NOW + 1)], ON_ITS_GPU,
    ),
    "a job's own holder, beside an older job on the device": ([process(), *sharing(5.0)], ENDS),
    "what a daemon from before the other job started since": (
        [process(ppid=102, started=40), helper(102, ppid=101, started=40), helper(), *sharing(30.0)], ON_ITS_GPU,
    ),
    "what began after its own job's end, with no daemon": ([process(started=NOW + 1), *sharing(5.0)], ENDS),
}  # fmt: skip


@pytest.mark.parametrize("name", SAME_DEVICE)
def test_on_a_device_that_two_jobs_have(name):
    things, expected = SAME_DEVICE[name]
    check(judge(things, EPILOG | DAEMON), {100: expected})


def test_a_step_leaves_what_works_for_another_job():
    things = process(job=2), step(), job(), job(2)
    check(judge(things, {}), {100: "spare runs-for-job"})


def test_with_no_other_job_an_unreadable_client_keeps_nothing():
    check(judge((process(), *OVER, job(2, uid=BEN)), EPILOG | UNREADABLE), {100: ENDS})


def test_a_server_for_two_jobs_stays_until_the_second_is_over():
    things = process(), *JOBS, helper(of=3), step(3, 3), job(3, NOW), CLIENT
    check(judge(things, EPILOG | calls((101, 100), (200, 100))), {100: HAS_CLIENT, 101: ENDS})


def test_a_task_whose_step_has_no_record_is_a_client():
    things = process(), *OVER, stepd(2), CLIENT.but(job=2)
    check(judge(things, EPILOG | calls((200, 100))), {100: HAS_CLIENT})


STEPS = step(gpus="0"), step(2, ended=None, gpus="1"), stepd(2), job(gpus="0,1")
STEP_OVER = "end step-over"

# What pid 100 is when step 1 ends, on GPU 0, while step 2 of the same job runs on GPU 1.
BESIDE_A_STEP = {
    "a leak": ([process(job=1)], {}, STEP_OVER),
    "a server with a client in the other step": ([process(), CLIENT], calls((200, 100)), HAS_CLIENT),
    "a client of a server in the other step": ([process(), CLIENT], calls((100, 200)), STEP_OVER),
    "a server with a client that cannot be read": ([process()], UNREADABLE, HAS_CLIENT),
    "a server with a client that the job keeps": (
        [process(), helper(of=3), step(3, keep=True)], calls((101, 100)), HAS_CLIENT,
    ),
    "not if that is its own step's daemon": ([process(), helper(task=1)], calls((101, 100)), STEP_OVER),
    "an orphan on the other step's GPU": ([process(devices=GPU1)], {}, STEP_OVER),
    "a daemon's work there": ([helper(), process(ppid=101, devices=GPU1)], DAEMON, ON_ITS_GPU),
    "not if that step began after this one's end": (
        [helper(), process(ppid=101, devices=GPU1, started=NOW + 2), step(2, ended=None, gpus="1", born=NOW)], DAEMON,
        STEP_OVER,
    ),
    "nor if it is the batch script, which has them all": (
        [helper(), process(ppid=101, devices=GPU1), step(2, ended=None, gpus="0,1", number=BATCH)], DAEMON, STEP_OVER,
    ),
    "a pane that the other step may have opened": ([tmux(), process(ppid=101, started=50)], {}, PANE),
}  # fmt: skip


@pytest.mark.parametrize("name", BESIDE_A_STEP)
def test_beside_another_step(name):
    things, options, expected = BESIDE_A_STEP[name]
    found = judge((*STEPS, *things), options)[100]
    assert (f"{found.action} {found.reason}", found.jobs) == (expected, () if expected == STEP_OVER else (1,))


FAILED = step(ended=None, failures=((0, 1 << 8, NOW), (2, 9, NOW))), stepd()
OTHER_TASK = process(200, task=1, ppid=11)
CRASHED = "end task-crashed"

# What pid 100 is when its task has failed, and its step runs on.
BESIDE_A_TASK = {
    "a server with a client in another task": ([process(), OTHER_TASK], calls((200, 100)), HAS_CLIENT),
    "between tasks, either end may have called": ([process(), OTHER_TASK], calls((100, 200)), HAS_CLIENT),
    "not between steps": ([process(), CLIENT, step(2, ended=None), stepd(2)], calls((100, 200)), CRASHED),
    "nor with a login": ([process(), helper(of=0, job=1)], calls((100, 101)), CRASHED),
    "a server with a client that another task has detached": (
        [process(), helper(task=1)], calls((101, 100)), HAS_CLIENT,
    ),
    "not if its own task did": ([process(), helper()], calls((101, 100)), CRASHED),
    "nor one that has failed too": ([process(), helper(task=2)], calls((101, 100)), CRASHED),
    "a client that still runs under slurmstepd": ([process(), helper(ppid=11)], calls((101, 100)), HAS_CLIENT),
    "a worker with its rank's connection": ([process(forked=True), OTHER_TASK], calls((200, 100)), CRASHED),
    "the same where the step's session is not known": (
        [process(forked=True), OTHER_TASK, FAILED[0].but(session=0)], calls((200, 100)), CRASHED,
    ),
    "a fork that made itself a daemon": (
        [process(forked=True, session=100), OTHER_TASK, FAILED[0].but(session=0)], calls((200, 100)), HAS_CLIENT,
    ),
    "a fork in a daemon's session": ([process(forked=True, session=50), OTHER_TASK], calls((200, 100)), HAS_CLIENT),
}  # fmt: skip


@pytest.mark.parametrize("name", BESIDE_A_TASK)
def test_beside_another_task(name):
    things, options, expected = BESIDE_A_TASK[name]
    found = judge((*FAILED, *things), CRASH | options)[100]
    assert f"{found.action} {found.reason}" == expected


def test_what_slurm_is_killing_is_not_spared_for_a_client():
    things = *JOBS, step(ended=None), job(), stepd(), process(ppid=11, name="a b"), CLIENT
    assert judge(things, KILLED | calls((200, 100)))[100].reason == "hidden-task"


OTHER_RUN = {"in_other_runs": frozenset({200})}

# What a server of `gpuleash run` is, while pid 200 is connected to it.
UNDER_RUN = {
    "a client in another run": ({}, OTHER_RUN, HAS_CLIENT),
    "any other client": ({}, {}, "end command-over"),
    "a run that was told to stop": ({}, OTHER_RUN | {"missed_request": frozenset({100})}, "end command-over"),
    "a fork of a command that succeeded": ({"forked": True}, OTHER_RUN, HAS_CLIENT),
    "a fork of one that crashed": ({"forked": True}, OTHER_RUN | {"failed": True}, "end command-over"),
}


@pytest.mark.parametrize("name", UNDER_RUN)
def test_under_run(name):
    server, command, expected = UNDER_RUN[name]
    options = {"command": Command(pid=50, ended_at=NOW, **command), "passed_over": {200}} | calls((200, 100))
    found = judge((process(of=0, **server), helper(200, of=0)), options)[100]
    assert (f"{found.action} {found.reason}", found.jobs) == (expected, ())


def test_the_grace_of_a_server_begins_when_its_last_client_has_gone():
    things, options = connect(process(waits_for_work=True), CLIENT, *JOBS, calls=[(200, 100)], **EPILOG)
    assert schedule(*things, later={20: {"sockets": {}}}, **options) == {100: [("TERM", 50), ("KILL", 51)]}


def test_a_later_sweep_does_not_begin_that_grace_again():
    history = noted(IN_USE, process(), 50.0) | noted(NO_LONGER_IN_USE, process(), 90.0)
    assert judge((process(), step(), job(ended=50.0)), EPILOG | {"history": history})[100].since == 90
