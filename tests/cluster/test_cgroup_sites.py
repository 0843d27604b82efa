"""Under proctrack/cgroup, Slurm ends all of a step itself. gpuleash promises nothing there, and claims nothing."""

import json

import pytest

from cluster.scenes import wait_sweeps
from lab.cluster import has_cgroup_v1
from lab.waiting import until

pytestmark = pytest.mark.skipif(not has_cgroup_v1(), reason="needs the cgroup v1 freezer")
CGROUP = {"ProctrackType": "proctrack/cgroup"}


def test_no_grace_is_promised_and_no_credit_is_taken(boot):
    cluster = boot("", CGROUP)
    job = cluster.complete("srun hold of-the-step --stubborn; hold of-the-script --stubborn")
    wait_sweeps(cluster)
    assert not cluster.pinned()
    assert cluster.read(f"slurm-{job}.out") == "" and not cluster.log("leak") and not cluster.log("signal")


def test_an_audit_counts_a_dead_rank_whatever_reap_at_is(boot):
    cluster = boot("Mode=audit", CGROUP)
    cluster.submit("hold rank --attached --workers 3 & await rank.pid; kill -KILL $!; await end")
    until(lambda: cluster.run("gpuleash health", "root") and cluster.log("leak"), "health to log the leak")
    total = json.loads(cluster.ok("gpuleash report --json", "root"))["total"]
    assert (total["dead_ranks"], total["would_end"]) == (1, 0) and cluster.pinned()
