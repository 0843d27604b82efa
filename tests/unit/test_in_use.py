"""2. Does running work depend on it? Ana's job 1, on GPU 0, is over. Her job 2 runs on GPU 1."""

import pytest

from gpuleash.hooks import table
from gpuleash.model import Socket
from lab.scene import BEN, GPU1, NOW, STUCK, helper, job, process, scene, step, stepd, verdicts

JOBS = step(keep=True), job(ended=NOW, gpus="0"), step(2, 2, None, gpus="1"), stepd(2), job(2, gpus="1")
CLIENT = process(200, of=2, ppid=12, sockets=frozenset({2}))
SERVER = process(sockets=frozenset({1}))
ENDS = "end job-over"


def connected(pid=200, outbound=False):
    return {"sockets": {1: Socket(peers=(2,), outbound=outbound)}, "clients": {2: (pid,)}}


TABLE = {
    "a leak beside a sibling job": ([process(), CLIENT], {}, {100: ENDS}),
    "a server with a client": ([SERVER, CLIENT], connected(), {100: "spare has-client"}),
    "what is above and below it": (
        [SERVER.but(ppid=101), helper(), process(102, ppid=100), process(103), CLIENT], connected(),
        {101: "spare has-client", 102: "spare has-client", 103: ENDS},
    ),
    "a daemon that it talks to": (
        [process(sockets=frozenset({1, 3})), helper(sockets=frozenset({4})), CLIENT],
        {"sockets": {1: Socket(peers=(2,)), 3: Socket(peers=(4,), outbound=True)}, "clients": {2: (200,), 4: (101,)}},
        {101: "spare has-client"},
    ),
    "a leak that is only a client itself": ([SERVER, CLIENT], connected(outbound=True), {100: ENDS}),
    "another user's client": ([SERVER, CLIENT.but(uid=BEN)], connected(), {100: ENDS}),
    "a client that is a leftover too": ([SERVER, helper(sockets=frozenset({2}))], connected(101), {100: ENDS}),
    "a client that the kernel does not name": ([SERVER], {"sockets": {1: Socket()}}, {100: "spare has-client"}),
    "a stuck worker with its rank's socket": ([SERVER.but(**STUCK), CLIENT], connected(), {100: ENDS}),
    "work on the other job's GPU, and its daemon": (
        [helper(), process(ppid=101, devices=GPU1), process(102, ppid=101)], {},
        {100: "spare on-jobs-gpu", 101: "spare on-jobs-gpu", 102: ENDS},
    ),
    "work with the other job's environment": ([helper(job=2)], {}, {101: "spare runs-for-job"}),
    "a pane opened since the other job began": (
        [helper(name="tmux: server", program="/bin/tmux"), process(102, ppid=101, started=50)], {},
        {101: "spare shared-terminal", 102: "spare shared-terminal"},
    ),
    "an older pane": (
        [helper(name="tmux: server", program="/bin/tmux", started=2), helper(102, ppid=101, started=3)], {},
        {101: ENDS, 102: ENDS},
    ),
    "the pane that came with the server": (
        [helper(name="tmux: server", program="/bin/tmux"), process(ppid=101)], {}, {100: ENDS, 101: ENDS},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLE)
def test_verdicts(name):
    things, facts, expected = TABLE[name]
    assert expected.items() <= verdicts(scene(*JOBS, *things, hook=table.EPILOG, **facts)).items()


def test_a_gpu_that_the_users_next_job_got_does_not_keep_what_was_on_it():
    later = job(2, began=NOW + 1, gpus="0")
    assert verdicts(scene(*JOBS[:2], later, process(), hook=table.PROLOG)) == {100: ENDS}


@pytest.mark.parametrize(("forked", "expected"), [(False, "spare has-client"), (True, "end task-crashed")])
def test_a_crashed_tasks_server_stays_for_another_task_and_its_workers_do_not(forked, expected):
    things = (
        step(ended=None, failures=((0, 9, NOW),)),
        stepd(),
        SERVER.but(forked=forked),
        process(200, task=1, ppid=11),
    )
    snapshot = scene(*things, hook=table.AFTER_TASK, call={"tasks": frozenset({0})}, **connected())
    assert verdicts(snapshot)[100] == expected
