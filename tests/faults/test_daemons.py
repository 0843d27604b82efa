"""Slurm's daemons, or the sweep itself, stop at a bad time."""

import pytest

from lab.waiting import until

SWEEPS = "pgrep -f '/[e]pilog.py'"


@pytest.mark.parametrize("signal", ["TERM", "STOP"], ids=["down", "slow"])
def test_without_the_controller_the_node_ends_what_it_knows_and_spares_the_rest(boot, signal):
    cluster = boot("GraceSeconds=1 Unowned=reap")
    cluster.submit("srun sh -c 'hold leak; await go'; sleep 900")
    cluster.pid("leak")
    cluster.ok("hold unsettled --gpu 1; SLURM_JOB_ID= hold login --gpu 1", "ben", SLURM_JOB_ID=9999)
    cluster.kill(cluster.daemon("slurmctld"), signal)
    if signal == "TERM":
        until(lambda: cluster.run("pgrep -x slurmctld").code, "slurmctld to stop")
    cluster.write("go", "")
    cluster.wait_free(0)
    assert "no answer from the controller" in cluster.ok("gpuleash reap", "root")
    assert cluster.untouched("unsettled") and cluster.untouched("login")
    cluster.ok("slurmctld" if signal == "TERM" else f"kill -CONT {cluster.daemon('slurmctld')}", "root")
    cluster.wait_controller()


@pytest.mark.parametrize("reconfigure", [False, True], ids=["restart", "reconfigure"])
def test_a_step_that_spans_a_new_slurmd_is_spared_and_then_cleaned(cluster, reconfigure):
    job = cluster.submit("srun sh -c 'hold leak; await go'")
    cluster.pid("leak")
    cluster.ok("scontrol reconfigure", "root") if reconfigure else cluster.restart_slurmd()
    cluster.run_empty_job()
    assert cluster.untouched("leak")
    cluster.write("go", "")
    cluster.wait_gone(job)
    assert (cluster.pinned(), cluster.job_state(job)) == (False, "COMPLETED")


def test_a_sweep_goes_on_when_slurmstepd_is_killed_under_it(boot):
    cluster = boot("GraceSeconds=4")
    job = cluster.allocate()
    cluster.start(f"srun --jobid={job} sh -c 'echo $PPID >stepd; hold leak --stubborn'")
    until(lambda: cluster.signals("leak"), "SIGTERM")
    cluster.run(f"kill -KILL {cluster.read('stepd')}", "root")
    cluster.wait_free()


@pytest.mark.parametrize("script", ["srun hold leak --stubborn", "hold leak --stubborn"], ids=["a step's", "an Epilog"])
def test_the_next_sweep_takes_over_from_one_that_is_killed(boot, script):
    cluster = boot("GraceSeconds=3000")
    job = cluster.submit(script)
    until(lambda: cluster.signals("leak"), "SIGTERM")
    cluster.configure("GraceSeconds=1")
    cluster.run(f"kill -KILL $({SWEEPS})", "root")
    cluster.run("gpuleash reap", "root")
    assert not cluster.pinned()
    assert cluster.signals("leak") == ["TERM"]
    cluster.run(f"kill -KILL $({SWEEPS})", "root")
    cluster.wait_gone(job)
    assert cluster.job_state(job) == "COMPLETED"


def test_12_jobs_end_at_once(cluster):
    script = 'n=$SLURM_ARRAY_TASK_ID; hold job$n; srun sh -c "hold step$n --stubborn --gpu 1; flock -s gate true"'
    gate = cluster.start("flock -x gate sh -c 'touch shut; await go'")
    cluster.wait_file("shut")
    cluster.submit(script, options="--array=1-12")
    for task in range(1, 13):
        cluster.pid(f"step{task}")
    cluster.write("go", "")
    gate.wait()
    until(lambda: cluster.ok("squeue -h -o %A") == str(cluster.bystander), "the jobs to end")
    assert not cluster.pinned(0) and not cluster.pinned(1)
    assert cluster.ok("squeue -h -r -t all -o %T").split().count("COMPLETED") == 12
    assert all(len(cluster.signals(f"step{task}")) <= 1 for task in range(1, 13))
    until(lambda: sum(event["processes"] for event in cluster.log("leak") if event["gpus"]) == 24, "each counted once")
