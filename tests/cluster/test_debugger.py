"""A process whose threads are all zombies is dead, although only its debugger can reap them."""

import pytest

from cluster.scenes import act, step, sweep_every_way

THREADS = "[threading.Thread(target=idle).start() for _ in range({})]"
NO_THREAD = "cuda_rank.take_memory(cuda_rank.open_device('nvidia0'))"
ATTACH = """
import ctypes
for thread in os.listdir('/proc/{}/task'):
    assert ctypes.CDLL(None).ptrace(16, int(thread), None, None) == 0  # PTRACE_ATTACH
ready()
idle()
"""


def debug(cluster, launch, threads):
    take_gpu = f"gpu(); {THREADS.format(threads - 1)}" if threads else NO_THREAD
    trainer = act("trainer", f"detach(); {take_gpu}; ready(); idle()")
    job = cluster.submit(launch(f"{trainer}; await go"))
    cluster.start(act("debugger", ATTACH.format(cluster.pid("trainer"))), "root")
    cluster.pid("debugger")
    cluster.write("go", "")
    return job


@pytest.mark.parametrize(("threads", "kill_wait"), [(3, 1), (0, 3000)], ids=["no drain", "no wait"])
def test_its_zombies_neither_drain_the_node_nor_hold_it(boot, threads, kill_wait):
    cluster = boot(f"GraceSeconds=1 KillWaitSeconds={kill_wait}")
    cluster.wait_gone(debug(cluster, str, threads))
    sweep_every_way(cluster)
    pid = cluster.pid("trainer")
    assert (cluster.status(pid, "State")[0], cluster.status(pid, "Threads")) == ("Z", str(threads + 1))
    assert cluster.next_job_finds_gpus_free()
    assert cluster.log("survivor") == cluster.log("drain") == []
    assert [leak["outcome"] for leak in cluster.log("leak")] == ["ended"]
    assert cluster.untouched("debugger")


def test_the_next_step_does_not_wait_for_its_zombies(boot):
    cluster = boot("GraceSeconds=1 KillWaitSeconds=3000")
    job = debug(cluster, lambda script: f"{step(script)}; srun flock -xn /dev/nvidia0 true", 3)
    cluster.wait_gone(job)
    assert cluster.job_state(job) == "COMPLETED"
    assert cluster.log("survivor") == []
