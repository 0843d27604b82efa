"""A change of settings stops a sweep that is under way."""

import pytest

from cluster.scenes import FOR_EVER, act, counted, lines_of_gpuleash, sweep_every_way, wait_sweeps, wait_verdict
from lab.node import MINORS
from lab.waiting import until

BUSY = act("leak", "detach(); patient(); gpu(); ready(); write()")
ON_THE_SECOND_GPU = act("other", f"detach(); gpu({MINORS[1]}); ready(); write()")


def replace_settings(cluster, text):
    """In one step, so that no sweep reads an empty file."""
    cluster.write("/etc/slurm/new.conf", text)
    cluster.ok("mv /etc/slurm/new.conf /etc/slurm/gpuleash.conf", "root")


@pytest.mark.parametrize("brake", ["ExemptPrograms=/usr/bin/python3", "Mode=of"])
def test_it_stops_the_sweeps_of_a_step_and_of_a_job_before_their_first_signal(boot, brake):
    """The grace ends with the same edit, so a sweep that missed the brake would signal at once."""
    cluster = boot(FOR_EVER)
    cluster.submit(f"srun {BUSY}; sleep 900")
    job = cluster.submit("await go; " + ON_THE_SECOND_GPU)
    wait_verdict(cluster, "leak")
    cluster.write("go", "")
    wait_verdict(cluster, "other")
    replace_settings(cluster, f"GraceSeconds=0 {brake}")
    cluster.wait_gone(job)
    wait_sweeps(cluster)
    assert cluster.untouched("leak") and cluster.untouched("other")
    assert not cluster.log("signal") and cluster.reason() == "none"


def test_it_stops_the_sigkill_after_a_sigterm_until_it_is_lifted(boot):
    cluster = boot(FOR_EVER)
    job = cluster.submit("hold leak --stubborn")
    until(lambda: cluster.signals("leak"), "SIGTERM")
    replace_settings(cluster, "GraceSeconds=0 Mode=audit")
    cluster.wait_gone(job)
    sweep_every_way(cluster)
    assert cluster.alive(cluster.pid("leak")) and cluster.reason() == "none"
    replace_settings(cluster, "GraceSeconds=0")
    cluster.ok("gpuleash health", "root")
    assert not cluster.pinned()
    assert cluster.signals("leak") == ["TERM"]


def test_it_stops_a_reap_by_hand_and_lets_a_waiting_step_start(boot):
    cluster = boot(FOR_EVER)
    job = cluster.allocate()
    cluster.ok(f"srun --jobid={job} {BUSY}")
    reap, waiting = cluster.start("gpuleash reap", "root"), cluster.start(f"srun --jobid={job} true")
    until(lambda: lines_of_gpuleash(waiting.err), "the step to wait")
    replace_settings(cluster, "GraceSeconds=0 Mode=audit")
    reap.wait()
    assert waiting.wait().code == 0
    assert cluster.untouched("leak")


def test_an_exemption_spares_only_its_own_user(boot):
    cluster = boot(FOR_EVER)
    cluster.submit(f"srun {BUSY}; sleep 900")
    cluster.submit("await go; " + ON_THE_SECOND_GPU, "ben")
    wait_verdict(cluster, "leak")
    cluster.write("go", "")
    wait_verdict(cluster, "other")
    replace_settings(cluster, "GraceSeconds=0 ExemptUsers=ana")
    cluster.wait_free(MINORS[1])
    wait_sweeps(cluster)
    assert cluster.untouched("leak")
    assert [leak["user"] for leak in cluster.log("leak") if leak["outcome"] == "ended"] == ["ben"]


def test_a_leak_that_goes_once_the_brake_is_lifted_is_counted_as_ended_once(boot):
    cluster = boot(FOR_EVER)
    job = cluster.submit(BUSY)
    wait_verdict(cluster, "leak")
    replace_settings(cluster, "Mode=off")
    cluster.wait_gone(job)
    wait_sweeps(cluster)
    replace_settings(cluster, "GraceSeconds=0")
    sweep_every_way(cluster)
    assert not cluster.pinned()
    assert (counted(cluster), cluster.log("leak")[-1]["outcome"]) == (1, "ended")
