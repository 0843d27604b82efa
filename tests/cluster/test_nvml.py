"""Proof of release, through the real binding and a double of the library."""

import pytest

from lab.nvml import steer


def leak(boot, gpus="1", **knobs):
    """Returns the cluster once the sweep is over and the next job has found the GPUs free."""
    cluster = boot(prepare=lambda node: steer(node, **knobs))
    cluster.complete(f"hold leak --gpu {gpus} --workers 2")
    assert cluster.next_job_finds_gpus_free()
    assert not cluster.log("drain")
    return cluster


def test_memory_reclaimed_is_logged_per_gpu_by_minor(boot):
    cluster = leak(boot, "0,1", held0=1000, held1=70000)
    assert cluster.log("leak")[0]["reclaimed_mib"] == {"0": 1000, "1": 70000}
    assert [event["released"] for event in cluster.log("gpu")] == [True, True]
    assert cluster.notices() == ""


def test_a_dead_pid_that_nvml_blames_is_explained_by_the_real_holders(cluster):
    job = cluster.submit("hold leak --gpu 1 --workers 2; await go")
    rank = cluster.pid("leak")
    workers = sorted(map(int, cluster.ok(f"pgrep -P {rank}").split()))
    cluster.kill(rank)
    cluster.wait_dead(rank)
    cluster.write("go", "")
    cluster.wait_gone(job)
    (event,) = cluster.log("gpu")
    assert (event["gpu"], event["dead_pids"], sorted(event["holders"])) == (1, [rank], workers)


def test_a_pid_that_nvml_blames_is_no_grounds_to_kill(boot):
    cluster = boot()
    cluster.ok("hold innocent --gpu none")
    steer(cluster, blames0=cluster.pid("innocent"))
    cluster.complete("hold leak")
    assert not cluster.pinned()
    assert cluster.untouched("innocent")


def test_a_release_that_comes_late_and_all_at_once_is_waited_for(boot):
    assert leak(boot, slow1=8).log("leak")[0]["reclaimed_mib"] == {"1": 4096}


def test_mig_is_read_through_its_instances(boot):
    assert leak(boot, mig1=1).log("leak")[0]["reclaimed_mib"] == {"1": 4096}


@pytest.mark.parametrize("knobs", [{"numa1": 1, "stuck1": 30000}, {"memory_error1": 3}], ids=["NUMA", "integrated"])
def test_unified_memory_proves_nothing(boot, knobs):
    cluster = leak(boot, **knobs)
    cluster.ok("gpuleash health", "root")
    (event,) = cluster.log("gpu")
    assert (event["released"], event["reclaimed_mib"]) == (None, None)
    assert cluster.notices() == ""


def test_a_lost_gpu_does_not_hide_the_others(boot):
    cluster = leak(boot, "0,1", error0=15)
    assert cluster.log("leak")[0]["reclaimed_mib"] == {"1": 4096}
    assert "fallen off the bus" in cluster.notices()


@pytest.mark.parametrize(
    ("knobs", "said"),
    [
        ({"error": 18}, "different versions"),
        ({"crash": 1}, "it crashed"),
        ({"hang": 1}, "did not answer in time"),
        ({"hang_when_free": 1}, "did not answer in time"),
    ],
    ids=["mismatch", "crash", "hang", "hang after the kill"],
)
def test_when_nvml_fails_the_leak_still_goes_and_the_log_says_why_there_is_no_proof(boot, knobs, said):
    cluster = leak(boot, "0,1,2,3", **knobs)
    assert said in cluster.notices()
    assert cluster.log("leak")[0]["reclaimed_mib"] == {}


def test_memory_in_use_with_no_holder_is_reported_and_never_drained_on(boot):
    cluster = leak(boot, stuck1=20000)
    assert cluster.log("gpu")[0]["released"] is False
    assert "GPU 5 has 20008 MiB in use, and no process" in cluster.ok("gpuleash health", "root")
    assert cluster.reason() == "none"
