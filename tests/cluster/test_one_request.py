"""No process gets a second request to stop while it acts on the first, and each gets a first before SIGKILL."""

import shlex

import pytest

from cluster.scenes import FOR_EVER, act, kill_sweeps, step, sweep_every_way, wait_sweeps
from lab.waiting import until

SAVER = "patient(); gpu(); ready(); asked(); {}; done()"
SAVES = SAVER.format("sleep(0.7); write(0.7)")
OWNERS = {"step": step, "job": str, "run": lambda script: f"gpuleash run -- bash -c {shlex.quote(script)}"}
LAUNCHERS = {  # What each does on SIGTERM.
    "relays": "rank.terminate(); rank.wait()",
    "relays-late": "sleep(1.5); rank.terminate(); rank.wait()",
    "relays-and-exits": "rank.terminate()",
    "signals-its-group": "os.killpg(0, signal.SIGTERM); rank.wait()",
}


def launcher(name, then, rank=SAVES):
    return act(f"above-{name}", f"detach(); patient(); rank = start({name!r}, {rank!r}); ready(); asked(); {then}")


def outcomes(cluster, names):
    """For each, the signals that it had and whether it finished its work."""
    return {name: (cluster.signals(name), cluster.exists(f"{name}.done")) for name in names}


@pytest.mark.parametrize("owner", OWNERS)
def test_a_rank_gets_one_sigterm_whatever_its_launcher_does_with_its_own(boot, owner):
    cluster = boot("GraceSeconds=15")
    script = [launcher(name, then) for name, then in LAUNCHERS.items()]
    # If a scan sees this launcher log its SIGTERM, its family has worked, and the rank gets only the last second.
    script.append(launcher("exits", "pass", SAVER.format("write(0.2)")))
    middle = f"patient(); rank = start('nested', {SAVES!r}); ready(); asked(); {LAUNCHERS['relays']}"
    script.append(launcher("middle", LAUNCHERS["relays"], middle))
    shell = shlex.quote(act("under-sh", SAVES) + "; true")
    script.append(f"setsid -f sh -c {shell} &>/dev/null; await under-sh.pid")
    script.append(f"setsid -f timeout 900 {act('under-timeout', SAVES)} &>/dev/null; await under-timeout.pid")
    cluster.complete(OWNERS[owner]("\n".join(script)))
    names = [*LAUNCHERS, "exits", "nested", "under-sh"]
    assert outcomes(cluster, names) == dict.fromkeys(names, (["TERM"], True))
    # timeout signals its child and then its group, so the count is its own affair.
    assert all(cluster.pid("under-timeout") not in event["pids"] for event in cluster.log("signal"))
    assert cluster.exists("under-timeout.done") and not cluster.pinned()


@pytest.mark.parametrize("owner", OWNERS)
def test_a_rank_whose_launcher_ignores_sigterm_is_still_asked_before_it_is_killed(cluster, owner):
    cluster.complete(OWNERS[owner](launcher("rank", "rank.wait()", SAVER.format("write(0.2)"))))
    assert outcomes(cluster, ["rank"]) == {"rank": (["TERM"], True)}
    assert cluster.signals("above-rank") == ["TERM"]


@pytest.mark.parametrize("owner", OWNERS)
def test_what_a_handler_starts_is_part_of_its_work(boot, owner):
    cluster = boot("GraceSeconds=15")
    helpers = {
        "plain": "start('plain', 'ready(); sleep(2); done()').wait()",
        "on-gpu": "start('on-gpu', 'gpu(); ready(); sleep(2); done()').wait()",
        "left": "start('left', 'gpu(); ready(); write(2); done()')",
        "detached": "start('detached', 'detach(); gpu(); ready(); write(2); done()').wait()",
    }
    script = "\n".join(act(f"for-{name}", "detach(); " + SAVER.format(code)) for name, code in helpers.items())
    cluster.complete(OWNERS[owner](script))
    assert outcomes(cluster, helpers) == dict.fromkeys(helpers, ([], True))
    assert all(cluster.signals(f"for-{name}") == ["TERM"] for name in helpers)


def launch(cluster, owner, script):
    """Returns the job. An srun in a batch script answers its SIGTERM with a SIGKILL to the step, so it runs outside."""
    if owner == "job":
        return cluster.submit(script)
    job = cluster.allocate()
    cluster.start(step(script, f"--jobid={job}"))
    return job


@pytest.mark.parametrize("owner", ["step", "job"])
def test_slurms_sigterm_counts_although_the_script_hides_it_with_exit_0(boot, owner):
    """A daemon is out of Slurm's reach, so its one SIGTERM has to be gpuleash's."""
    cluster = boot("GraceSeconds=15", {"KillWait": 30})
    daemon, trainer = act("daemon", "detach(); " + SAVER.format("pass")), act("trainer", SAVER.format("sleep(7)"))
    job = launch(cluster, owner, f"trap 'exit 0' TERM; {daemon}; {trainer} &>/dev/null & wait")
    cluster.pid("trainer")
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)
    assert outcomes(cluster, ["trainer", "daemon"]) == dict.fromkeys(["trainer", "daemon"], (["TERM"], True))


def test_a_trainer_under_an_srun_in_a_batch_script_gets_no_signal_but_slurms(boot):
    """srun answers its own SIGTERM with a SIGKILL to the step. Which of Slurm's two comes first is Slurm's affair."""
    cluster = boot("GraceSeconds=15", {"KillWait": 30})
    job = cluster.submit(step(f"trap 'exit 0' TERM; {act('trainer', SAVER.format('sleep(7)'))} & wait"))
    trainer = cluster.pid("trainer")
    cluster.ok(f"scancel {job}")
    cluster.wait_dead(trainer)
    cluster.wait_gone(job)
    wait_sweeps(cluster)
    assert [event for event in cluster.log("signal") if trainer in event["pids"]] == []


def test_one_that_never_finishes_gets_a_second_sigterm_when_the_grace_is_up_and_then_sigkill(cluster):
    job = cluster.submit(act("trainer", SAVER.format("write()")) + "; true")
    cluster.pid("trainer")
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)
    assert not cluster.pinned()
    assert cluster.signals("trainer") == ["TERM", "TERM"]


@pytest.mark.parametrize("owner", OWNERS)
def test_a_sigterm_from_the_script_itself_is_not_repeated_during_the_save(boot, owner):
    cluster = boot("GraceSeconds=15")
    trainer = act("trainer", SAVER.format("sleep(2); write(1)"))
    cluster.complete(OWNERS[owner](f"{trainer} &>/dev/null & await trainer.pid; kill $!"))
    assert outcomes(cluster, ["trainer"]) == {"trainer": (["TERM"], True)}


def test_no_later_sweep_repeats_the_sigterm_of_one_that_was_killed(boot):
    cluster = boot(FOR_EVER)
    job = cluster.submit("srun " + act("leak", "detach(); " + SAVER.format("write()")) + "; sleep 900")
    until(lambda: cluster.signals("leak"), "the first SIGTERM")
    kill_sweeps(cluster)
    cluster.ok(f"scancel {job}")
    cluster.configure("GraceSeconds=1")
    sweep_every_way(cluster)
    assert not cluster.pinned()
    assert cluster.signals("leak") == ["TERM"]


PAUSES = SAVER.format("sleep(7)")
RANKS = {  # All descend from slurmstepd, so Slurm signals them.
    "in a session of its own": act("agent", f"start('rank', {PAUSES!r}, start_new_session=True); idle()"),
    "forked": act("rank", f"os.fork() and (signal.signal(15, signal.SIG_DFL), idle()); {PAUSES}"),
}


@pytest.mark.parametrize("rank", RANKS)
def test_slurms_sigterm_counts_for_a_rank_as_torchrun_or_multiprocessing_starts_it(boot, rank):
    cluster = boot("GraceSeconds=15", {"KillWait": 30})
    job = launch(cluster, "step", f"exec {RANKS[rank]}")
    cluster.pid("rank")
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)
    assert outcomes(cluster, ["rank"]) == {"rank": (["TERM"], True)}


def test_a_busy_orphan_that_scancel_missed_is_asked_before_it_is_killed(cluster):
    """It is in its task's session, and no longer descends from slurmstepd."""
    orphan = act("orphan", "patient(); gpu(); ready(); write(unless='orphan.signals'); done()")
    job = cluster.submit(f"({orphan} &); sleep 900")
    cluster.pid("orphan")
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)
    assert outcomes(cluster, ["orphan"]) == {"orphan": (["TERM"], True)}
