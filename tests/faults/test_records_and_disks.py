"""/run/gpuleash or the log is not as it should be."""

import json

import pytest

from cluster.scenes import precede_epilog_script, wait_sweeps
from lab.waiting import until

DAMAGE = {
    "missing": "rm -r /run/gpuleash",
    "cut short": "truncate -s 40 /run/gpuleash/steps/* /run/gpuleash/node",
    "newer": "sed -i s/^version=1/version=2/ /run/gpuleash/steps/* /run/gpuleash/node",
    "writable by users": "chmod 666 /run/gpuleash/steps/*",
}
DISKS = {
    "full": "mount -t tmpfs -o size=4k,mode=755 lab {0} && head -c 4096 /dev/zero >{0}/filler",
    "read-only": "mount -t tmpfs -o ro,mode=755 lab {0}",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_records_are_no_evidence_and_the_environment_still_is(cluster, damage):
    job = cluster.submit("hold leak; hold erased --gpu 1 --exec /bin/sleep 900; await go")
    cluster.pid("erased")
    cluster.ok(DAMAGE[damage], "root")
    cluster.run_empty_job()
    cluster.ok("gpuleash health", "root")
    assert cluster.untouched("leak") and cluster.alive(cluster.pid("erased"))
    assert damage == "missing" or "is ignored" in cluster.notices()
    cluster.write("go", "")
    cluster.wait_gone(job)
    assert (cluster.pinned(0), cluster.job_state(job)) == (False, "COMPLETED")


@pytest.mark.parametrize("disk", DISKS)
def test_without_a_writable_run_jobs_work_and_the_environment_finds_the_leak(cluster, disk):
    cluster.ok(DISKS[disk].format("/run/gpuleash"), "root")
    cluster.complete("srun hold leak")
    assert not cluster.pinned()
    assert "cannot write under /run/gpuleash" in cluster.notices()


@pytest.mark.parametrize("killed", [False, True], ids=["the sweep finishes", "the sweep is killed"])
def test_with_a_full_run_a_leak_is_counted_once(boot, killed):
    cluster = boot("GraceSeconds=3000 MetricsFile=/run/gpuleash.prom")
    cluster.ok(DISKS["full"].format("/run/gpuleash"), "root")
    cluster.submit("hold leak --stubborn")
    cluster.pid("leak")
    until(lambda: cluster.signals("leak"), "SIGTERM")
    if killed:
        cluster.run("pkill -KILL -f '/[e]pilog.py'", "root")
    cluster.kill(cluster.pid("leak"))
    wait_sweeps(cluster)
    total = json.loads(cluster.ok("gpuleash report --json", "root"))["total"]
    assert (total["leaks"], total["ended"], total["reclaimed_mib"]) == (1, 1, None if killed else 4096)
    assert killed or 'gpuleash_leaked_processes_total{outcome="ended"} 1\n' in cluster.read("/run/gpuleash.prom")


def test_when_run_turns_read_only_under_a_step_its_leak_goes_with_the_job(cluster):
    job = cluster.submit("srun sh -c 'hold leak --exec /bin/sleep 900; await go'")
    cluster.pid("leak")
    cluster.ok("cd /run; mount --bind gpuleash gpuleash; mount -o remount,bind,ro gpuleash; touch ~/go", "root")
    cluster.wait_gone(job)
    assert not cluster.pinned() and "cannot write under /run/gpuleash" in cluster.notices()


@pytest.mark.parametrize("disk", DISKS)
def test_without_a_writable_log_the_leak_still_goes(cluster, disk):
    cluster.ok("mkdir /run/logs; " + DISKS[disk].format("/run/logs"), "root")
    cluster.configure("GraceSeconds=1 LogFile=/run/logs/log MetricsFile=/run/logs/metrics")
    cluster.complete("srun hold leak; srun flock -xn /dev/nvidia0 true")
    cluster.ok("hold login")
    assert "cannot write /run/logs/log" in cluster.ok("gpuleash health", "root")


def test_the_draft_of_a_killed_hook_is_removed_and_a_fresh_one_is_not(cluster):
    cluster.ok("mkdir -p /run/gpuleash/leaks; cd $_; touch -d -1min .a.1.new; touch -d 1min .b.2.new", "root")
    cluster.ok("gpuleash health", "root")
    assert [name for name in cluster.records() if name.endswith(".new")] == ["leaks/.b.2.new"]


@pytest.mark.parametrize("ending", ["exits", "is requeued"])
def test_a_job_that_ran_while_run_was_full_and_lost_its_epilog(boot, ending):
    cluster = boot("GraceSeconds=1")
    cluster.run_empty_job()
    cluster.ok(DISKS["full"].format("/run/gpuleash"), "root")
    precede_epilog_script(cluster, "[ -e /run/mended ] || exit 0")
    job = cluster.submit("hold leak" + "; sleep 900" * (ending != "exits"))
    cluster.pid("leak")
    if ending != "exits":
        cluster.ok(f"scontrol requeuehold {job}", "root")
    until(lambda: cluster.job_state(job) in ("COMPLETED", "PENDING"), "the job to leave the node")
    assert cluster.pinned()
    cluster.ok("touch /run/mended", "root")
    cluster.complete("flock -xn /dev/nvidia0 true", user="ben")
    cluster.wait_free()
    logged = until(lambda: [leak for leak in cluster.log("leak") if not leak.get("ahead")], "the log")
    assert [leak["job"] for leak in logged] == [job]
