"""Each recipe of docs/users.md, as an ordinary user. No admin has installed anything."""

import json

import pytest

from lab.waiting import until
from real.ranks import SLOW, crash

CLOSING = "gpuleash run --close-gpu-in-forks --"
TORCHRUN = "torchrun --nproc-per-node 2 --rdzv-backend static --master-addr 127.0.0.1 --max-restarts 1"
NO_MEMORY = "GPU 0 is out of memory"

TAKE = "import stand_in; stand_in.open_gpu()"
KILLED_WITH_A_POOL = f"""{TAKE}
import concurrent.futures, multiprocessing, os
pool = concurrent.futures.ProcessPoolExecutor(3)
list(pool.map(abs, range(9)))
stand_in.publish("pool", " ".join(str(worker.pid) for worker in multiprocessing.active_children()))
os.kill(os.getpid(), 9)
"""


def train_through_a_crash(machine, command, again):
    """`again` is the name under which the second attempt's rank 0 says that it trains."""
    running = machine.start(command, GLOO_SOCKET_IFNAME="lo")
    crash(machine)
    until(lambda: machine.exists(f"{again}.pid") or NO_MEMORY in running.err, "the second attempt", SLOW)
    machine.write("last-epoch", "")
    return running.wait(SLOW)


def test_a_retry_loop_gets_the_gpu_again(machine):
    loop = "for try in 1 2 3; do gpuleash run -- python train.py && break; done"
    done = train_through_a_crash(machine, loop, "rank0")
    assert machine.exists("rank0.finished") and NO_MEMORY not in done.err, done.err
    assert "that python left behind (all GPUs open)" in done.err
    assert not machine.pinned()


def test_torchrun_restarts_a_rank_on_the_same_gpu(machine):
    done = train_through_a_crash(machine, f"{CLOSING} {TORCHRUN} train.py --ddp --same-gpu", "rank0-restart1")
    assert done.code == 0, done.err
    assert machine.exists("rank0-restart1.finished") and machine.exists("rank1-restart1.finished")


def test_torchrun_under_a_plain_run_restarts_onto_a_pinned_gpu(machine):
    done = train_through_a_crash(machine, f"gpuleash run -- {TORCHRUN} train.py --ddp --same-gpu", "rank0-restart1")
    assert done.code != 0 and NO_MEMORY in done.err


def test_a_dataloaders_workers_feed_their_rank_and_outlive_it_without_its_gpu(machine):
    machine.start(f"{CLOSING} sh -c 'python train.py; touch crashed; sleep 900'")
    until(lambda: machine.exists("rank0.pid"), "the rank to train", SLOW)
    assert machine.pinned()
    workers = crash(machine)
    machine.wait_file("crashed")
    assert not machine.pinned() and any(map(machine.alive, workers))


def in_new_kernels(machine, *cells, under=""):
    """Returns how each cell went. Each has a kernel of its own, as after a restart."""
    names = {f"CELL{number}": cell for number, cell in enumerate(cells)}
    done = machine.start(f"{under} python kernel.py " + " ".join(f'"${name}"' for name in names), **names).wait(SLOW)
    assert done.code == 0, done.err
    return done.out.split()


def test_a_killed_kernels_pool_does_not_pin_the_gpu_after_one_call(machine):
    first = f"from gpuleash import leash; leash.close_gpu_in_forks()\n{KILLED_WITH_A_POOL}"
    assert in_new_kernels(machine, first, TAKE) == ["died", "ok"]
    assert [machine.alive(pid) for pid in machine.read("pool").split()] == [True] * 3


def test_a_new_kernel_reaps_the_killed_kernels_pool(machine):
    reap = f"!gpuleash reap --orphans --gpu 0 >said 2>&1\n{TAKE}"
    outcomes = in_new_kernels(machine, KILLED_WITH_A_POOL, TAKE, reap)
    assert outcomes == ["died", "MemoryError", "ok"], machine.read("said")


@pytest.mark.parametrize("aim", ["--gpu", "--pid"])
def test_on_a_shared_machine_reap_frees_one_gpu_and_leaves_the_other_runs(machine, aim):
    machine.ok("RANK=1 nohup python train.py >nohup.out 2>&1 & python train.py >crashed.out 2>&1 &")
    machine.ok("hold theirs --gpu 2", "ben")
    workers = crash(machine)
    healthy = int(until(lambda: machine.read("rank1.pid"), "the other run to train", SLOW))
    assert "gpuleash reap --orphans" in machine.ok("gpuleash status")
    assert machine.pinned(0)
    for target in [0] if aim == "--gpu" else filter(machine.alive, workers):
        machine.run(f"gpuleash reap --orphans {aim} {target}")
    assert not machine.pinned(0)
    assert machine.alive(healthy) and machine.untouched("theirs")
    machine.write("last-epoch", "")
    machine.wait_file("rank1.finished")


BY_PARENT = "gpuleash run --reap-at parent --"


def test_under_reap_at_parent_a_new_kernel_gets_the_gpu_with_no_change_to_the_notebook(machine):
    assert in_new_kernels(machine, KILLED_WITH_A_POOL, TAKE, under=BY_PARENT) == ["died", "ok"]


def test_a_killed_server_takes_its_spawned_engine_along(machine):
    machine.start(f"{BY_PARENT} sh -c 'python server.py; await end'")
    until(lambda: machine.exists("engine.pid"), "the engine to start", SLOW)
    machine.kill(machine.pid("server"))
    machine.wait_free()


def test_a_torchrun_that_loses_its_parent_goes_with_its_ranks(machine):
    driver = f"echo \\$\\$ >driver.pid; {TORCHRUN} train.py --ddp; true"
    machine.start(f"""{BY_PARENT} sh -c 'sh -c "{driver}"; await end'""", GLOO_SOCKET_IFNAME="lo")
    until(lambda: machine.exists("rank0.pid") and machine.exists("rank1.pid"), "the ranks to train", SLOW)
    torchrun = int(machine.ok(f"pgrep -P {machine.pid('driver')}"))
    machine.kill(machine.pid("driver"))
    until(lambda: not machine.alive(torchrun), "torchrun to go")
    until(lambda: not (machine.pinned(0) or machine.pinned(1)), "its ranks to go")


def test_the_line_that_status_prints_ends_an_orphaned_torchrun(machine):
    machine.ok(f"{TORCHRUN} train.py --ddp &>/dev/null &", GLOO_SOCKET_IFNAME="lo")
    until(lambda: machine.exists("rank0.pid") and machine.exists("rank1.pid"), "the ranks to train", SLOW)
    assert machine.run("gpuleash reap --orphans --gpu 0").code == 1
    machine.ok(json.loads(machine.ok("gpuleash status --json"))["gpus"][0]["holders"][0]["reap"])
    assert machine.run("pgrep -f 'trai[n].py'").code == 1


def test_as_a_pods_entry_point_it_frees_a_crashed_trainers_gpu(machine):
    pod = "unshare --pid --fork --kill-child --mount-proc"
    machine.start(f"{pod} {BY_PARENT} sh -c 'python server.py --crashes; await end'", "root")
    until(lambda: machine.exists("engine.pid"), "the engine to start", SLOW)
    machine.wait_free()


def test_with_no_plugin_srun_of_run_leaves_the_gpu_free(plain):
    job = plain.submit("srun gpuleash run -- python train.py; srun flock -xn /dev/nvidia0 true")
    crash(plain)
    plain.wait_gone(job)
    assert plain.job_state(job) == "COMPLETED"


def test_with_no_plugin_submitit_leaves_the_gpu_free(plain):
    plain.wait_gone(int(plain.ok("python submit.py")))
    assert plain.exists("engine.pid") and plain.next_job_finds_gpus_free()


def test_three_lines_let_a_script_start_on_a_gpu_that_an_earlier_job_left_pinned(plain):
    plain.wait_gone(plain.submit("python server.py --crashes"))
    assert plain.pinned()
    lines = "leash.reap(); leash.tie_to_launcher(); leash.tie_workers()"
    plain.complete(f'python -c "from gpuleash import leash; {lines}; {TAKE}"')
