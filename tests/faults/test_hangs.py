"""Reads that never return."""

import pytest

from lab.nvml import steer


@pytest.fixture
def cluster(boot):
    return boot(prepare=lambda node: node.ok("stall-fs", "root"))


def wedge(cluster, name):
    """Which locks these reads wait for differs by kernel, so a file that never answers is mounted over each."""
    pid = cluster.pid(name)
    files = f"/proc/{pid}/{{,task/{pid}/}}{{environ,cmdline,maps}}"
    cluster.ok(f"rm -f /run/stalled; for file in {files}; do mount --bind /run/stall/file $file || exit; done", "root")


def test_nvml_hangs(boot):
    cluster = boot(prepare=lambda node: steer(node, hang=1))
    cluster.complete("srun hold leak; srun flock -xn /dev/nvidia0 true")
    assert "NVML did not answer in time" in cluster.ok("gpuleash health", "root")


def test_a_wedged_stranger_is_reported_and_shields_nobody(cluster):
    cluster.ok("hold wedged --gpu none", SLURM_JOB_ID=9999)
    wedge(cluster, "wedged")
    cluster.complete("hold marked; hold bare --mark -1")
    assert not cluster.pinned()
    assert f"such as pid {cluster.pid('wedged')}: reading it hangs" in cluster.notices()
    assert cluster.untouched("wedged")


@pytest.mark.parametrize("gpu", ["none", "1"], ids=["its maps hang", "its command line hangs"])
def test_a_wedged_leftover_is_ended_with_the_rest(cluster, gpu):
    cluster.configure("GraceSeconds=2 Scope=all")
    job = cluster.submit(f"hold wedged --gpu {gpu}; hold leak; await go")
    wedge(cluster, "wedged")
    cluster.write("go", "")
    cluster.wait_gone(job)
    assert cluster.exists("/run/stalled") and not cluster.pinned(0) and not cluster.pinned(1)
    cluster.wait_dead(cluster.pid("wedged"))


def test_an_fd_into_a_dead_mount_is_never_followed(cluster):
    cluster.ok("hold stranger --gpu none 7</run/stall/file")
    job = cluster.submit("hold leak 7</run/stall/file; await go")
    cluster.pid("leak")
    cluster.write("/run/stall.dead", "")
    cluster.start("stat /run/stall/file; touch answered")
    cluster.write("go", "")
    cluster.wait_gone(job)
    assert not cluster.pinned()
    assert cluster.notices() == ""
    assert not cluster.exists("answered")


def test_the_log_is_on_a_dead_mount(cluster):
    cluster.write("/run/stall.dead", "")
    cluster.configure("GraceSeconds=1 LogFile=/run/stall/log")
    cluster.complete("hold leak")
    assert not cluster.pinned()


def test_a_hook_that_is_stuck_outright_gives_up_at_its_deadline(cluster):
    cluster.ok("ln -sf /run/stall/settings /etc/slurm/gpuleash.conf; touch /run/stall.dead", "root")
    hook = f"env -i SLURM_JOB_ID=77 SLURM_SCRIPT_CONTEXT=epilog_slurmd {cluster.hooks}/epilog"
    assert cluster.run(f"set -o pipefail; {hook} 2>&1 | cat", "root").code == 0
