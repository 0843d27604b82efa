"""Programs that know nothing of gpuleash, and lose a process inside a step that goes on."""

import pytest

from lab.waiting import until
from real.ranks import SLOW, crash

TORCHRUN = "torchrun --nproc-per-node 2 --rdzv-backend static --master-addr 127.0.0.1 --max-restarts 1"
EITHER_WAY = pytest.mark.parametrize("asks", [True, False], ids=["rank", "default"])


def train_through_a_crash(cluster, script, asks, again):
    """`again` is the name under which the second attempt's rank 0 says that it trains."""
    job = cluster.submit(script, options="--gres=gpu:2" + " --gpuleash=rank" * asks, GLOO_SOCKET_IFNAME="lo")
    crash(cluster)

    def output():
        return cluster.read(f"slurm-{job}.out")

    until(lambda: cluster.exists(f"{again}.pid") or "out of memory" in output(), "the second attempt", SLOW)
    cluster.write("last-epoch", "")
    cluster.wait_gone(job)
    assert cluster.job_state(job) == ("COMPLETED" if asks else "FAILED"), output()
    assert cluster.exists(f"{again}.finished") == ("that a dead rank" in output()) == asks
    assert ("GPU 0 is out of memory" in output()) != asks
    assert cluster.next_job_finds_gpus_free()


@EITHER_WAY
def test_a_rank_that_torchrun_restarts_gets_the_same_gpu(leashed, asks):
    train_through_a_crash(leashed, f"srun {TORCHRUN} train.py --ddp --same-gpu", asks, "rank0-restart1")


@EITHER_WAY
def test_the_next_try_of_a_shells_loop_gets_the_same_gpu(leashed, asks):
    train_through_a_crash(leashed, "for try in 1 2; do python train.py && exit; done; exit 1", asks, "rank0")


TAKE = "import stand_in; stand_in.open_gpu()"
POOL = f"""{TAKE}
import concurrent.futures, os
pool = concurrent.futures.ProcessPoolExecutor(3)
list(pool.map(abs, range(9)))
os.kill(os.getpid(), 9)
"""


def test_a_new_kernel_gets_the_gpu_once_a_cell_has_reaped_the_dead_kernels_pool(leashed):
    cells = {"POOL": POOL, "TAKE": TAKE, "REAP": f"!gpuleash reap --orphans >said 2>&1\n{TAKE}"}
    script = 'srun --gres=gpu:1 python kernel.py "$POOL" "$TAKE" "$REAP"'
    done = leashed.start(script, **cells).wait(SLOW)
    assert done.out.split() == ["died", "MemoryError", "ok"], leashed.read("said") + done.err
