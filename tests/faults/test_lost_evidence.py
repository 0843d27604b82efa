"""Only positive evidence condemns. A lost sweep, a dead canary or a reused pid costs a running job nothing."""

import pytest

from cluster.scenes import (
    FOR_EVER,
    act,
    kill_sweeps,
    precede_epilog_script,
    step,
    sweep_every_way,
    wait_sweeps,
    wait_verdict,
)
from lab.files import program_text
from lab.node import MINORS
from lab.waiting import until

DAEMON = act(
    "daemon",
    "detach(); ready(); until('later'); start('child', 'gpu(); ready(); idle()');"
    "start('orphan', 'detach(); gpu(); ready(); idle()'); gpu(); done(); idle()",
)
FAMILY = ("daemon", "child", "orphan")
SMALL_RUN = "mkdir -p /run/gpuleash; mount -t tmpfs -o size=1m,nr_inodes=200,mode=755 lab /run/gpuleash"
FAULTS = {  # How to make each, and how to mend it.
    "no room in /run": ("! cat /dev/zero >/run/gpuleash/filler", "rm /run/gpuleash/filler"),
    "no inodes in /run": ("! touch /run/gpuleash/filler{1..200}", "rm /run/gpuleash/filler*"),
    "bad settings": ("echo Grace=1 >/etc/slurm/gpuleash.conf", "echo GraceSeconds=1 >/etc/slurm/gpuleash.conf"),
    "a sweep killed at its start": ("touch /run/deadly", "rm /run/deadly"),
}


def start_daemons_step(cluster, more=""):
    first = step(f"{DAEMON}; {more} await end-step")
    job = cluster.submit(f"{first}; touch step-ended; await next; srun true; touch ran; await end-job")
    cluster.pid("daemon")
    return job


def family_lives_as_long_as_its_job(cluster, job):
    cluster.write("later", "")
    cluster.wait_file("daemon.done")
    cluster.write("next", "")
    cluster.wait_file("ran")
    sweep_every_way(cluster)
    assert [name for name in FAMILY if not cluster.untouched(name)] == []
    cluster.write("end-job", "")
    cluster.wait_gone(job)
    assert not cluster.pinned()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_daemon_whose_step_ends_during_a_fault_is_the_jobs(boot, fault):
    cluster = boot("GraceSeconds=1", prepare=lambda node: node.ok(SMALL_RUN, "root"))
    precede_epilog_script(cluster, "[ ! -e /run/deadly ] || kill -KILL $$")
    job = start_daemons_step(cluster)
    make, mend = FAULTS[fault]
    cluster.ok(make, "root")
    cluster.write("end-step", "")
    cluster.wait_file("step-ended")
    wait_sweeps(cluster)
    cluster.ok(mend, "root")
    family_lives_as_long_as_its_job(cluster, job)


def test_a_sweep_that_is_killed_halfway_condemns_only_what_it_had_found(boot):
    cluster = boot(FOR_EVER)
    job = start_daemons_step(cluster, act("leak", "detach(); gpu(1); ready(); write()") + ";")
    cluster.write("end-step", "")
    wait_verdict(cluster, "leak")
    kill_sweeps(cluster)
    cluster.write("later", "")
    cluster.wait_file("daemon.done")
    cluster.configure("GraceSeconds=1")
    cluster.ok("gpuleash health", "root")
    assert not cluster.pinned(1)
    family_lives_as_long_as_its_job(cluster, job)


def test_what_a_daemon_starts_while_its_steps_sweep_still_runs_is_the_jobs(boot):
    cluster = boot(FOR_EVER)
    job = start_daemons_step(cluster, act("leak", "detach(); gpu(1); ready(); write()") + ";")
    cluster.write("end-step", "")
    wait_verdict(cluster, "leak")
    cluster.write("later", "")
    cluster.wait_file("daemon.done")
    cluster.configure("GraceSeconds=1")
    cluster.wait_free(1)
    family_lives_as_long_as_its_job(cluster, job)


@pytest.mark.parametrize("victims", ["-x leash-canary", "leash"])
def test_a_task_outlives_its_canary_and_still_obeys_scancel(cluster, victims):
    """The task has a space in its name, so that only gpuleash can signal it."""
    hide = "open('/proc/self/comm', 'w').write('my trainer')"
    job = cluster.submit("exec " + act("task", f"gpu(); {hide}; ready(); until('go'); write(3); done(); idle()"))
    task = cluster.pid("task")
    cluster.ok(f"kill -KILL $(pgrep -P {cluster.status(task, 'PPid')} {victims}); touch go", "root")
    until(lambda: cluster.exists("task.done") or not cluster.alive(task), "the task's work")
    assert cluster.untouched("task")
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)
    assert not cluster.pinned()


def test_scancel_of_a_step_ends_its_hidden_task_and_nothing_else_of_the_job(cluster):
    hidden = "srun --overlap hold {} --gpu {} --attached --comm 'my trainer' --saves 0.2"
    script = f"hold daemon --gpu 2; {hidden.format('doomed', 0)} & await doomed.pid; {hidden.format('other', 1)}"
    job = cluster.submit(script)
    cluster.pid("other")
    cluster.ok(f"scancel {job}.0")
    cluster.wait_free(0)
    until(lambda: f"{job}.0" not in cluster.ok("squeue -hs -o %i").split(), "the step to end")
    sweep_every_way(cluster)
    assert cluster.untouched("other") and cluster.untouched("daemon")
    assert cluster.job_state(job) == "RUNNING"
    assert "could not reach" in cluster.read(f"slurm-{job}.out")


@pytest.mark.parametrize("signal", ["USR1", "TERM"])
def test_a_warning_from_scancel_is_no_reason_to_end_a_hidden_task(cluster, signal):
    hide = "open('/proc/self/comm', 'w').write('my trainer')"
    job = cluster.submit("srun " + act("task", f"gpu(); {hide}; ready(); until('go'); write(5); done()"))
    cluster.pid("task")
    cluster.ok(f"scancel --signal={signal} {job}.0; touch go")
    cluster.wait_gone(job)
    assert cluster.exists("task.done")


STEPD_WITH_CHOSEN_PID = program_text(__file__, "stepd_with_chosen_pid.py")


def test_a_slurmstepd_with_the_pid_of_an_ended_one_neither_loses_its_task_nor_shields_the_leak(boot):
    cluster = boot(
        FOR_EVER, slurmd="slurmd -d /run/stepd", prepare=lambda n: n.write("/run/stepd", STEPD_WITH_CHOSEN_PID, 0o755)
    )
    cluster.submit(step(f"echo $PPID >old.pid; {act('leak', 'detach(); gpu(); ready(); write()')}") + "; sleep 900")
    wait_verdict(cluster, "leak")
    old = cluster.pid("old")
    until(lambda: not cluster.exists(f"/proc/{old}"), "the first slurmstepd to end")
    cluster.write("/run/wanted-pid", str(old))
    cluster.submit("exec hold task --gpu 1 --attached")
    assert cluster.status(cluster.pid("task"), "PPid") == str(old)
    cluster.configure("GraceSeconds=0")
    sweep_every_way(cluster)
    assert cluster.untouched("task")
    assert not cluster.pinned(0)


UNRECORDED = {  # What is wrong while a job starts, and how it is mended.
    "full /run": FAULTS["no inodes in /run"],
    "bad settings": FAULTS["bad settings"],
    "Mode=off": ("echo Mode=off >/etc/slurm/gpuleash.conf", FAULTS["bad settings"][1]),
}
WORK = f"start('work', 'gpu({MINORS[1]}); ready(); idle()')"
USES = {
    "client": "call('socket'); ready(); idle()",
    "work on its GPU": f"call('socket', {WORK!r}).close(); ready(); idle()",
}


@pytest.mark.parametrize(
    ("fault", "use"), [("full /run", "work on its GPU"), ("bad settings", "work on its GPU"), ("Mode=off", "client")]
)
def test_a_job_that_began_during_a_fault_keeps_the_daemon_that_it_shares(boot, fault, use):
    cluster = boot("GraceSeconds=1", prepare=lambda node: node.ok(SMALL_RUN, "root"))
    first = cluster.submit(act("server", "detach(); listen('socket'); ready(); idle()") + "; await go")
    cluster.pid("server")
    make, mend = UNRECORDED[fault]
    cluster.ok(make, "root")
    cluster.submit(act("user", USES[use]))
    cluster.pid("user")
    cluster.ok(f"{mend}; touch go", "root")
    cluster.wait_gone(first)
    sweep_every_way(cluster)
    assert cluster.untouched("server")
    assert use == "client" or cluster.untouched("work")
