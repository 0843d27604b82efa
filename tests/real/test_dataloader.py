"""A rank's forked workers inherit its GPU and its sockets, and hang on a full pipe once it is dead."""

from lab.waiting import until
from real.ranks import crash

TORCHRUN = "torchrun --nproc-per-node 2 --rdzv-backend static --master-addr 127.0.0.1"


def crash_and_cancel(cluster):
    job = cluster.submit("srun sh -c 'exec >train.log 2>&1; python train.py; touch crashed; sleep 900'")
    crash(cluster)
    cluster.wait_file("crashed")
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)


def test_without_gpuleash_workers_outlive_their_cancelled_job(plain):
    crash_and_cancel(plain)
    assert not plain.next_job_finds_gpus_free()


def test_workers_end_with_their_cancelled_job(leashed):
    crash_and_cancel(leashed)
    assert leashed.next_job_finds_gpus_free()


def test_a_healthy_job_is_cancelled_without_gpuleash_signalling_anything(leashed):
    client = leashed.start("srun -J trainer --gres=gpu:1 python train.py")
    leashed.pid("rank0")
    leashed.ok("scancel -n trainer")
    assert client.wait().code == 143
    assert leashed.next_job_finds_gpus_free()
    assert not leashed.log("signal")


def retry_after_a_crash(cluster):
    job = cluster.submit("srun sh -c 'exec python train.py >first.log 2>&1'; touch last-epoch; srun python train.py")
    crash(cluster)
    cluster.wait_gone(job)
    return cluster.read(f"slurm-{job}.out")


def test_without_gpuleash_the_next_step_runs_out_of_memory(plain):
    assert "GPU 0 is out of memory" in retry_after_a_crash(plain)


def test_the_step_after_a_crash_trains_and_the_user_is_told(leashed):
    output = retry_after_a_crash(leashed)
    assert leashed.exists("rank0.finished"), output
    assert "that step 1.0 left behind (GPU 0)" in output


def test_workers_that_hold_the_output_do_not_keep_the_step_open(leashed):
    client = leashed.start("srun --gres=gpu:1 python train.py --workers 8")
    workers = crash(leashed)
    assert client.wait().code == 137
    assert leashed.next_job_finds_gpus_free()
    assert not any(map(leashed.alive, workers))


def crash_one_of_two_ranks(cluster):
    client = cluster.start("srun -n 2 --gres=gpu:2 python train.py --ddp", GLOO_SOCKET_IFNAME="lo")
    other = cluster.pid("rank1")
    return client, other, crash(cluster)


def test_without_gpuleash_one_rank_hangs_until_the_others_workers_are_killed(plain):
    _, other, workers = crash_one_of_two_ranks(plain)

    def all_have_given_up():
        """A worker notices that its rank is gone at its next wake-up. It exits, unless it has a batch to deliver."""
        return all(not plain.alive(pid) or "futex" in plain.read(f"/proc/{pid}/wchan") for pid in workers)

    until(all_have_given_up, "the workers to give up")
    assert plain.alive(other) and plain.pinned(0)
    plain.ok(f"kill -KILL {' '.join(filter(plain.alive, workers))}")
    plain.wait_dead(other)


def test_one_rank_does_not_hang_on_the_others_workers(leashed):
    client, other, _ = crash_one_of_two_ranks(leashed)
    assert client.wait().code != 0
    assert not leashed.alive(other)
    assert "that task 0 on node1 of step 1.0 left behind when it failed (GPU 0)" in client.err
    assert leashed.next_job_finds_gpus_free()


def test_torchrun_restarts_its_ranks_and_finishes(either):
    """The restarted ranks take other GPUs: hooks do not act inside a step, so the first attempt may keep its own."""
    job = either.submit(f"srun {TORCHRUN} --max-restarts 1 train.py --ddp", GLOO_SOCKET_IFNAME="lo")
    either.pid("rank1")
    crash(either)
    either.pid("rank0-restart1")
    either.write("last-epoch", "")
    either.wait_file("rank0-restart1.finished")
    either.wait_file("rank1-restart1.finished")
    if either.prefix:
        either.wait_gone(job)
        assert either.job_state(job) == "COMPLETED"
        assert either.next_job_finds_gpus_free()


def kill_torchrun(cluster):
    """Its ranks are in sessions of their own, and go on training."""
    job = cluster.submit(f"srun sh -c 'exec {TORCHRUN} train.py --ddp >train.log 2>&1'", GLOO_SOCKET_IFNAME="lo")
    cluster.pid("rank1")
    cluster.kill(cluster.status(cluster.pid("rank0"), "PPid"))
    cluster.wait_gone(job)


def test_without_gpuleash_ranks_outlive_torchrun_and_their_job(plain):
    kill_torchrun(plain)
    assert not plain.next_job_finds_gpus_free()


def test_ranks_that_outlive_torchrun_end_with_their_job(leashed):
    kill_torchrun(leashed)
    assert leashed.next_job_finds_gpus_free()
