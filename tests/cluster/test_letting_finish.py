"""What finishes on plain linuxproc still finishes."""

import pytest

from cluster.scenes import wait_sweeps
from lab.node import IMPORT_CUDA_RANK
from lab.waiting import until


@pytest.fixture
def cluster(boot):
    return boot("", {"KillWait": 30})


@pytest.mark.parametrize("launch", ["{}; true", "srun sh -c '{}; true'"], ids=["batch script", "step"])
def test_a_trainer_saves_after_scancel_has_killed_its_shell(cluster, launch):
    job = cluster.submit(launch.format("hold trainer --attached --saves 7"))
    cluster.pid("trainer")
    cluster.ok(f"scancel {job}")
    assert cluster.next_job_finds_gpus_free()
    assert cluster.exists("trainer.saved")
    assert cluster.signals("trainer") == ["TERM"]
    wait_sweeps(cluster)  # Nobody waits for the log of a leftover that has gone by itself.
    assert [event["outcome"] for event in cluster.log("leak") if event["gpus"]] == ["finished"]


def test_a_leftover_that_works_gets_no_signal_and_nor_do_its_idle_workers(cluster):
    cluster.configure("GraceSeconds=8")
    cluster.ok("srun --gres=gpu:1 hold writer --works 3 --workers 2")
    assert cluster.next_job_finds_gpus_free()
    assert cluster.exists("writer.worked")


def test_a_leftover_may_save_on_gpuleashs_own_sigterm(cluster):
    cluster.ok("srun --gres=gpu:1 hold leak --saves 2")
    assert cluster.next_job_finds_gpus_free()
    assert cluster.exists("leak.saved")
    assert [event["signal"] for event in cluster.log("signal")] == ["SIGTERM"]


def test_a_log_filter_drains_its_pipe(cluster):
    slow = "while read line; do sleep 0.05; echo $line; done >log"
    cluster.complete(f"seq 40 > >({slow})")
    until(lambda: cluster.read("log").endswith("40\n"), "the last line")
    assert not cluster.log("signal")


def test_a_long_grace_changes_no_exit_code_or_job_state(boot):
    cluster = boot("GraceSeconds=3000")
    client = cluster.start(
        "srun --gres=gpu:1 -J doomed sh -c 'hold leak --works 900 --stubborn; exec hold task --attached'"
    )
    cluster.pid("task")
    cluster.ok("scancel -n doomed")
    assert client.wait().code == 143
    assert cluster.alive(cluster.pid("leak"))
    cluster.kill(cluster.pid("leak"))
    cluster.wait_state("idle")
    assert cluster.job_state(1) == "CANCELLED"


PAUSING_TRAINER = f"""
{IMPORT_CUDA_RANK}, signal, time
def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    time.sleep(2)
    open("saved", "w")
    os._exit(0)
cuda_rank.begin()
signal.signal(signal.SIGUSR1, save)
open("ready", "w")
time.sleep(900)
"""


def test_a_save_that_pauses_survives_a_signal_that_only_the_batch_script_saw(cluster):
    cluster.write("train.py", PAUSING_TRAINER)
    cluster.complete("python3 train.py & await ready; kill -USR1 $!")
    assert cluster.exists("saved")
