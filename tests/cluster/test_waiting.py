"""Only work that needs the memory which a leftover pins has to wait for it."""

import re

import pytest

from cluster.scenes import FOR_EVER, act, counted, kill_sweeps, lines_of_gpuleash, step, wait_sweeps, wait_verdict
from lab.node import GPUS, MINORS
from lab.waiting import until

SECOND_GPU = MINORS[1]
FLAGS = pytest.mark.parametrize("flags", [None, "Serial"], ids=["default", "Serial"])
MONITOR = act("leak", "detach(); gpu(1, pins=False); ready(); write()")
SERVER = "python3 -um http.server -b 127.0.0.1 6006 &>served & until grep -qs Serving served; do sleep 0.1; done"
BIND = "python3 -c 'import socket; socket.create_server((\"127.0.0.1\", 6006))'"
GPU_IS_FREE = "flock -xn /dev/nvidia0 true"


def busy(gpu=None):
    """It works until the file `stop` exists."""
    return act("leak", f"detach(); {'pass' if gpu is None else f'gpu({gpu})'}; ready(); write(unless='stop'); done()")


@pytest.mark.parametrize("leftover", [busy(), f"srun {MONITOR}"], ids=["no GPU", "monitor"])
def test_the_epilog_leaves_what_pins_nothing_to_the_background_which_still_ends_it(boot, leftover):
    cluster = boot(f"{FOR_EVER} Scope=all")
    job = cluster.complete(leftover)
    cluster.ok(f"srun --gres=gpu:{GPUS} true", "ben")
    assert cluster.untouched("leak")
    cluster.configure("GraceSeconds=1 Scope=all")
    cluster.wait_dead(cluster.pid("leak"))
    wait_sweeps(cluster)
    assert [(leak["job"], leak["outcome"], leak["processes"]) for leak in cluster.log("leak")] == [(job, "ended", 1)]
    assert not cluster.log("notice"), "the sweep lost NVML when its hook ended"


def test_the_epilog_waits_for_a_pinned_gpu_and_not_for_the_rest_of_that_jobs_leftovers(boot):
    cluster = boot(FOR_EVER)
    cluster.complete(act("saver", "detach(); gpu(); ready(); write(7); done()") + f"; {MONITOR}")
    assert cluster.exists("saver.done")
    assert cluster.untouched("leak")


@pytest.mark.parametrize("moment", ["health", "prolog", "epilog"])
def test_the_next_sweep_finishes_the_work_of_a_killed_background_sweep(boot, moment):
    cluster = boot(f"{FOR_EVER} Scope=all")
    running = cluster.submit("touch running; await go", "ben")
    cluster.wait_file("running")
    job = cluster.complete(busy())
    kill_sweeps(cluster)
    cluster.configure("GraceSeconds=1 Scope=all")
    if moment == "health":
        cluster.ok("gpuleash health", "root")
    elif moment == "prolog":
        cluster.submit("sleep 900", "ben", options="")
    else:
        cluster.ok(f"scancel {running}", "ben")
    cluster.wait_dead(cluster.pid("leak"))
    wait_sweeps(cluster)
    assert counted(cluster) == 1
    assert len(lines_of_gpuleash(cluster.read(f"slurm-{job}.out"))) == 1


@FLAGS
def test_a_forgotten_servers_port_is_free_for_the_next_job(boot, flags):
    cluster = boot(f"{FOR_EVER} Scope=all", {"PrologFlags": flags})
    cluster.submit(f"{SERVER}; await go", options="--exclusive")
    until(lambda: "Serving" in cluster.read("served"), "the server")
    following = cluster.submit(BIND, "ben", "--exclusive")
    cluster.write("go", "")
    cluster.wait_gone(following)
    assert cluster.job_state(following) == "COMPLETED", cluster.read(f"slurm-{following}.out")


def test_gpuleash_run_does_not_wait_out_a_forgotten_server(boot):
    cluster = boot(FOR_EVER)
    done = cluster.run(f'gpuleash run -- bash -c "$SERVER; exit 3"; echo $?; {BIND}', SERVER=SERVER)
    assert (done.code, done.out) == (0, "3")
    assert lines_of_gpuleash(done.err)[-1].startswith("gpuleash: ended 1 process")


@FLAGS
def test_a_first_srun_passes_a_leftover_that_is_not_on_its_gpu(boot, flags):
    cluster = boot(FOR_EVER, {"PrologFlags": flags})
    job = cluster.allocate("ben")
    cluster.submit(busy(SECOND_GPU))
    wait_verdict(cluster, "leak")
    done = cluster.run(f"srun --jobid={job} true", "ben")
    assert (done.code, lines_of_gpuleash(done.err)) == (0, [])
    assert cluster.untouched("leak")


@FLAGS
def test_a_first_srun_outwaits_a_leftover_on_its_gpu_for_longer_than_a_prolog_may(boot, flags):
    """srun gives the Prolog 7 s here."""
    cluster = boot(FOR_EVER, {"PrologFlags": flags, "MessageTimeout": 5, "BatchStartTimeout": 2})
    job = cluster.allocate("ben")
    cluster.submit(act("leak", "detach(); gpu(0); ready(); write(unless='go'); write(10); done()"))
    wait_verdict(cluster, "leak")
    done = cluster.run(f"touch go; srun --jobid={job} {GPU_IS_FREE}", "ben")
    assert done.code == 0, done.err
    assert "gpuleash: wait" in done.err
    assert cluster.exists("leak.done")


def test_a_batch_job_that_had_to_wait_says_so(boot):
    cluster = boot(FOR_EVER)
    leak = act("leak", f"detach(); gpu({SECOND_GPU}); ready(); write(unless='go'); write(6)")
    cluster.submit(f"srun {leak}; sleep 900")
    wait_verdict(cluster, "leak")
    cluster.write("go", "")
    job = cluster.complete(f"flock -xn /dev/nvidia{SECOND_GPU} true", "ben")
    assert "gpuleash: wait" in cluster.read(f"slurm-{job}.out")


def test_the_wait_that_is_told_is_the_prologs_and_the_steps_together(boot):
    cluster = boot(FOR_EVER, {"PrologFlags": "Serial"})  # The Prolog then waits for 2 s, and the step for the rest.
    leak = act("leak", f"detach(); gpu({SECOND_GPU}); ready(); write(unless='go')")
    cluster.submit(f"srun {leak}; sleep 900")
    wait_verdict(cluster, "leak")
    job = cluster.submit("true", "ben")
    until(lambda: "gpuleash: waiting for" in cluster.read(f"slurm-{job}.out"), "the step to wait")
    cluster.write("go", "")
    cluster.wait_gone(job)
    prolog, step = (event["seconds"] for event in cluster.log("waited") if event["job"] == job)
    told = re.search(r"waited (\d+) s", cluster.read(f"slurm-{job}.out"))
    assert int(told[1]) == pytest.approx(prolog + step, abs=0.6)


def test_under_serial_the_next_job_still_finds_the_gpu_free(boot):
    cluster = boot(FOR_EVER, {"PrologFlags": "Serial"})
    cluster.submit(act("leak", "detach(); gpu(); ready(); write(7); done()"))
    wait_verdict(cluster, "leak")
    assert cluster.next_job_finds_gpus_free()
    assert cluster.exists("leak.done")


def test_a_step_waits_for_its_own_gpus_only_and_says_so_while_it_does(boot):
    cluster = boot(FOR_EVER)
    srun = f"srun --jobid={cluster.allocate(options='--gres=gpu:2')}"
    cluster.ok(f"{srun} {busy(SECOND_GPU)}")
    for gres in ("none", "gpu:1"):
        done = cluster.run(f"{srun} --gres={gres} true")
        assert (done.code, lines_of_gpuleash(done.err)) == (0, [])
    waiting = cluster.start(f"{srun} flock -xn /dev/nvidia{SECOND_GPU} true")
    (line,) = until(lambda: lines_of_gpuleash(waiting.err), "the line")
    assert "waiting" in line and "step 1.0" in line and "(GPU 1)" in line
    cluster.write("stop", "")
    assert waiting.wait().code == 0
    assert cluster.exists("leak.done")


def test_a_step_that_waits_can_be_cancelled(boot):
    cluster = boot(FOR_EVER)
    job = cluster.allocate()
    cluster.ok(f"srun --jobid={job} {busy(0)}")
    waiting = cluster.start(f"srun --jobid={job} touch ran")
    until(lambda: lines_of_gpuleash(waiting.err), "the line")
    cluster.ok(f"scancel {job}.1")
    assert waiting.wait().code != 0
    assert not cluster.exists("ran") and cluster.untouched("leak")


@pytest.mark.parametrize(
    ("proctrack", "scancel"), [("linuxproc", "1"), ("linuxproc", "--signal=INT 1.0"), ("pgid", "1.0")]
)
def test_a_busy_leftover_changes_no_outcome_of_a_cancelled_srun(boot, proctrack, scancel):
    def outcome(leash):
        cluster = boot(FOR_EVER, {"ProctrackType": f"proctrack/{proctrack}", "KillWait": 2}, leash=leash)
        client = cluster.start(step(f"{busy(0)}; exec hold task --attached", "--gres=gpu:1"))
        cluster.pid("task")
        cluster.ok(f"scancel {scancel}")
        code = client.wait().code
        cluster.write("stop", "")
        cluster.wait_gone()
        return code, cluster.job_state(1), cluster.reason()

    assert outcome(leash=True) == outcome(leash=False)


def test_a_loop_of_short_lived_monitors_does_not_hold_the_node_and_still_goes(boot):
    cluster = boot(FOR_EVER)
    poll = act("poll", "gpu(pins=False); write(0.3)")
    cluster.complete(f"while true; do {poll}; sleep 0.3; done &>/dev/null & echo $! >loop.pid; await poll.data")
    assert cluster.alive(cluster.pid("loop"))
    cluster.configure("GraceSeconds=1")
    cluster.wait_dead(cluster.pid("loop"))


def test_the_port_is_free_when_the_server_shares_its_job_with_a_monitor(boot):
    cluster = boot(f"{FOR_EVER} Scope=all")
    cluster.complete(f"{MONITOR}; {SERVER}")
    cluster.complete(BIND, "ben")
    assert cluster.untouched("leak")
