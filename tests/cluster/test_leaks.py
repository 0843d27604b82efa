"""Each leak runs twice. Without gpuleash it has to happen, or the test with it would prove nothing."""

import pytest

from lab.files import program_text
from lab.waiting import until

both = pytest.mark.parametrize("leash", [False, True], ids=["leaks-on-plain-linuxproc", "freed-by-gpuleash"])

SHAPES = {
    "plain": "",
    "ignores SIGTERM": "--stubborn",
    "126 workers": "--workers 126",
    "space in its name": "--comm 'tmux: server'",
    "named slurmstepd": "--comm slurmstepd",
    "empty environment": "--exec /bin/sleep 900",
    "mapping and no fd": "--mapped",
    "dead first thread": "--dead-leader",
    "respawned": "--respawned",
}
HOPS = "--hops --stubborn"  # It forks and exits without pause.


def is_free_for_the_next_step(cluster, job, options):
    cluster.ok(f"srun --jobid={job} hold leak {options}")
    return cluster.run(f"srun --jobid={job} flock -xn /dev/nvidia0 true").code == 0


def test_each_orphan_of_a_step_leaks_on_plain_linuxproc(boot):
    cluster = boot(leash=False)
    job = cluster.allocate()
    for options in [*SHAPES.values(), HOPS]:
        assert not is_free_for_the_next_step(cluster, job, options), options
        cluster.run("kill -KILL -1")  # All that is ana's, in this node's PID namespace.
        cluster.wait_free()


@pytest.mark.parametrize("shape", SHAPES)
def test_orphan_of_a_step(cluster, shape):
    assert is_free_for_the_next_step(cluster, cluster.allocate(), SHAPES[shape])


@both
def test_workers_of_a_cancelled_job(boot, leash):
    cluster = boot(leash=leash)
    job = cluster.submit("srun sh -c 'hold rank --attached --workers 126 >/dev/null 2>&1; sleep 900'")
    cluster.kill(cluster.pid("rank"))
    cluster.ok(f"scancel {job}")
    assert cluster.next_job_finds_gpus_free() == leash


@both
def test_daemon_of_a_batch_script(boot, leash):
    cluster = boot(leash=leash)
    cluster.complete("hold leak")
    assert cluster.pinned() != leash


@both
def test_child_that_ignores_scancel_under_a_shell(boot, leash):
    cluster = boot(leash=leash)
    job = cluster.submit("hold leak --attached --stubborn; true")
    cluster.pid("leak")
    cluster.ok(f"scancel {job}")
    assert cluster.next_job_finds_gpus_free() == leash


@both
def test_task_of_a_killed_slurmstepd(boot, leash):
    cluster = boot(leash=leash)
    job = cluster.submit("hold leak --gpu 1; exec hold task --attached")
    cluster.kill(cluster.status(cluster.pid("task"), "PPid"))
    if leash:
        cluster.wait_free(0)  # By PDEATHSIG, with the job still RUNNING.
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)
    assert [cluster.pinned(0), cluster.pinned(1)] == [not leash] * 2


@pytest.mark.parametrize(("device", "nvml"), [("nvidiactl", False), ("kfd", True)])
def test_holder_of_a_device_that_names_no_gpu_goes_with_its_step(boot, device, nvml):
    cluster = boot(nvml=nvml)
    job = cluster.allocate()
    cluster.ok(f"srun --jobid={job} hold leak --gpu {device}; srun --jobid={job} true")
    assert not cluster.alive(cluster.pid("leak"))
    assert cluster.log("verdict")[0]["devices"] == [device]


def test_orphan_that_holds_the_output_does_not_keep_the_step_open(cluster):
    cluster.ok("srun --gres=gpu:1 hold leak --keep-output")
    assert cluster.next_job_finds_gpus_free()
    assert "Abandoning IO" not in cluster.read("/var/log/slurmd.log")
    assert [event["moment"] for event in cluster.log("leak")] == ["after-step"]


def test_stopped_orphan_is_woken_to_take_its_sigterm(cluster):
    cluster.ok("srun --gres=gpu:1 sh -c 'hold leak; kill -STOP $(cat leak.pid)'")
    assert cluster.next_job_finds_gpus_free()
    assert cluster.signals("leak") == ["TERM"]


@pytest.mark.parametrize("hiding", ["--comm 'my trainer'", "--comm slurmstepd", "--dead-leader"])
def test_task_that_linuxproc_cannot_see_obeys_scancel(cluster, hiding):
    job = cluster.submit(f"exec hold task --attached --stubborn {hiding}")
    cluster.pid("task")
    cluster.ok(f"scancel {job}")
    assert cluster.next_job_finds_gpus_free()
    assert cluster.reason() == "none"
    assert cluster.log("verdict")[0]["reason"] == "hidden-task"


def test_nothing_of_a_finished_job_stays_under_run(cluster):
    cluster.complete("hold one; srun hold two --stubborn; srun true")
    cluster.run_empty_job()
    assert cluster.records() == []


@pytest.mark.parametrize(("grace", "options"), [(2, HOPS), (8, "--hops")])
def test_an_orphan_that_forks_without_pause_is_followed_until_it_is_caught(boot, grace, options):
    cluster = boot(f"GraceSeconds={grace}")
    cluster.ok(f"srun --jobid={cluster.allocate()} hold leak {options}")
    cluster.wait_free()
    assert until(lambda: [leak for leak in cluster.log("leak") if leak["outcome"] == "ended"], "the log")


def test_the_forks_of_its_tasks_daemon_are_not_taken_for_an_orphan_that_forks_without_pause(boot):
    cluster = boot("GraceSeconds=2")
    cluster.write("forker.py", program_text(__file__, "forker.py"))
    cluster.complete(f"python3 forker.py; hold leak {HOPS}")
    cluster.wait_free()
    cluster.write("stop", "")
    assert until(lambda: cluster.read("statuses"), "the daemon to stop") == "[0]"


def test_no_line_in_its_jobs_output_delays_each_signal_to_an_orphan_that_forks_without_pause(boot):
    cluster = boot("GraceSeconds=10")
    job = cluster.complete(f"srun hold leak {HOPS}")
    cluster.wait_free()
    assert cluster.read(f"slurm-{job}.out").count("gpuleash: ending") <= 2  # The step's hook and the Epilog.
