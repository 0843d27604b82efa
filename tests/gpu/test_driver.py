"""What gpuleash takes for granted of NVIDIA's driver. The signs are read here from /proc, and not through gpuleash."""

import re
import shutil
import time

import pytest

from gpu.hardware import LEAK_MIB, STAND_INS
from lab.waiting import until

WATCH_SECONDS = 5


def open_devices(node, pid):
    return sorted(set(re.findall(r"/dev/(nvidia\S*)", node.ok(f"ls -l /proc/{pid}/fd"))))


def signs_of_a_context(node, pid):
    threads = [name for name in node.ok(f"cat /proc/{pid}/task/*/comm").splitlines() if name.startswith("cuda")]
    mapped = ["a nvidia-uvm mapping"] if "/dev/nvidia-uvm" in node.read(f"/proc/{pid}/maps") else []
    return sorted(threads) + mapped


def wake_ups_and_cpu_seconds(node, pid):
    statuses = node.ok(f"cat /proc/{pid}/task/*/status")
    times = node.ok(f"cut -d' ' -f1 /proc/{pid}/task/*/schedstat").split()
    wake_ups = re.findall(r"^voluntary_ctxt_switches:\s*(\d+)", statuses, re.MULTILINE)
    return sum(map(int, wake_ups)), sum(map(int, times)) / 1e9


def test_gpu_check_passes(gpu, findings):
    """Its output has the driver's version, the flags of a fork's fds and mappings, and whom NVML lists."""
    done = gpu.node.start("gpuleash gpu-check").wait(600)
    findings["gpuleash gpu-check"] = f"\n{done.out}\n"
    assert done.code == 0 and done.out.splitlines()[-1].startswith("passed"), done.out + done.err
    assert re.search(r"^ReapAt=rank +safe with this driver$", done.out, re.MULTILINE)
    assert re.search(r"^Closing in forks +works with this driver", done.out, re.MULTILINE)


@pytest.mark.parametrize("percent", [10, 50, 90])
def test_a_killed_context_gives_its_memory_back(gpu, idle, findings, percent):
    mib = idle["total_mib"] * percent // 100
    gpu.node.start(f"python context.py rank {mib} 2>rank.log")
    rank = gpu.ready("rank")["pid"]
    assert gpu.read()["used_mib"] >= mib
    findings[f"From SIGKILL to the release of {mib} MiB"] = f"{gpu.seconds_to_release(rank)} s"


def test_an_idle_context_uses_next_to_no_cpu(gpu, findings):
    gpu.node.start(f"python context.py rank {LEAK_MIB} 2>rank.log")
    rank = gpu.ready("rank")["pid"]
    before = wake_ups_and_cpu_seconds(gpu.node, rank)
    time.sleep(WATCH_SECONDS)
    after = wake_ups_and_cpu_seconds(gpu.node, rank)
    wake_ups, cpu = ((last - first) / WATCH_SECONDS for first, last in zip(before, after))
    findings["An idle context"] = f"{wake_ups:.1f} wake-ups a second, {cpu:.3%} of a core"
    assert cpu < 0.01


def test_a_dead_ranks_workers_pin_its_memory_and_show_no_context(gpu, findings):
    node = gpu.node
    node.start(gpu.trainer("rank"))
    rank = gpu.ready("rank")
    worker, pids = rank["workers"][0], {rank["pid"], *rank["workers"]}
    findings[f"A rank of PyTorch {rank['torch']} has open"] = open_devices(node, rank["pid"])
    findings["Its signs of a context"] = signs = signs_of_a_context(node, rank["pid"])
    assert signs
    assert not signs_of_a_context(node, worker)
    assert "nvidia-uvm" in open_devices(node, worker)

    node.kill(rank["pid"])
    node.wait_dead(rank["pid"])
    wchans = " ".join(f"/proc/{pid}/task/*/wchan" for pid in rank["workers"])
    until(lambda: "pipe_w" in node.run(f"cat {wchans}").out, "a worker to block on the pipe")
    after = gpu.read()
    findings[f"NVML's list once rank {rank['pid']} is dead, in a PID namespace"] = after["blamed"]
    assert after["used_mib"] >= LEAK_MIB
    assert not {pid for pid, _ in after["blamed"]} & set(rank["workers"])
    findings["From SIGKILL for its workers to the release"] = f"{gpu.seconds_to_release(*filter(node.alive, pids))} s"


@pytest.mark.skipif(STAND_INS or not shutil.which("nvidia-smi"), reason="it needs nvidia-smi")
def test_nvidia_smi_shows_no_context(gpu, findings):
    gpu.node.start(f"echo $$ >monitor.pid; exec {shutil.which('nvidia-smi')} -l 1 >monitor.out")
    monitor = gpu.node.pid("monitor")
    until(lambda: gpu.node.read("monitor.out").count("NVIDIA-SMI") > 1, "nvidia-smi to loop")
    findings["`nvidia-smi -l` has open"] = devices = open_devices(gpu.node, monitor)
    assert devices and "nvidia-uvm" not in devices
    assert not signs_of_a_context(gpu.node, monitor)


def test_forks_that_close_the_gpu_feed_their_rank_and_pin_nothing(gpu, findings):
    gpu.node.start(gpu.trainer("rank", "--close-gpu-in-forks"))
    rank = gpu.ready("rank")
    assert rank["intact"]
    assert STAND_INS or (rank["device"] == "cuda" and rank["pinned"])
    assert gpu.is_pinned()
    assert not any(open_devices(gpu.node, worker) for worker in rank["workers"])
    for worker in rank["workers"]:  # Stopped, they cannot free the memory by ending.
        gpu.node.kill(worker, "STOP")
    seconds = gpu.seconds_to_release(rank["pid"])
    assert all(map(gpu.node.alive, rank["workers"]))
    findings["With close_gpu_in_forks, from SIGKILL for the rank to the release"] = f"{seconds} s"
