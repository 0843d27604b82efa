"""The main job: a rank with a DataLoader dies, and its workers keep its memory."""

import json

from gpu.hardware import LEAK_MIB, RELEASED_MIB, STAND_INS
from lab.waiting import until

MINORS = """python -c '
from gpuleash.node import gpu_order, nvml, slurmconf
minors = gpu_order.minors(slurmconf.site(slurmconf.locate(), "node1"), "node1", lambda: nvml.read_once(60), False)
print(list(minors or ()))'"""


def crash_and_cancel(gpu):
    """Returns the MiB that another user's job then finds in use."""
    cluster = gpu.node
    job = cluster.submit(f"srun sh -c '{gpu.trainer('rank')}; touch crashed; sleep 900'")
    cluster.kill(gpu.ready("rank")["pid"])
    cluster.wait_file("crashed")
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)
    return json.loads(cluster.ok(f"srun -Q --gres=gpu:{len(gpu.all)} {gpu.gauge}", "ben"))["used_mib"]


def test_without_gpuleash_the_next_job_finds_the_memory_taken(gpu_under_slurm, findings):
    used = crash_and_cancel(gpu_under_slurm(leash=False))
    findings["In use as the next job starts, without gpuleash"] = f"{used} MiB"
    assert used >= LEAK_MIB


def test_the_next_job_finds_the_memory_free_and_the_log_names_the_gpu(gpu_under_slurm, findings):
    gpu = gpu_under_slurm()
    used = crash_and_cancel(gpu)
    findings["In use as the next job starts, with gpuleash"] = f"{used} MiB"
    assert used <= RELEASED_MIB
    leaks = until(lambda: gpu.node.log("leak"), "the leak to be logged")
    findings["Its log"] = leaks
    assert {number for leak in leaks for number in leak["gpus"]} == {gpu.minor}
    assert gpu.node.state() in ("idle", "completing") and not gpu.node.log("drain")


def test_the_next_step_finds_the_memory_free(gpu_under_slurm):
    gpu = gpu_under_slurm()
    job = gpu.node.submit(f"srun {gpu.trainer('rank')}; srun {gpu.gauge} >next.json")
    gpu.node.kill(gpu.ready("rank")["pid"])
    gpu.node.wait_gone(job)
    assert json.loads(gpu.node.read("next.json"))["used_mib"] <= RELEASED_MIB


def test_an_idle_context_goes_before_the_grace_is_up_and_a_running_one_stays(gpu_under_slurm):
    """Both are on the first GPU. The grace is longer than the test will wait."""
    gpu = gpu_under_slurm("GraceSeconds=600")
    cluster = gpu.node
    cluster.submit(f"unset CUDA_VISIBLE_DEVICES; python context.py running {LEAK_MIB} 2>running.log", "ben", "")
    running = gpu.ready("running")["pid"]
    cluster.submit(f"setsid python context.py idle {LEAK_MIB} 2>idle.log & await idle.json")
    cluster.wait_dead(gpu.ready("idle")["pid"])
    assert cluster.alive(running)


def test_each_of_slurms_indexes_stands_for_the_gpu_that_cuda_counts_there(gpu_under_slurm, findings):
    gpu = gpu_under_slurm(leash=False)
    findings["The minors in CUDA's order"] = counted = [each["minor"] for each in gpu.all]
    found = json.loads(gpu.node.ok(MINORS))
    if STAND_INS:  # The doubles of CUDA and NVML need not agree on the order.
        assert sorted(found) == sorted(counted)
    else:
        assert found == (counted if len({each["name"] for each in gpu.all}) == 1 else [])
