"""The ties of docs/users.md do no harm, and the uses that it warns of do."""

import zipfile
from pathlib import Path

import pytest

from lab.waiting import until

PROGRAMS = Path(__file__).with_name("leash_programs")
SLOW = 300  # Seconds, for what has to import torch several times.
TRAIN = "train.py --saves-on SIGTERM --shards 3"


def draws_of_two_ranks(node, recipe):
    node.write("augment.py", (PROGRAMS / "augment.py").read_text())
    running = node.start(f"python augment.py {recipe}; exit", GLOO_SOCKET_IFNAME="lo")
    until(lambda: running.code is not None or (node.exists("draws0") and node.exists("draws1")), "a batch", SLOW)
    assert running.code is None, running.err
    return [set(node.read(f"draws{rank}").split()) for rank in range(2)]


def test_with_tie_workers_lightnings_ranks_draw_their_own_augmentations(node):
    first, second = draws_of_two_ranks(node, "tie_workers")
    assert len(first) == len(second) == 12
    assert not first & second

    workers = node.read("workers1").split()
    assert len(workers) == 2
    rank = node.status(workers[0], "PPid")
    node.kill(rank, "STOP")
    threads = " ".join(f"/proc/{worker}/task/*/wchan" for worker in workers)  # The other waits for the queue's lock.
    until(lambda: "pipe_w" in node.run(f"cat {threads}").out, "a worker to block on its pipe")
    node.kill(rank)
    for worker in workers:
        node.wait_dead(worker)


def test_with_a_worker_init_fn_they_draw_the_same(node):
    first, second = draws_of_two_ranks(node, "worker_init")
    assert first == second


def cancel(cluster, command):
    cluster.write("tied.py", (PROGRAMS / "tied.py").read_text())
    job = cluster.submit(f"{command}; echo done")
    rank = int(until(lambda: cluster.read("rank0.pid"), "the rank to train", SLOW))
    cluster.ok(f"scancel {job}")
    cluster.wait_dead(rank)
    cluster.wait_free()


@pytest.mark.parametrize(
    "command",
    [
        f"python tied.py 60 {TRAIN}",
        f"gpuleash run -- python {TRAIN}",
        f"gpuleash run -- torchrun --master-addr 127.0.0.1 {TRAIN} --shrugs-off",
    ],
    ids=["tie-with-grace", "run", "run-torchrun"],
)
def test_a_trainer_under_a_batch_script_saves_after_scancel(either, command):
    cancel(either, command)
    assert zipfile.ZipFile(either.home / "checkpoint.pt").testzip() is None


def test_one_that_is_tied_with_no_grace_does_not(plain):
    cancel(plain, f"python tied.py 0 {TRAIN}")
    assert not plain.exists("checkpoint.pt")
