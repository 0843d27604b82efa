"""Requeues, arrays, preemption, allocations, terminals and several nodes."""

import os

import pytest

from lab.node import GPUS
from lab.waiting import until


@pytest.fixture
def terminal():
    ours, theirs = os.openpty()
    yield theirs
    os.close(ours)
    os.close(theirs)


def test_a_requeued_job_loses_the_first_runs_leftovers_and_keeps_the_seconds(cluster):
    job = cluster.submit("run=${SLURM_RESTART_COUNT:-0}; hold marked$run; hold bare$run --mark -1; sleep 900")
    cluster.pid("bare0")
    cluster.ok(f"scontrol requeue {job}", "root")
    cluster.pid("bare1")
    assert not cluster.alive(cluster.pid("marked0")) and not cluster.alive(cluster.pid("bare0"))
    cluster.run_empty_job()
    cluster.ok("gpuleash health", "root")
    assert cluster.untouched("marked1") and cluster.untouched("bare1")
    cluster.ok(f"scancel {job}")
    assert cluster.next_job_finds_gpus_free()


def test_each_task_of_an_array_is_its_own_job(cluster):
    script = (
        "n=$SLURM_ARRAY_TASK_ID; echo $SLURM_JOB_ID >id$n; hold m$n --gpu $n; hold b$n --gpu $n --mark -1; await go$n"
    )
    cluster.submit(script, options="--array=0-2")
    for task in range(3):
        cluster.pid(f"b{task}")
    cluster.write("go2", "")  # The last task has the array's own id.
    cluster.wait_gone(int(cluster.read("id2")))
    cluster.ok("gpuleash health", "root")
    assert not cluster.pinned(2)
    assert all(cluster.untouched(name) for name in ("m0", "b0", "m1", "b1"))


@pytest.mark.parametrize("mode", ["CANCEL", "REQUEUE"])
def test_a_job_that_preempts_another_finds_the_gpus_free(boot, mode):
    preemption = {"PreemptType": "preempt/partition_prio", "PreemptMode": mode}
    cluster = boot(slurm=preemption, lines="PartitionName=urgent Nodes=ALL PriorityTier=9")
    cluster.submit("srun sh -c 'hold leak --stubborn --workers 4; sleep 900'", options=f"--gres=gpu:{GPUS}")
    cluster.pid("leak")
    cluster.ok(f"srun -p urgent --gres=gpu:{GPUS} flock -xn /dev/nvidia0 true", "ben")


def test_a_heterogeneous_step_is_cleaned_in_each_component(boot):
    cluster = boot(nodes=2)
    cluster.ok("srun -w node1 hold first : -w node2 hold second")
    cluster.wait_gone()
    assert not any(node.pinned() for node in cluster.nodes)


def test_a_batch_scripts_daemon_serves_all_of_its_steps(cluster):
    cluster.submit("hold server; srun hold leak --gpu 1; srun true; touch done; sleep 900")
    cluster.wait_file("done")
    assert not cluster.pinned(1)
    assert cluster.untouched("server")


@pytest.mark.parametrize("interactive", ["srun --pty", ""], ids=["srun --pty", "salloc's interactive step"])
def test_nohup_in_an_interactive_step_lives_until_the_job_ends(boot, terminal, interactive):
    cluster = boot(slurm={"LaunchParameters": "use_interactive_step"})
    if interactive:
        job = cluster.allocate()
        assert cluster.start(f"srun --jobid={job} --pty nohup hold run", terminal=terminal).wait().code == 0
    else:
        job = 1
        cluster.write("shell", "#!/bin/sh\nnohup hold run\nawait go\n", 0o755)
        cluster.start("SHELL=$HOME/shell salloc", terminal=terminal)
        cluster.pid("run")
    cluster.ok(f"srun --jobid={job} --overlap true")
    cluster.run_empty_job()
    cluster.ok("gpuleash health", "root")
    assert cluster.untouched("run")
    cluster.write("go", "")
    cluster.run(f"scancel {job}")
    assert cluster.next_job_finds_gpus_free()


def test_a_plain_srun_typed_in_an_interactive_step_is_not_interactive(cluster, terminal):
    inner = "srun --overlap hold leak; srun --overlap flock -xn /dev/nvidia0 true"
    assert cluster.start(f"srun --pty sh -c '{inner}'", terminal=terminal).wait().code == 0


def test_a_shared_tmux_server_lives_until_its_users_last_interactive_job_ends(cluster, terminal):
    first, second = cluster.allocate(), cluster.allocate()
    cluster.start(f"srun --jobid={first} --pty tmux new -d sleep 900", terminal=terminal).wait()
    cluster.start(f"srun --jobid={second} --pty tmux new -d hold pane --attached", terminal=terminal).wait()
    cluster.pid("pane")
    cluster.ok(f"scancel {first}")
    cluster.wait_gone(first)
    cluster.run_empty_job()
    cluster.ok("gpuleash health", "root")
    assert cluster.untouched("pane")
    cluster.ok(f"scancel {second}")
    cluster.wait_gone(second)
    assert not cluster.pinned()
    assert cluster.run("tmux has").code == 1


def test_a_job_on_two_nodes_is_cleaned_on_each_and_spared_where_it_has_no_step(boot):
    cluster = boot(nodes=2)
    other = cluster.nodes[1]
    script = """srun sh -c 'hold leak-$SLURMD_NODENAME'; srun flock -xn /dev/nvidia0 true && touch free
    srun -N 1 -w node2 --gpuleash=job hold kept --gpu 1; await go"""
    job = cluster.submit(script, options="-N 2")
    cluster.pid("kept")
    assert cluster.exists("free") and cluster.exists("leak-node2.pid")
    cluster.ok("srun -w node2 true", "ben")
    other.ok("gpuleash health", "root")
    assert other.untouched("kept")
    cluster.write("go", "")
    cluster.wait_gone(job)
    assert not other.pinned(1)
    assert [{event["node"] for event in node.log()} for node in cluster.nodes] == [{"node1"}, {"node2"}]


def test_a_batch_job_that_cannot_open_its_output_leaves_no_record(cluster):
    cluster.wait_gone(cluster.submit("true", options="-o /missing/out"))
    until(lambda: cluster.state() == "idle", "an idle node")
    assert cluster.records() == []
