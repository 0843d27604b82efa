"""With the shipped settings, no save is lost, and gpuleash is in nobody's way."""

import shlex

import pytest

from cluster.scenes import FOR_EVER, act, lines_of_gpuleash, step, sweep_every_way, sweeps, wait_sweeps, wait_verdict
from lab.waiting import until

TRAINS_THEN_SAVES = "patient(); gpu(); ready(); write(unless='rank.signals'); write(2); done()"
GPU_IS_FREE = "flock -xn /dev/nvidia0 true"


@pytest.mark.parametrize("launch", [step, lambda script: f"gpuleash run -- bash -c {shlex.quote(script)}"])
def test_a_trainer_whose_launcher_crashed_is_asked_at_once_and_has_its_grace(boot, launch):
    cluster = boot(FOR_EVER)
    cluster.submit(launch(f"{act('rank', TRAINS_THEN_SAVES)} &>/dev/null & await rank.pid; kill -KILL $$"))
    cluster.wait_file("rank.done")
    assert cluster.signals("rank") == ["TERM"]


def test_a_save_that_begins_when_the_grace_is_up_has_time_to_end(boot):
    cluster = boot("GraceSeconds=8")
    cluster.complete(act("rank", f"detach(); {TRAINS_THEN_SAVES}"))
    assert cluster.exists("rank.done") and cluster.signals("rank") == ["TERM"]


def test_a_save_that_waits_for_a_file_server_is_not_idle(boot):
    cluster = boot(FOR_EVER, prepare=lambda node: node.ok("stall-fs; touch /run/stall.hold", "root"))
    waits = "detach(); gpu(); fd = os.open('/run/stall/slow', os.O_RDONLY); ready(); os.close(fd); done()"
    cluster.submit(f"{act('saver', waits)}; hold idle --gpu 1")
    cluster.wait_dead(cluster.pid("idle"))
    cluster.ok("rm /run/stall.hold", "root")
    cluster.wait_file("saver.done")
    assert not cluster.signals("saver")


def test_a_warned_save_goes_on_while_its_job_runs_and_no_step_wants_its_gpu(boot):
    cluster = boot("GraceSeconds=1")
    job = cluster.allocate()
    saver = act("rank", "patient(); gpu(); ready(); write()")
    warned = cluster.start(step(f"{saver} &>/dev/null; true", f"--jobid={job}"))
    cluster.pid("rank")
    cluster.ok(f"scancel --signal=TERM {job}.0")
    warned.wait()
    cluster.ok(f"srun --jobid={job} --gres=none sleep 4")
    sweep_every_way(cluster)
    assert cluster.alive(cluster.pid("rank")) and cluster.signals("rank") == ["TERM"]
    cluster.ok(f"srun --jobid={job} {GPU_IS_FREE}")


def test_a_task_whose_slurmstepd_dies_can_save(cluster):
    cluster.submit(f"srun {act('rank', TRAINS_THEN_SAVES)}; sleep 900")
    cluster.kill(cluster.status(cluster.pid("rank"), "PPid"))
    cluster.wait_file("rank.done")


def test_a_steps_monitor_stays_until_its_job_ends(cluster):
    job, monitor = cluster.allocate(), act("monitor", "detach(); gpu(0, pins=False); ready(); idle()")
    cluster.ok(step(f"{monitor}; hold leak", f"--jobid={job}") + f"; srun --jobid={job} {GPU_IS_FREE}")
    assert cluster.untouched("monitor")
    cluster.ok(f"scancel {job}")
    cluster.wait_dead(cluster.pid("monitor"))


def test_what_holds_no_gpu_outlives_its_job(cluster):
    cluster.complete("hold helper --gpu none; hold leak")
    sweep_every_way(cluster)
    assert cluster.untouched("helper") and not cluster.pinned()


def test_the_check_passes_during_a_grace(boot):
    cluster = boot(FOR_EVER)
    cluster.submit("hold saver --works 900")
    wait_verdict(cluster, "saver")
    assert "None pins one after its grace" in cluster.ok("gpuleash status --check", "root")


def test_a_drain_is_lifted_where_only_a_partition_enforces(boot):
    settings = "Mode=audit GraceSeconds=1 KillWaitSeconds=1\nPartitionName=gpu Mode=enforce"
    cluster = boot(settings, prepare=lambda node: node.ok("stall-fs", "root"))
    cluster.submit("hold stuck --stuck")
    cluster.wait_state("drained")
    cluster.kill(cluster.read("/run/stall.pid"))
    cluster.wait_dead(cluster.pid("stuck"))
    cluster.ok("gpuleash health", "root")
    cluster.wait_state("idle")


def test_the_metrics_show_the_mode_and_whether_slurm_loads_the_plugin(boot):
    cluster = boot("Mode=warn MetricsFile=/run/m.prom")

    def info():
        return cluster.ok("gpuleash health >/dev/null; grep ^gpuleash_info /run/m.prom", "root")

    assert all(label in info() for label in ('mode="warn"', 'scope="gpu"', 'plugin="yes"', "version="))
    cluster.ok("rm /etc/slurm/plugstack.conf", "root")
    assert 'plugin="no"' in info() and info().count("\n") == 0


def test_a_cancelled_job_is_not_told_to_wait(cluster):
    job = cluster.submit("hold leak; sleep 900")
    cluster.pid("leak")
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)
    wait_sweeps(cluster)
    (line,) = lines_of_gpuleash(cluster.read(f"slurm-{job}.out"))
    assert "`wait`" not in line


def test_slurmd_restarts_while_an_epilog_waits_and_the_next_step_waits_in_its_place(boot):
    cluster = boot(FOR_EVER)
    cluster.submit(act("saver", "detach(); gpu(); ready(); write(unless='saved'); done()"))
    until(lambda: cluster.log("verdict") and sweeps(cluster), "the Epilog to wait")
    cluster.restart_slurmd()
    following = cluster.submit(GPU_IS_FREE, "ben")
    until(lambda: "gpuleash: waiting" in cluster.read(f"slurm-{following}.out"), "the next job to wait")
    cluster.write("saved", "")
    cluster.wait_gone(following)
    assert cluster.job_state(following) == "COMPLETED" and not cluster.signals("saver")
