"""A job starts on a free GPU, whatever else runs on the node, and whatever the habits of its NVML."""

import json

import pytest

from cluster.scenes import FOR_EVER, act, lines_of_gpuleash, step, sweep_every_way, wait_sweeps, wait_verdict
from lab.node import MINORS, OWN_GPU
from lab.nvml import HABITS, steer
from lab.waiting import until

PROBE = f"{OWN_GPU}; flock -xn /dev/nvidia$minor true && echo free || echo pinned"
SECOND_GPU = MINORS[1]
HOST_PIDS = HABITS["a pod whose NVML gives host pids"]
IDLE_FORK = f"gpu({SECOND_GPU}); fork(); ready(); idle()"


def with_habits(boot, knobs, settings="GraceSeconds=1"):
    return boot(settings, prepare=lambda node: steer(node, **knobs))


def next_job(cluster, user="ben"):
    return cluster.start(step(PROBE, "-Q --gres=gpu:1"), user)


@pytest.mark.parametrize("habit", HABITS)
def test_a_sibling_spares_neither_a_rank_nor_a_fork(boot, habit):
    """NVML lists a dead pid on the sibling's GPU too."""
    cluster = with_habits(boot, HABITS[habit])
    cluster.submit("hold sibling --maker crashes; sleep 900")
    cluster.pid("sibling")
    cluster.complete(f"hold rank --gpu {SECOND_GPU}; {act('fork', IDLE_FORK)}")
    assert next_job(cluster).wait().out == "free"
    assert cluster.untouched("sibling")


@pytest.mark.parametrize("habit", ["a GB200", "MIG", "a pod whose NVML gives host pids"])
def test_nobody_waits_for_a_forgotten_monitor(boot, habit):
    cluster = with_habits(boot, HABITS[habit], FOR_EVER)
    cluster.submit("hold sibling --attached")
    cluster.pid("sibling")
    cluster.complete(act("monitor", "detach(); cuda_rank.open_all(); ready(); write()"))
    assert next_job(cluster).wait().out == "free"
    assert cluster.untouched("monitor")


def test_a_pid_that_has_been_reused_explains_nothing(boot):
    cluster = boot(FOR_EVER)
    cluster.ok("hold innocent --gpu none")
    steer(cluster, blames0=cluster.pid("innocent"))
    cluster.submit(act("fork", "gpu(); fork(); ready(); write(unless='go')"))
    assert until(lambda: cluster.log("verdict"), "a verdict")[0]["gpus"] == [0]


def test_a_gpu_whose_list_cannot_be_read_counts_as_pinned(boot):
    cluster = with_habits(boot, {"list_error0": 3})
    cluster.complete("hold leak --stubborn")
    assert not cluster.pinned() and cluster.log("leak")[0]["gpus"] == [0]


# Another user's job comes before any use


def watched_server(cluster):
    """Returns the finished job whose server is on GPU 0, and the job with no GPU that is connected to it."""
    first = cluster.submit(act("server", "detach(); gpu(); listen('7000'); ready(); idle()") + "; await watcher.pid")
    second = cluster.submit(act("watcher", "until('server.pid'); call('7000'); ready(); idle()"), options="")
    cluster.wait_gone(first)
    wait_sweeps(cluster)
    assert cluster.untouched("server")
    return first, second


@pytest.mark.parametrize("habit", ["MIG", "a pod whose NVML gives host pids", "mixed models"])
def test_a_server_in_use_goes_when_another_user_is_given_its_gpu_and_its_user_is_told_why(boot, habit):
    cluster = with_habits(boot, HABITS[habit])
    first, second = watched_server(cluster)
    assert next_job(cluster).wait().out == "free"
    for job in (first, second):
        assert f"Job {second} was using it, but Slurm has given" in cluster.read(f"slurm-{job}.out")
    assert "another user has been given its GPU" in cluster.ok(f"gpuleash report --job {first}", "root")
    assert cluster.untouched("watcher")


def test_a_job_waits_for_a_late_answer_on_whether_its_gpu_is_free(boot):
    cluster = boot("GraceSeconds=1", {"MessageTimeout": 2, "BatchStartTimeout": 4})
    watched_server(cluster)
    steer(cluster, hang=1)
    job = cluster.submit(PROBE, "ben")
    until(lambda: cluster.run("pgrep gpuleash-wait").code == 0, "the Prolog to leave the waiting to the step")
    assert cluster.untouched("server")
    steer(cluster, hang=0)
    cluster.wait_gone(job)
    assert cluster.read(f"slurm-{job}.out").split()[-1] == "free"


def test_a_daemons_trainer_is_not_blamed_for_the_other_users_own_memory(boot):
    """NVML's pids say nothing here. The trainer has ben's GPU open, and that is empty only until he begins."""
    cluster = with_habits(boot, HOST_PIDS)
    first = cluster.submit(act("daemon", "detach(); listen('socket'); ready(); idle()") + "; await trainer.pid")
    cluster.pid("daemon")
    order = f"start('trainer', 'gpu({SECOND_GPU}); ready(); idle()')"
    cluster.submit(act("asker", f"call('socket', {order!r})") + "; sleep 900")
    cluster.wait_gone(first)
    cluster.submit("hold bens --attached", "ben")
    cluster.pid("bens")
    sweep_every_way(cluster)
    assert cluster.untouched("trainer") and cluster.untouched("bens")


# A client in a container

BRIDGE = """ip link add outside type veth peer name inside netns {pid}
ip addr add 10.9.0.1/24 dev outside; ip link set outside up
nsenter -t {pid} -n sh -c 'ip addr add 10.9.0.2/24 dev inside; ip link set inside up'"""
# How the server listens, and how its client calls.
WAYS = {
    "a Unix socket": ("listen('socket')", "call('socket')"),
    "TCP over a bridge": (
        "door = socket.create_server(('', 7000)); threading.Thread(target=lambda: kept.append(door.accept())).start()",
        "peer = socket.create_connection(('10.9.0.1', 7000))",
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_client_with_a_network_namespace_of_its_own_counts(boot, way):
    cluster, (listens, calls) = boot("GraceSeconds=1"), WAYS[way]
    first = cluster.submit(act("server", f"detach(); gpu(); {listens}; ready(); idle()") + "; await called")
    cluster.pid("server")
    client = act("client", f"ready(); until('wired'); {calls}; open('called', 'w'); until('end')")
    second = cluster.submit(f"unshare -cn {client}", options="")
    cluster.ok(BRIDGE.format(pid=cluster.pid("client")) + "; touch wired", "root")
    cluster.wait_gone(first)
    sweep_every_way(cluster)
    assert cluster.untouched("server")
    cluster.write("end", "")
    cluster.wait_gone(second)
    assert not cluster.pinned()


# A GPU is free when its holder has finished exiting

SLOW = act("rank", "gpu(); slow_to_exit(); ready(); idle()")


def with_slow_exits(boot, knobs=None):
    cluster = with_habits(boot, knobs or {}, FOR_EVER)
    cluster.ok("stall-fs; touch /run/stall.hold", "root")
    return cluster


def holders(cluster):
    return json.loads(cluster.ok("gpuleash status --json", "root"))["gpus"][0]["holders"]


def let_it_exit(cluster):
    until(lambda: "exiting" in "".join(row["why"] for row in holders(cluster)), "status to name it")
    assert [row["pid"] for row in holders(cluster)] == [cluster.pid("rank")] and cluster.pinned()
    cluster.ok("rm /run/stall.hold", "root")


@pytest.mark.parametrize("knobs", [{}, HOST_PIDS, {"error": 9}], ids=["listed", "host pids", "no NVML"])
def test_the_next_job_waits_for_a_cancelled_rank_that_is_slow_to_exit(boot, knobs):
    cluster = with_slow_exits(boot, knobs)
    job = cluster.submit(f"{SLOW}; true")
    cluster.pid("rank")
    cluster.ok(f"scancel {job}")
    following = next_job(cluster)
    let_it_exit(cluster)
    assert following.wait().out == "free"
    assert not cluster.log("signal")


def test_the_next_step_waits_for_a_server_that_its_own_step_has_killed(boot):
    cluster = with_slow_exits(boot)
    exits = "until [ ! -e /proc/$!/fd/0 ] && ! ls /proc/$!/task/*/fd/0; do sleep 0.05; done"
    job = cluster.submit(step(f"{SLOW} >/dev/null 2>&1 & await rank.pid; kill $!; {exits} 2>&-") + f"; {step(PROBE)}")
    until(lambda: "waiting for 1 process" in cluster.read(f"slurm-{job}.out"), "the next step to wait")
    let_it_exit(cluster)
    cluster.wait_gone(job)
    said = cluster.read(f"slurm-{job}.out")
    assert said.split()[-1] == "free" and len(lines_of_gpuleash(said)) == 1
    assert not cluster.log("leak")


def test_a_job_waits_for_an_ssh_rank_that_is_slow_to_exit(boot):
    cluster = with_slow_exits(boot)
    cluster.start(SLOW)
    cluster.kill(cluster.pid("rank"))
    until(lambda: "exiting" in holders(cluster)[0]["why"], "it to begin its exit")
    following = next_job(cluster)
    until(lambda: cluster.run("pgrep -f 'prolog[.]py'", "root").code == 0, "the Prolog to wait")
    let_it_exit(cluster)
    assert following.wait().out == "free"


# Scope=gpu


def test_the_user_is_told_before_a_run_that_opened_its_gpu_late_is_ended(boot):
    cluster = boot(FOR_EVER)
    late = "patient(); fork(); ready(); until('go'); gpu(); asked(); note('saw', open('slurm-1.out').read()); done()"
    cluster.complete(act("run", late))
    cluster.write("go", "")
    wait_verdict(cluster, "run")
    cluster.configure("GraceSeconds=5")
    cluster.wait_file("run.done")
    assert "gpuleash: ending 1 process that job 1 left behind" in cluster.read("run.saw")
