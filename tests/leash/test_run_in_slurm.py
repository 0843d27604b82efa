"""`gpuleash run` inside a job, with and without the hooks."""

import pytest

from lab.waiting import until

TRAINER = "gpuleash run -- bash -c 'hold trainer --attached --saves 1; true'"


@pytest.fixture(params=[False, True], ids=["no-hooks", "hooks"])
def cluster(request, boot):
    return boot("", {"KillWait": "30"}, leash=request.param)


def test_a_step_leaves_nothing_and_keeps_its_status(cluster):
    done = cluster.run("srun gpuleash run -- sh -c 'hold left --workers 2 --keep-output; exit 3'")
    assert done.code == 3
    assert done.err.count("gpuleash: ended") == 1
    assert not cluster.pinned()


@pytest.mark.parametrize("starter", ["", "srun"])
def test_after_scancel_the_trainer_gets_one_sigterm_and_saves(cluster, starter):
    job = cluster.submit(f"{starter} {TRAINER}; true")
    cluster.pid("trainer")
    cluster.ok(f"scancel {job}")
    cluster.wait_free()
    assert cluster.signals("trainer") == ["TERM"]
    assert cluster.exists("trainer.saved")


def test_a_run_that_its_step_left_behind_does_not_repeat_the_sweeps_sigterm(boot):
    cluster = boot("")
    cluster.ok("srun sh -c 'gpuleash run -- hold trainer --attached --saves 2 >/dev/null 2>&1 & await trainer.pid'")
    cluster.wait_free()
    assert cluster.signals("trainer") == ["TERM"]
    assert cluster.exists("trainer.saved")


def test_the_steps_mark_reaches_the_command(boot):
    plain, leashed = boot().ok("srun bash -c 'ulimit -Sx; gpuleash run -- bash -c \"ulimit -Sx\"'").split()
    assert plain.isdigit()
    assert leashed == plain


# The save outlasts the grace, and the second that follows it.
SLOW_SAVER = "gpuleash run --grace 0.5 -- hold trainer --attached --saves 4"
HANGS = "gpuleash run --grace 1 -- hold trainer --attached --stubborn"
CONTAINER = "unshare --user --map-root-user --pid --fork --mount-proc"


@pytest.mark.parametrize(
    ("script", "scancel"),
    [
        (f"srun {SLOW_SAVER}", "--signal TERM"),
        (f"exec {SLOW_SAVER}", "--signal TERM --batch"),
        (f"exec {SLOW_SAVER}", "--signal INT --batch"),
        (f"trap : TERM; {SLOW_SAVER}", "--signal TERM --full"),
        (f"srun {SLOW_SAVER}", ""),
        (f"srun {CONTAINER} {SLOW_SAVER}", "--signal TERM"),
    ],
    ids=["step", "batch", "batch-int", "full", "cancel", "container"],
)
def test_a_signal_from_slurm_starts_no_deadline(boot, script, scancel):
    """Only a cancel brings the hooks into it."""
    cluster = boot("", {"KillWait": "30"}, leash=not scancel)
    job = cluster.submit(script)
    cluster.pid("trainer")
    cluster.ok(f"scancel {scancel} {job}")
    cluster.wait_free()
    assert cluster.exists("trainer.saved")
    assert len(cluster.signals("trainer")) == 1


def test_nor_does_the_warning_before_the_time_limit(boot):
    cluster = boot(leash=False)
    job = cluster.submit(f"exec {SLOW_SAVER}", options="--gres=gpu:1 -t 60 --signal B:TERM@120")
    cluster.pid("trainer")
    cluster.ok(f"scontrol update JobId={job} TimeLimit=2", "root")  # The controller looks every 30 s.
    cluster.wait_gone(job)
    assert cluster.exists("trainer.saved")
    assert cluster.job_state(job) == "COMPLETED"


def test_nor_does_one_from_a_slurmstepd_that_hidepid_hides(boot):
    cluster = boot(leash=False, prepare=lambda node: node.ok("mount -o remount,hidepid=2 /proc", "root"))
    job = cluster.submit(f"test -e /proc/$PPID || srun {SLOW_SAVER}")
    cluster.pid("trainer")
    cluster.ok(f"scancel --signal TERM {job}")
    cluster.wait_gone(job)
    assert cluster.exists("trainer.saved")


def test_nor_does_the_copy_that_a_wrapper_passes_on(boot):
    cluster = boot(leash=False)
    saver = "trap : USR1; trap 'sleep 4 && touch saved; exit' TERM; touch started; while :; do sleep 0.1; done"
    cluster.write("trainer", saver)
    job = cluster.submit("""srun bash -c 'trap "kill %1" USR1; gpuleash run --grace 0.5 -- sh trainer & wait; wait'""")
    cluster.wait_file("started")
    cluster.ok(f"scancel --signal USR1 {job}")
    cluster.wait_gone(job)
    assert cluster.exists("saved")


@pytest.mark.parametrize(("user", "container"), [("ana", ""), ("root", ""), ("ana", CONTAINER)])
def test_anyone_elses_sigterm_starts_one_even_after_a_warning(boot, user, container):
    cluster = boot(leash=False)
    job = cluster.submit(f"srun {container} {HANGS}")
    cluster.pid("trainer")
    cluster.ok(f"scancel --signal TERM {job}")
    until(lambda: cluster.signals("trainer"), "the warning")
    cluster.ok("pkill -x gpuleash", user)
    cluster.wait_gone(job)
    assert not cluster.pinned()


def test_so_does_that_of_a_wrapper_which_slurm_has_not_told(boot):
    cluster = boot(leash=False)
    cluster.run(f"srun bash -c '{HANGS} & await trainer.pid; kill %1; wait'")
    assert cluster.signals("trainer") == ["TERM"]
    assert not cluster.pinned()


def test_so_does_a_sweeps(boot):
    """The sweep itself would wait for ten minutes."""
    cluster = boot("GraceSeconds=600")
    cluster.start(f"srun sh -c '{HANGS} >/dev/null 2>&1 & await trainer.pid'")
    cluster.pid("trainer")
    cluster.wait_free()
    assert cluster.signals("trainer") == ["TERM"]


@pytest.mark.parametrize(
    "script", [f"{HANGS}; true", f"srun bash -c '{HANGS} &>/dev/null; true'"], ids=["batch", "srun"]
)
def test_a_run_that_scancel_has_orphaned_starts_one_when_its_step_is_over(boot, script):
    """The wrapper dies of the SIGTERM, and so Slurm's SIGKILL never comes.

    An orphan that kept srun's output open would keep the step for 60 s more.
    """
    cluster = boot(leash=False)
    job = cluster.submit(script)
    cluster.pid("trainer")
    cluster.ok(f"scancel {job}")
    cluster.wait_free()
    assert cluster.signals("trainer") == ["TERM"]
