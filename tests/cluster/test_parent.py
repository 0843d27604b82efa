"""ReapAt=parent: inside a job or a command that runs on, whatever loses its parent and pins a GPU goes."""

import shlex

import pytest

from cluster.scenes import FOR_EVER, act, lines_of_gpuleash, sweep_every_way
from lab.waiting import until

ENGINE = act("engine", "patient(); gpu(); ready(); write(unless='engine.signals'); write(1); done()")
LAUNCHER = f"echo $$ >launcher.pid; while :; do {act('rank', 'gpu(); ready(); idle()')}; done"


def under_a_parent(script):
    """A command whose own process, parent.pid, holds no GPU and waits for the script."""
    return f"bash -c {shlex.quote(f'echo $$ >parent.pid; bash -c {shlex.quote(script)} & wait')}"


WAYS = {
    "the site's setting": ("ReapAt=parent", "srun"),
    "the variable": ("", "GPULEASH=parent srun"),
    "the option": ("", "srun --gpuleash=parent"),
    "run": ("", "gpuleash run --reap-at parent --"),
}


@pytest.fixture(params=WAYS)
def start(request, boot):
    """Starts a script that then runs on, and returns the cluster."""
    settings, launch = WAYS[request.param]

    def start(script):
        cluster = boot(f"{FOR_EVER} {settings}")
        cluster.submit(f"{launch} bash -c {shlex.quote(f'{script}; await end')}", options="--gres=gpu:2")
        return cluster

    return start


def test_a_killed_servers_engine_is_asked_to_stop_and_a_run_with_a_parent_is_not(start):
    cluster = start(f"hold live --attached --gpu 1 --workers 2 & hold helper --gpu none; {under_a_parent(ENGINE)}")
    cluster.pid("engine"), cluster.pid("live")
    cluster.kill(cluster.pid("parent"))
    cluster.wait_free(0)
    assert cluster.exists("engine.done") and cluster.signals("engine") == ["TERM"]
    assert cluster.untouched("live") and cluster.untouched("helper")
    (line,) = until(lambda: lines_of_gpuleash(cluster.read("slurm-1.out")), "the user to be told")
    assert "whose parent had gone" in line and "GPU 0" in line


def test_a_launcher_with_no_gpu_goes_with_its_ranks(start):
    cluster = start(under_a_parent(LAUNCHER))
    cluster.pid("rank")
    cluster.kill(cluster.pid("parent"))
    cluster.wait_dead(cluster.pid("launcher"))
    cluster.wait_free(0)


def test_an_orphan_goes_once_it_pins_a_gpu_and_a_monitor_stays(start):
    monitor = act("monitor", "detach(); gpu(1, pins=False); ready(); idle()")
    late = act("late", "detach(); ready(); until('go'); gpu(); idle()")
    cluster = start(f"{monitor}; {late}")
    assert cluster.untouched("late")
    cluster.write("go", "")
    cluster.wait_dead(cluster.pid("late"))
    assert cluster.untouched("monitor")


def test_it_covers_a_batch_script_and_a_wish_to_keep_comes_first(boot):
    cluster = boot(f"{FOR_EVER} ReapAt=parent")
    cluster.submit("srun --gpuleash=job sh -c 'hold kept --gpu 1; await end' & await kept.pid; hold leak; await end")
    cluster.wait_dead(cluster.pid("leak"))
    sweep_every_way(cluster)
    assert cluster.untouched("kept")


def test_under_run_it_needs_no_slurm_and_the_commands_status_stays(node):
    script = "hold leak; until flock -xn /dev/nvidia0 true; do sleep 0.1; done; exit 7"
    assert node.run(f"gpuleash run --reap-at parent -- bash -c {shlex.quote(script)}").code == 7
