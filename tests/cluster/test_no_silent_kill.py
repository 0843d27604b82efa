"""Whoever loses a process reads it in the job's output, once, whether it held a GPU or not."""

import os
import select
import shlex

import pytest

from cluster.scenes import act, lines_of_gpuleash, step, wait_sweeps

SETTINGS = "GraceSeconds=2 Scope=all"
LEFTOVERS = {
    "holder": "hold leak",
    "daemon": "hold leak --gpu none",
    "background run": act("leak", "ready(); write()") + " &>/dev/null & await leak.pid",
}
FILTER = "exec > >(sleep 0.3; cat >log); echo result"


@pytest.fixture
def cluster(boot):
    return boot(SETTINGS)


def wait_lost(cluster):
    cluster.wait_dead(cluster.pid("leak"))
    cluster.wait_gone()
    wait_sweeps(cluster)


@pytest.mark.parametrize(
    ("launch", "leftover"), [(str, "holder"), (str, "background run"), (step, "holder"), (step, "daemon")]
)
def test_sbatch(cluster, launch, leftover):
    job = cluster.complete(launch(LEFTOVERS[leftover]))
    wait_lost(cluster)
    (line,) = lines_of_gpuleash(cluster.read(f"slurm-{job}.out"))
    assert "1 process" in line


@pytest.mark.parametrize(
    ("options", "output"),
    [("-o out -e err", "err"), ("--array=7 -o 'a %a'", "a 7")],
    ids=["own stderr", "array"],
)
def test_the_line_follows_the_jobs_stderr_and_overwrites_nothing(cluster, options, output):
    cluster.submit("echo progress >&2; hold leak --gpu none", options=options)
    wait_lost(cluster)
    *before, line = cluster.read(output).splitlines()
    assert before[-1] == "progress" and "1 process" in line


def test_a_cancelled_job_is_told_too(cluster):
    job = cluster.submit("hold leak --gpu none; sleep 900")
    cluster.pid("leak")
    cluster.ok(f"scancel {job}")
    wait_lost(cluster)
    assert len(lines_of_gpuleash(cluster.read(f"slurm-{job}.out"))) == 1


def test_a_batch_job_is_told_of_what_it_lost_on_another_node(boot):
    cluster = boot(SETTINGS, nodes=2)
    job = cluster.complete("srun -N 1 -w node2 hold leak --gpu none", options="-N 2")
    cluster.nodes[1].wait_dead(cluster.pid("leak"))
    assert len(lines_of_gpuleash(cluster.read(f"slurm-{job}.out"))) == 1


@pytest.mark.parametrize(("launch", "leftover"), [("", "holder"), ("", "background run"), ("salloc", "daemon")])
def test_srun(cluster, launch, leftover):
    done = cluster.run(f"{launch} {step(LEFTOVERS[leftover])}")
    wait_lost(cluster)
    (line,) = lines_of_gpuleash(done.err)
    assert "1 process" in line
    assert (done.code, done.out) == (0, "")


def test_a_step_that_keeps_its_holder_for_the_job_is_told_that_it_will_go(cluster):
    done = cluster.run("srun --gpuleash=job hold leak")
    wait_lost(cluster)
    assert len(lines_of_gpuleash(done.err)) == 1


@pytest.mark.parametrize(
    ("launch", "leftover"),
    [("srun --pty ./shell", "holder"), ("SHELL=$HOME/shell salloc", "daemon")],
    ids=["--pty", "salloc's shell"],
)
def test_a_terminal(boot, launch, leftover):
    cluster = boot(SETTINGS, slurm={"LaunchParameters": "use_interactive_step"})
    cluster.write("shell", f"#!/bin/sh\n{LEFTOVERS[leftover]}\n", 0o755)
    screen, terminal = os.openpty()
    cluster.cleanups.callback(os.close, screen)
    cluster.cleanups.callback(os.close, terminal)
    assert cluster.start(launch, terminal=terminal).wait().code == 0
    wait_lost(cluster)
    shown = ""
    while select.select([screen], [], [], 0)[0]:
        shown += os.read(screen, 4096).decode()
    (line,) = lines_of_gpuleash(shown)
    assert "1 process" in line


@pytest.mark.parametrize(
    "launch",
    [
        f"sbatch -Q -o out --wrap {shlex.quote(f'bash -c {shlex.quote(FILTER)}')}",
        f"sbatch -Q -o out --wrap {shlex.quote(step(FILTER))}",
        f"{step(FILTER)} 2>out",
        f"salloc {step(FILTER)} 2>out",
    ],
    ids=["script", "batch step", "srun", "salloc"],
)
def test_a_log_filter_draws_no_line(boot, launch):
    cluster = boot("Scope=all")
    cluster.ok(launch)
    cluster.wait_gone()
    wait_sweeps(cluster)
    assert cluster.read("log") == "result\n"
    assert cluster.exists("out") and lines_of_gpuleash(cluster.read("out")) == []


def test_a_job_is_not_told_of_another_jobs_loss(cluster):
    cluster.ok("hold leak --gpu none", SLURM_JOB_ID=9999)
    cluster.ok("hold holder --gpu 3", SLURM_JOB_ID=9999)
    job = cluster.complete("srun true", "ben")
    cluster.wait_free(3)
    wait_sweeps(cluster)
    assert cluster.read(f"slurm-{job}.out") == ""
