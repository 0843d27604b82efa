"""/run/gpuleash or the log is not as it should be."""

import pytest

from cluster.scenes import precede_epilog_script
from lab.waiting import until

DAMAGE = {
    "missing": "rm -r /run/gpuleash",
    "cut short": "truncate -s 40 /run/gpuleash/steps/* /run/gpuleash/shim /run/gpuleash/node",
    "newer": "sed -i s/^version=1/version=2/ /run/gpuleash/steps/* /run/gpuleash/shim /run/gpuleash/node",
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


def test_a_newer_releases_record_is_left_for_it(cluster):
    cluster.write("/run/gpuleash/steps/2.abc", "version=2\nend\n")
    assert cluster.run_empty_job() == 2
    cluster.ok("gpuleash health", "root")
    assert "steps/2.abc" in cluster.records()


@pytest.mark.parametrize("disk", DISKS)
def test_without_a_writable_run_jobs_work_and_the_environment_finds_the_leak(cluster, disk):
    cluster.ok(DISKS[disk].format("/run/gpuleash"), "root")
    cluster.complete("srun hold leak")
    assert not cluster.pinned()
    assert "cannot write under /run/gpuleash" in cluster.notices()


def test_a_step_is_cleaned_when_run_turns_read_only_under_it(cluster):
    cluster.submit("srun sh -c 'hold leak --exec /bin/sleep 900; await go'; sleep 900")
    cluster.pid("leak")
    cluster.ok("cd /run; mount --bind gpuleash gpuleash; mount -o remount,bind,ro gpuleash; touch ~/go", "root")
    cluster.wait_free()
    assert until(lambda: cluster.log("leak"), "the log")[0]["moment"] == "after-step"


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
    assert [leak["job"] for leak in until(lambda: cluster.log("leak"), "the log")] == [job]


def test_health_removes_the_record_of_a_clean_job_that_ran_while_run_was_full_and_lost_its_epilog(cluster):
    cluster.ok(DISKS["full"].format("/run/gpuleash"), "root")
    precede_epilog_script(cluster, '[ -z "$SLURM_JOB_ID" ] || exit 0')
    record = f"jobs/{cluster.complete('true')}.node1"
    assert record in cluster.records()
    cluster.ok("gpuleash health", "root")
    assert record not in cluster.records()
