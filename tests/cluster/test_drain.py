"""A holder that outlives SIGKILL. It is in a read that a FUSE server has taken and never answers."""

import pytest

from lab.node import GPUS
from lab.waiting import until

SETTINGS = "GraceSeconds=1 KillWaitSeconds=1"


@pytest.fixture
def cluster(boot):
    return boot(SETTINGS, prepare=lambda node: node.ok("stall-fs", "root"))


def get_stuck(cluster, options="--gpu 2"):
    job = cluster.submit(f"hold stuck --stuck {options}")
    cluster.wait_gone(job)
    assert cluster.alive(cluster.pid("stuck"))
    return job


def come_loose(cluster):
    cluster.kill(cluster.read("/run/stall.pid"))
    cluster.wait_dead(cluster.pid("stuck"))


def health(cluster):
    """As slurmd runs it: no PATH and no SLURM_CONF."""
    return cluster.run(f"env -i SLURMD_NODENAME=node1 {cluster.hooks}/health", "root").code


def test_the_epilog_drains_and_health_resumes_once_the_gpu_is_free(cluster):
    job = get_stuck(cluster)
    assert cluster.job_state(job) == "COMPLETED"
    assert cluster.reason() == f"gpuleash: pid {cluster.pid('stuck')} of job {job} outlived SIGKILL on GPU 4"
    assert (health(cluster), cluster.state()) == (1, "drained")
    come_loose(cluster)
    assert health(cluster) == 0
    cluster.wait_state("idle")
    assert [len(cluster.log(event)) for event in ("survivor", "drain", "resume")] == [1, 1, 1]
    assert cluster.records() == []


def test_a_node_that_nhc_has_failed_since_stays_drained_until_nhc_passes_it(cluster):
    """The lines are as NHC's helpers write them."""
    get_stuck(cluster)
    log = "20260301 12:00:00 /usr/libexec/nhc/node-mark-offline node1 Health check failed:  check_hw_ib\n"
    cluster.write("/var/log/nhc.log", log)
    come_loose(cluster)
    health(cluster)
    assert cluster.state() == "drained" and "until NHC passes it" in cluster.notices()
    cluster.write("/var/log/nhc.log", log + "20260301 12:05:00 /usr/libexec/nhc/node-mark-online node1\n")
    health(cluster)
    cluster.wait_state("idle")


def test_another_reason_is_neither_overwritten_nor_lifted(cluster):
    job = cluster.submit("hold stuck --stuck; await go")
    cluster.pid("stuck")
    cluster.ok("scontrol update nodename=node1 state=drain reason='fan 3'; touch go", "root")
    cluster.wait_gone(job)
    assert cluster.log("survivor")
    come_loose(cluster)
    health(cluster)
    assert (cluster.state(), cluster.reason()) == ("drained", "fan 3")


@pytest.mark.parametrize("options", ["--gpu none", "--mark -1"], ids=["holds no GPU", "known only by environment"])
def test_other_survivors_are_reported_and_drain_nothing(cluster, options):
    cluster.configure(f"{SETTINGS} Scope=all")
    get_stuck(cluster, options)
    health(cluster)
    assert cluster.log("survivor")
    cluster.wait_state("idle")


def test_a_holder_that_goes_within_kill_wait_seconds_drains_nothing(cluster):
    cluster.configure("GraceSeconds=1 KillWaitSeconds=3000")
    cluster.submit("hold stuck --stuck")
    until(lambda: any(event["signal"] == "SIGKILL" for event in cluster.log("signal")), "SIGKILL")
    assert cluster.state() == "completing"
    come_loose(cluster)
    cluster.wait_state("idle")
    assert cluster.log("drain") == []


def test_a_steps_sweep_and_reap_never_drain(cluster):
    job = cluster.allocate()
    cluster.ok(f"srun --jobid={job} hold stuck --stuck")
    assert cluster.run("gpuleash reap", "root").code == 1
    assert (cluster.reason(), cluster.log("drain")) == ("none", [])


@pytest.mark.parametrize(("gpus", "starts"), [(GPUS, False), (1, True)], ids=["on its GPU", "on another GPU"])
def test_a_prolog_lets_no_job_start_on_a_survivors_gpu(cluster, gpus, starts):
    get_stuck(cluster)
    cluster.ok("scontrol update nodename=node1 state=resume", "root")
    job = cluster.submit("touch started", "ben", f"--gres=gpu:{gpus}")
    until(lambda: len(cluster.log("drain")) == 2, "a second drain")
    if starts:
        cluster.wait_gone(job)
    else:
        until(lambda: "held" in cluster.ok(f"squeue -h -j {job} -o %r"), "the job to be requeued and held")
    assert cluster.exists("started") == starts
    assert cluster.reason().startswith("gpuleash: pid")


def test_what_a_killed_slurmstepd_left_is_its_jobs(cluster):
    job = cluster.allocate()
    cluster.start(f"srun --jobid={job} sh -c 'hold leak; exec hold task --attached --gpu none'")
    cluster.kill(cluster.status(cluster.pid("task"), "PPid"))
    cluster.wait_dead(cluster.pid("task"))
    assert health(cluster) == 0
    assert cluster.untouched("leak")
    cluster.ok(f"scancel {job}")
    assert cluster.next_job_finds_gpus_free()


def test_health_cleans_up_after_a_lost_epilog(boot):
    cluster = boot(f"{SETTINGS} Scope=all", {"Epilog": None})
    cluster.complete("hold leak; hold helper --gpu none")
    assert cluster.pinned()
    assert health(cluster) == 0
    assert not cluster.pinned() and not cluster.alive(cluster.pid("helper"))
    assert cluster.records() == []


def test_a_job_whose_epilog_was_lost_too_shields_no_leftover_from_the_next_prolog(boot):
    """With no NVML, the leftover may be on the GPU of its user's second job, for as long as that seems to run."""
    cluster = boot(SETTINGS, {"Epilog": None}, nvml=False)
    second = cluster.submit("touch began; await end")
    cluster.wait_file("began")
    cluster.complete("hold leak --gpu 1")
    cluster.write("end", "")
    cluster.wait_gone(second)
    assert cluster.pinned(1)
    assert cluster.next_job_finds_gpus_free()


def test_slurmd_can_run_health_by_itself(boot, product):
    check = {"HealthCheckProgram": f"{product.prefix}/libexec/gpuleash/health", "HealthCheckInterval": 1}
    cluster = boot(SETTINGS, {"Epilog": None} | check)
    cluster.complete("hold leak")
    assert until(lambda: cluster.log("leak"), "a sweep")[0]["moment"] == "health"
    assert not cluster.pinned()
