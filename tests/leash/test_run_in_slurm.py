"""`gpuleash run` inside a job, with and without the hooks."""

import pytest

TRAINER = "gpuleash run -- bash -c 'hold trainer --attached --saves 1; true'"


@pytest.fixture(params=[False, True], ids=["no-hooks", "hooks"])
def cluster(request, boot):
    return boot("", {"KillWait": "30"}, leash=request.param)


def test_a_step_leaves_nothing_and_keeps_its_status(cluster):
    done = cluster.run("srun gpuleash run -- sh -c 'hold left --workers 2 --keep-output; exit 3'")
    assert done.code == 3
    assert done.err.count("gpuleash: ") == 1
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
