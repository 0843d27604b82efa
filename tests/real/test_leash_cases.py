"""Four leaks inside a running job, with real PyTorch and Jupyter: each without the leash, and with it."""

import shutil
from pathlib import Path

import pytest

from lab.files import program_text
from lab.waiting import until

TORCHRUN = "python -m torch.distributed.run --nproc-per-node 1 --master-addr 127.0.0.1"
SLOW = 300  # Seconds, for what has to import torch several times.


@pytest.fixture
def node(node):
    for program in Path(__file__).with_name("leash_programs").glob("*.py"):
        shutil.copyfile(program, node.home / program.name)
        (node.home / program.name).chmod(0o644)
    return node


def training_rank(node, attempt=0):
    return int(until(lambda: node.read(f"rank{attempt}.pid"), f"attempt {attempt} to train", SLOW))


def kill_rank_once_its_workers_block(node):
    """An idle worker notices by itself that its rank is gone. One with a batch to hand over never exits."""
    rank = training_rank(node)
    node.kill(rank, "STOP")
    until(lambda: "pipe_write" in node.run("cat /proc/[0-9]*/task/*/wchan").out, "a worker to block on its pipe")
    node.kill(rank)
    node.wait_dead(rank)


def wait_for_nothing_left(node):
    until(lambda: not node.run("pgrep -u ana", "root").out, "all of the user's processes to end")
    assert not node.pinned()


def test_the_workers_of_a_killed_rank_keep_the_gpu(node):
    node.start("python loader.py")
    kill_rank_once_its_workers_block(node)
    threads = (
        "ps -u ana -L -o wchan:32="  # PyTorch's own check fires after 5 s, and then the worker waits for a thread.
    )
    until(lambda: "poll" not in (shown := node.ok(threads, "root")) and "pipe_write" in shown, "the workers to hang")
    assert node.pinned()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("leash", ["worker_init", "tie_workers"])
def test_tied_workers_die_with_a_killed_rank(node, leash, method):
    node.start(f"python loader.py --leash {leash} --method {method}; exit")  # nsenter stops when its child does.
    kill_rank_once_its_workers_block(node)
    wait_for_nothing_left(node)
    assert node.exists("worker1.began")


@pytest.mark.parametrize(
    ("attempt", "found"), [("python loader.py", "pinned"), ("gpuleash run -- python loader.py", "free")]
)
def test_the_next_try_of_a_retry_loop_finds_the_gpu(node, attempt, found):
    node.start(f"for try in 1 2 3; do {attempt} && break; done")
    kill_rank_once_its_workers_block(node)
    training_rank(node, 1)
    assert node.read("gpu.log").split() == ["free", found]


@pytest.mark.parametrize(
    ("rank", "found"),
    [
        ("loader.py", "pinned"),
        ("loader.py --leash tie_workers", "free"),
        ("--no-python gpuleash run -- python loader.py", "free"),
    ],
)
def test_a_rank_that_torchrun_restarts_finds_the_gpu(node, rank, found):
    node.start(f"{TORCHRUN} --max-restarts 1 {rank}")
    kill_rank_once_its_workers_block(node)
    training_rank(node, 1)
    assert node.read("gpu.log").split() == ["free", found]


INTERRUPTIONS = pytest.mark.parametrize(
    ("launcher", "interruption"),
    [("python launcher.py", "kill -INT -- -$LEADER"), (f"{TORCHRUN} loader.py", "kill -KILL $LEADER")],
    ids=["ctrl-c", "killed-torchrun"],
)


def interrupt(node, command, interruption):
    running = node.start(f"echo $$ >leader.pid; exec {command}")
    rank = training_rank(node)
    node.ok(interruption, LEADER=node.pid("leader"))
    running.wait()
    return rank


@INTERRUPTIONS
def test_the_rank_of_an_interrupted_launcher_trains_on(node, launcher, interruption):
    rank = interrupt(node, launcher, interruption)
    naps = int(node.status(rank, "voluntary_ctxt_switches"))
    until(lambda: int(node.status(rank, "voluntary_ctxt_switches")) > naps + 20, "the rank to train on")
    assert node.pinned()


@INTERRUPTIONS
@pytest.mark.parametrize("leashed", ["gpuleash run --grace 600 -- {}", "{} --leash tie_to_launcher"])
def test_with_the_leash_an_interrupted_launcher_leaves_nothing(node, leashed, launcher, interruption):
    interrupt(node, leashed.format(launcher), interruption)
    wait_for_nothing_left(node)


@pytest.mark.parametrize(
    ("cell", "found"),
    [
        ("import subprocess\nsubprocess.run(['python', 'launcher.py'])", "pinned"),
        ("from gpuleash import leash\nwith leash.launch(['python', 'launcher.py']) as job:\n    job.wait()", "free"),
    ],
    ids=["subprocess", "launch"],
)
def test_the_second_run_of_an_interrupted_cell_finds_the_gpu(node, cell, found):
    done = node.start('python notebook.py "$CELL" "$CELL"', CELL=cell).wait(SLOW)
    assert done.out.splitlines() == ["KeyboardInterrupt ok"] * 2, done.err
    assert node.read("gpu.log").split() == ["free", found]


# Its rank has a session of its own, so the interrupt misses it, and it takes a while to save on SIGTERM.
ATTEMPT = program_text(__file__, "leash_cases_attempt.sh")
RUN = "gpuleash run -- sh attempt"
CELLS = {
    "bang": f"!{RUN}",
    "bang-and-more": f"!{RUN}; echo done",
    "subprocess": f"import subprocess; subprocess.run({RUN.split()})",
    "script": f"import subprocess; subprocess.run(['bash', '-c', '{RUN}; echo done'])",
}


@pytest.mark.parametrize(
    ("first", "second"), [*((name, name) for name in CELLS), ("bang", "subprocess"), ("subprocess", "bang")]
)
def test_a_run_after_an_interrupted_cell_finds_the_gpu_free(node, first, second):
    node.write("attempt", ATTEMPT)
    done = node.start('python notebook.py "$ONE" "$TWO"', ONE=CELLS[first], TWO=CELLS[second]).wait(SLOW)
    assert node.read("gpu.log").split() == ["free", "free"], done.err
    assert node.signals("rank0") == ["TERM"]
    assert node.exists("rank0.saved")
