"""gpuleash beside each of Slurm's ways to track a job. It frees the GPU, and costs the job nothing."""

import pytest

from cluster.scenes import FOR_EVER, act, step, sweeps
from lab.waiting import until
from vm.machine import SETUPS

GPU_IS_FREE = "flock -xn /dev/nvidia0 true"
DEAD_RANK = act(
    "rank",
    "gpu(); _, queue = os.pipe()\n"
    "if os.fork() == 0:\n"
    "    while True: os.write(queue, bytes(1 << 16))\n"
    "ready(); os.kill(os.getpid(), signal.SIGKILL)",
)


def roots_pythons(node):
    """By pid, the cgroup and the oom_score_adj of each hook and watcher."""
    pids = node.run("pgrep -u root -f '/lib/[g]puleash/'", "root").out.split()
    return {pid: (node.read(f"/proc/{pid}/cgroup"), node.read(f"/proc/{pid}/oom_score_adj")) for pid in pids}


def assert_outside_every_job(found):
    assert found and not [pid for pid, (cgroup, _) in found.items() if "/job_" in cgroup]


@pytest.mark.parametrize("setup", SETUPS)
def test_the_next_step_and_the_next_job_find_the_gpu_free(site, setup):
    node = site(setup, "GraceSeconds=2")
    node.complete(f"srun hold first --workers 2; srun {GPU_IS_FREE} && hold second")
    node.complete(GPU_IS_FREE, "ben")
    node.ok("gpuleash doctor", "root")


def test_a_clean_up_is_not_in_the_jobs_cgroup(site):
    node = site("task/cgroup", FOR_EVER)
    node.submit(f"srun {act('leak', 'detach(); gpu(); ready(); write()')}; sleep 900")
    until(lambda: node.log("verdict") and sweeps(node), "the clean-up")
    assert "/job_" in node.read(f"/proc/{node.pid('leak')}/cgroup")
    assert_outside_every_job(roots_pythons(node))


def test_a_watcher_is_not_in_the_steps_cgroup_and_goes_with_the_step(site):
    node = site("proctrack/cgroup", "ReapAt=rank")
    job = node.submit(step(f"{DEAD_RANK}; await go"))
    node.pid("rank")
    node.wait_free(0)
    assert_outside_every_job(roots_pythons(node))
    node.write("go", "")
    node.wait_gone(job)
    until(lambda: not roots_pythons(node), "the watchers to go")


@pytest.mark.parametrize(
    ("settings", "options"), [("Mode=audit", "--gres=gpu:1"), ("ReapAt=rank", "")], ids=["an audit", "no GPU"]
)
def test_a_step_has_no_watcher_that_can_do_nothing(site, settings, options):
    node = site("task/cgroup", settings)
    node.submit(step("sleep 5; touch running; sleep 900"), options=options)
    node.wait_file("running")
    assert not roots_pythons(node)


def test_ranks_that_come_by_ssh_are_the_jobs_that_adopted_them(site):
    node = site("proctrack/cgroup", "ReapAt=rank MetricsFile=/run/leash.prom")
    node.write("dies", f"cd /home/lab; {DEAD_RANK}; sleep 900")
    node.submit("ssh node1 hold live --gpu 1 --attached & ssh node1 bash dies", options="--gres=gpu:2")
    node.pid("live"), node.pid("rank")
    node.wait_free(0)
    node.run("gpuleash health", "root")
    assert "\ngpuleash_unowned_holders 0\n" in node.read("/run/leash.prom")
    assert node.untouched("live")
