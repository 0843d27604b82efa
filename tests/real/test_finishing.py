"""Work that is still under way when its step or job ends. Each test runs on plain linuxproc and with gpuleash."""

import lzma
import zipfile

import pytest

from lab.waiting import until

TRAIN = "python train.py --saves-on"


def assert_saved(cluster):
    rank = cluster.pid("rank0")
    cluster.wait_dead(rank)
    assert cluster.exists("checkpoint.pt")
    assert zipfile.ZipFile(cluster.home / "checkpoint.pt").testzip() is None
    cluster.wait_free()


@pytest.mark.parametrize(
    "script",
    [
        f"{TRAIN} SIGTERM; echo done",
        f"srun bash -c '{TRAIN} SIGTERM; echo done'",
        f"srun -n 2 bash -c '{TRAIN} SIGTERM --ddp; echo done'",
    ],
    ids=["batch", "srun", "two-ranks"],
)
def test_a_trainer_saves_after_scancel_has_killed_its_wrapper(either, script):
    job = either.submit(script, options="-n 2 --gres=gpu:2", GLOO_SOCKET_IFNAME="lo")
    either.pid("rank0")
    if "--ddp" in script:
        either.pid("rank1")
    either.ok(f"scancel {job}")
    assert_saved(either)


@pytest.mark.parametrize(
    ("script", "scancel"),
    [
        (f"srun bash -c '{TRAIN} SIGUSR1; echo done'; sleep 900", "--signal USR1"),
        (f"trap 'kill -USR1 $!' USR1; {TRAIN} SIGUSR1 & wait", "--signal USR1 --batch"),
        (f"trap 'kill -USR1 $!' USR1; {TRAIN} SIGUSR1 & wait; echo done", "--signal USR1 --batch"),
        # The job's end sends the step SIGTERM, so the trap has to see the save begin.
        (
            f"trap 'kill -USR1 $!; await shard0.pt' USR1; srun {TRAIN} SIGUSR1 --shrugs-off & wait",
            "--signal USR1 --batch",
        ),
    ],
    ids=["srun", "trap", "trap-and-go-on", "trap-and-srun"],
)
def test_a_trainer_saves_on_sigusr1_after_its_wrapper_has_gone(either, script, scancel):
    job = either.submit(script)
    either.pid("rank0")
    either.ok(f"scancel {scancel} {job}")
    assert_saved(either)


@pytest.mark.parametrize(("launcher", "rest"), [("srun", ""), ("", "; echo again")], ids=["srun", "batch"])
def test_a_trainer_saves_after_timeout_has_killed_its_wrapper(either, launcher, rest):
    either.submit(f"{launcher} timeout 3h bash -c '{TRAIN} SIGTERM; echo done'{rest}")
    either.pid("rank0")
    either.ok("pkill -ALRM -x timeout")  # As its own timer does.
    assert_saved(either)


def test_a_waiting_rank_is_left_to_see_the_other_save(either):
    job = either.submit("srun bash -c 'python barrier.py; echo done'", options="-n 2 --gres=gpu:2")
    first, second = either.pid("rank0"), either.pid("rank1")
    wrapper = either.status(second, "PPid")
    either.kill(wrapper, "USR1")  # Of the wrappers that one signal kills, the waiting rank's may be the first.
    until(lambda: either.status(wrapper, "State") is None, "slurmstepd to reap the wrapper")
    either.ok(f"scancel --signal USR1 {job}")
    either.wait_dead(first)
    assert either.exists("checkpoint.pt")


def test_a_trainer_saves_on_the_warning_before_the_time_limit(either):
    job = either.submit(f"srun bash -c '{TRAIN} SIGUSR1; echo done'", options="--gres=gpu:1 -t 60 --signal USR1@120")
    either.pid("rank0")
    either.ok(f"scontrol update JobId={job} TimeLimit=2", "root")  # The controller looks every 30 s.
    assert_saved(either)


@pytest.mark.parametrize("launcher", ["", "srun"], ids=["batch", "srun"])
def test_a_log_that_xz_is_still_compressing_is_whole(either, launcher):
    """With threads, xz takes in all of its input at once, and compresses it after the task has gone."""
    lines = 200_000
    log = "echo $BASHPID >xz.pid; exec xz -6e -T2 >log.xz 2>/dev/null"
    either.write("job.sh", f"seq {lines} > >({log}); xz -t log.xz || touch unfinished\n")
    either.wait_gone(either.submit(f"{launcher} bash job.sh"))
    either.wait_dead(either.pid("xz"))
    assert either.exists("unfinished")
    assert lzma.decompress((either.home / "log.xz").read_bytes()).split()[-1] == b"%d" % lines


@pytest.mark.parametrize(
    "launcher", ["exec", "srun", """srun bash -c 'exec "$@" 9</dev/nvidia0' -"""], ids=["batch", "srun", "inherited"]
)
def test_torch_shm_manager_removes_the_files_of_a_crashed_trainer(either, launcher):
    """With an fd that is inherited over exec, the manager is a GPU holder too."""

    def files():
        return list(either.path("/dev/shm").glob("torch_*"))

    either.configure("GraceSeconds=10")  # The manager waits 2 s for a new client before it cleans up.
    job = either.submit(f"{launcher} python train.py --shm-files --tensors-only")
    rank = either.pid("rank0")
    until(files, "a tensor to be shared")
    either.kill(rank)
    either.wait_gone(job)
    until(lambda: either.run("pgrep torch_shm").code == 1, "torch_shm_manager to end")
    assert not files()
