"""A trainer in tmux, started from the shell of `srun --pty`, as people type it."""

import os
import pty

import pytest

from lab.waiting import until


@pytest.fixture
def shell():
    """Opens `srun --pty bash` in a job. Returns the client, and a function that types a line."""
    fds = []

    def open_shell(cluster, job):
        keyboard, terminal = pty.openpty()
        fds.extend((keyboard, terminal))
        client = cluster.start(f"srun --overlap --jobid {job} --pty bash --norc", terminal=terminal)
        return client, lambda line: os.write(keyboard, f"{line}\n".encode())

    yield open_shell
    for fd in fds:
        os.close(fd)


def train_in_tmux(cluster, shell, job):
    client, type_line = shell(cluster, job)
    type_line("tmux new-session -d 'python train.py'; exit")
    assert client.wait().code == 0
    return cluster.pid("rank0")


def test_a_run_in_tmux_outlives_its_shell_and_later_steps(either, shell):
    job = either.allocate()
    train_in_tmux(either, shell, job)
    either.ok(f"srun --jobid {job} true")
    either.run_empty_job()
    either.write("last-epoch", "")
    either.wait_file("rank0.finished")
    assert not either.log("signal")


def test_a_run_in_another_jobs_tmux_server_outlives_that_job(either, shell):
    first, second = either.allocate(), either.allocate()
    client, type_line = shell(either, first)
    type_line("tmux new-session -d; exit")
    client.wait()
    rank = train_in_tmux(either, shell, second)
    either.ok(f"scancel {first}")
    either.wait_gone(first)
    assert either.alive(rank)
    either.write("last-epoch", "")
    either.wait_file("rank0.finished")


def cancel_a_run_in_tmux(cluster, shell):
    job = cluster.allocate()
    train_in_tmux(cluster, shell, job)
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)


def test_without_gpuleash_a_run_in_tmux_outlives_its_job(plain, shell):
    cancel_a_run_in_tmux(plain, shell)
    assert not plain.next_job_finds_gpus_free()


def test_a_run_in_tmux_ends_with_its_job(leashed, shell):
    cancel_a_run_in_tmux(leashed, shell)
    assert leashed.next_job_finds_gpus_free()
    until(lambda: leashed.run("pgrep tmux").code == 1, "the server to end")
