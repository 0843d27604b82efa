"""The epilog script and `gpuleash reap`, typed by an admin."""

import json

import pytest

from cluster.scenes import wait_sweeps


@pytest.fixture
def cluster(boot):
    """Job 1 has left two processes, and job 2 one."""
    cluster = boot("Mode=audit")
    cluster.complete("hold first --workers 1")
    cluster.complete("hold second --gpu 1")
    wait_sweeps(cluster)  # One that still watched them would end them, once the settings allow that.
    cluster.configure("GraceSeconds=1")
    return cluster


def epilog(cluster, job, options=""):
    return cluster.run(f"env -i SLURM_JOB_ID={job} {cluster.hooks}/epilog {options}", "root")


def test_the_epilog_ends_one_jobs_leftovers_and_says_so(cluster):
    done = epilog(cluster, 1)
    assert done.code == 0
    first = f"ended 1 process of step 1.batch (pid {cluster.pid('first')}, hold, user ana, GPU 0)"
    assert sum(line.startswith(first) for line in done.out.splitlines()) == 1, done.out
    assert not cluster.pinned(0)
    assert cluster.untouched("second")


def test_a_dry_run_changes_nothing(cluster):
    before = cluster.log(), cluster.records()
    assert "would end 1 process of step 1.batch" in epilog(cluster, 1, "--dry-run").out
    assert "would end 1 process of step 2.batch" in cluster.ok("gpuleash reap --dry-run", "root")
    assert cluster.untouched("first")
    assert (cluster.log(), cluster.records()) == before


@pytest.mark.parametrize("has_step", [True, False])
def test_the_epilog_refuses_a_job_that_is_not_over(boot, has_step):
    cluster = boot()
    job = cluster.allocate()
    if has_step:
        cluster.start(f"srun --jobid={job} hold task --gpu none --attached")
        cluster.pid("task")
    cluster.ok(f"srun --jobid={job} --overlap --gpuleash=job hold live")
    done = epilog(cluster, job)
    assert (done.code, f"job {job} is not known to be over" in done.err) == (1, True)
    assert cluster.untouched("live")


def test_without_a_usable_job_id_the_epilog_says_how_to_call_it(cluster):
    for job, advice in [("", "set SLURM_JOB_ID"), ("4x", "is not a job id"), ("7_1", "squeue")]:
        done = epilog(cluster, job)
        assert done.code == 2
        assert "usage: SLURM_JOB_ID=41 epilog [--dry-run]" in done.err and advice in done.err
    assert cluster.untouched("first")


def test_reap_takes_one_job_or_all(cluster):
    shown = json.loads(cluster.ok("gpuleash reap --job 2 --json", "root"))
    assert [(entry["pid"], entry["outcome"]) for entry in shown["processes"]] == [(cluster.pid("second"), "ended")]
    assert cluster.untouched("first")
    cluster.ok("gpuleash reap", "root")
    assert not cluster.pinned(0)
    assert cluster.ok("gpuleash reap", "root") == "Nothing to end."
