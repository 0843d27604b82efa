"""Nothing that gpuleash reports stands in the way of a signal, and it says "ended" only once that is true."""

from cluster.scenes import FOR_EVER, act, wait_sweeps
from lab.nvml import steer
from lab.waiting import until


def test_an_output_file_on_a_dead_filesystem_stops_no_signal(boot):
    cluster = boot("GraceSeconds=1", prepare=lambda node: node.ok("stall-fs", "root"))
    cluster.ok("mkdir -m 777 out")
    loop = "setsid -f sh -c 'while :; do hold worker --attached & sleep 0.3; kill $!; done' &>/dev/null"
    cluster.submit(f"hold leak --stubborn; {loop}; await go", options="--gres=gpu:1 -o out/file")
    cluster.pid("worker")
    cluster.ok("mount --bind /run/stall out; touch /run/stall.dead go", "root")
    cluster.wait_free()


def test_memory_that_is_slow_to_return_on_one_gpu_holds_up_no_signal_on_another(boot):
    cluster = boot("GraceSeconds=1", prepare=lambda node: steer(node, stuck0=4096))
    cluster.submit("hold first; srun --gpuleash=job hold second --gpu 1 --stubborn")
    cluster.pid("second")
    cluster.wait_free(1)
    steer(cluster, stuck0=0)
    wait_sweeps(cluster)
    assert {event["gpu"]: event["released"] for event in cluster.log("gpu")} == {0: True, 1: True}


def test_a_user_is_told_ended_only_once_the_process_has_gone(boot):
    cluster = boot(f"{FOR_EVER} Scope=all")
    server = act("server", "patient(); detach(); listen('socket'); ready(); asked(); until('go')")
    job = cluster.complete(server)
    until(lambda: cluster.log("signal"), "its SIGTERM")
    assert "ended" not in cluster.read(f"slurm-{job}.out")
    cluster.write("go", "")
    until(lambda: "gpuleash: ended 1 process" in cluster.read(f"slurm-{job}.out"), "the line")
