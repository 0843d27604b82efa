"""Nodes that are pods, containers or guests, jobs in containers, and other devices."""

import json

import pytest

from lab.files import program_text
from lab.nvml import steer
from lab.waiting import until

SOON = 20  # Seconds.
SUBREAPER = "setsid -f tini -s -- slurmd -D >/dev/null 2>&1"


def freed_for_the_next_step(cluster, leak, device="nvidia0"):
    job = cluster.allocate()
    cluster.ok(f"srun --jobid {job} {leak}")
    cluster.pid("leak")
    return cluster.run(f"srun --jobid {job} flock -xn /dev/{device} true").code == 0


def status(cluster):
    return json.loads(cluster.ok("gpuleash status --json", "root"))


def forget(cluster, user):
    cluster.ok(f"sed -i '/^{user}:/d' /etc/passwd /etc/group; ! id {user}", "root")


def test_under_a_subreaper_leaks_go_with_or_without_a_mark_and_live_orphans_stay(boot):
    cluster = boot(slurmd=SUBREAPER)
    cluster.submit("hold live --gpu 3; hold live-bare --gpu 3 --mark -1; await end", options="")
    cluster.pid("live-bare")
    assert cluster.status(cluster.pid("live"), "PPid") != "1"
    cluster.complete("srun hold step; srun flock -xn /dev/nvidia0 true || exit; hold bare --gpu 1 --mark -1")
    assert not cluster.pinned(1)
    assert cluster.untouched("live") and cluster.untouched("live-bare")


def test_under_a_subreaper_a_dead_ranks_workers_and_a_users_orphans_go(boot):
    cluster = boot("ReapAt=rank GraceSeconds=1", slurmd=SUBREAPER)
    rank = "hold rank --attached --context thread --workers 2"
    job = cluster.submit(f"{rank}; await go; hold engine; gpuleash reap --orphans; flock -xn /dev/nvidia0 true")
    cluster.kill(cluster.pid("rank"))
    until(lambda: not cluster.pinned(), "the workers to go", SOON)
    cluster.write("go", "")
    cluster.wait_gone(job)
    assert cluster.job_state(job) == "COMPLETED"


@pytest.mark.parametrize(
    "text", ["0.00 0.00 0.00 1/30 500100\n", "0.00 0.00 0.00 0/0 0\n", "0.00 0.00 0.00 1/9 7\n", ""]
)
def test_a_loadavg_that_is_not_the_kernels_hides_no_leak(boot, text):
    def lxcfs(node):
        node.write("/run/loadavg", text)
        node.ok("mount --bind /run/loadavg /proc/loadavg", "root")

    assert freed_for_the_next_step(boot(prepare=lxcfs), "hold leak")


def test_a_user_whom_root_cannot_look_up_is_cleaned_and_named_as_slurm_names_them(boot):
    cluster = boot("GraceSeconds=1 ExemptUsers=@ben,gone")
    job = cluster.submit("hold leak; await end")
    cluster.pid("leak")
    forget(cluster, "ana")
    assert status(cluster)["gpus"][0]["holders"][0]["user"] == "ana"
    cluster.write("end", "")
    cluster.wait_gone(job)
    assert not cluster.pinned()
    told = json.loads(cluster.ok(f"gpuleash report --json --user ana --job {job}", "root"))
    assert [row["user"] for row in told["by_user"]] == [process["user"] for process in told["processes"]] == ["ana"]


@pytest.mark.parametrize("entry", ["ana", "@ana"])
def test_an_exempt_user_whom_root_cannot_look_up_stays_exempt(boot, entry):
    cluster = boot(f"GraceSeconds=1 ExemptUsers={entry}")
    job = cluster.submit("hold server; await end")
    cluster.pid("server")
    forget(cluster, "ana")
    cluster.write("end", "")
    cluster.wait_gone(job)
    cluster.run("gpuleash health", "root")
    assert cluster.untouched("server")


CONTAIN = program_text(__file__, "odd_nodes_contain.sh")


@pytest.mark.parametrize("shape", ["", "--mapped"])
def test_a_holder_whose_container_was_removed_goes_with_its_step(cluster, shape):
    cluster.write("contain", CONTAIN, 0o755)
    assert freed_for_the_next_step(cluster, f"./contain /dev/nvidia0 {shape}")


def test_another_device_of_a_removed_container_is_no_gpu(cluster):
    cluster.write("contain", CONTAIN, 0o755)
    freed_for_the_next_step(cluster, "./contain /dev/zero")
    assert cluster.untouched("leak")


def test_a_holder_in_a_pid_namespace_of_its_own_goes_with_its_step(cluster):
    leak = "setsid -f unshare -Urpf hold leak --attached --stubborn >/dev/null 2>&1; await leak.pid"
    assert freed_for_the_next_step(cluster, f"sh -c '{leak}'")


@pytest.fixture
def rootless(boot):
    """A cluster, and what runs a command as uid 1000 of a user namespace, which is one of ana's subuids."""
    cluster = boot("GraceSeconds=1")
    for name in ("subuid", "subgid"):
        cluster.write(f"/etc/{name}", "ana:200000:65536\n")
    return cluster, "unshare --map-auto --map-root-user --setuid 1000 --setgid 1000"


def test_a_rootless_containers_holder_goes_with_its_step_and_counts_as_its_users(rootless):
    cluster, contain = rootless
    assert freed_for_the_next_step(cluster, f"{contain} hold leak")
    assert until(lambda: cluster.log("leak"), "the log")[0]["user"] == "ana"


def test_a_rootless_containers_holder_stays_while_its_job_runs_and_no_longer(rootless):
    cluster, contain = rootless
    job = cluster.submit(f"{contain} hold live; await end")
    assert int(cluster.status(cluster.pid("live"), "Uid").split()[0]) >= 200000
    cluster.run_empty_job("ana")
    cluster.ok("gpuleash health", "root")
    assert cluster.untouched("live")
    cluster.write("end", "")
    cluster.wait_gone(job)
    assert not cluster.pinned()


def test_what_roots_container_daemon_runs_is_spared_and_shown(boot):
    cluster = boot("GraceSeconds=1 Unowned=reap MetricsFile=/var/log/gpuleash.prom")
    job = cluster.submit("touch began; await end")
    cluster.wait_file("began")
    cluster.ok("setsid -f unshare --pid --mount --fork hold boxed --attached", "root", SLURM_JOB_ID=job)
    cluster.ok("hold persistenced --bare --gpu 1", "root")
    cluster.pid("boxed")
    cluster.write("end", "")
    cluster.wait_gone(job)
    cluster.ok("gpuleash health", "root")
    (row,) = status(cluster)["gpus"][0]["holders"]
    assert cluster.pinned() and not cluster.log("signal") and row["verdict"] == "report"
    assert row["pid"] in [verdict["pid"] for verdict in cluster.log("verdict")]
    assert "gpuleash_unowned_holders 1" in cluster.read("/var/log/gpuleash.prom").splitlines()


def add_devices(node):
    node.ok(
        """cd /dev; mkdir -p dri/by-path accel vfio
        for name in dxg dri/renderD128 accel/accel0 vfio/7; do mknod -m 666 $name c 1 5; done
        ln -s ../renderD128 dri/by-path/pci-render""",
        "root",
    )


@pytest.mark.parametrize(
    ("devices", "device", "shape"),
    [
        ("", "dxg", "--mapped"),
        ("Devices=/dev/none*,/dev/dri/by-path/*-render", "dri/renderD128", ""),
        ("NodeName=node1 Devices=/dev/vfio/[0-9]*", "vfio/7", "--mapped"),
    ],
)
def test_another_kind_of_device_is_freed_for_the_next_step(boot, devices, device, shape):
    cluster = boot(f"GraceSeconds=1\n{devices}", prepare=add_devices)
    assert freed_for_the_next_step(cluster, f"hold leak --gpu {device} {shape}", device)


def test_a_device_that_is_not_named_is_no_gpu_though_it_has_the_same_number(boot):
    cluster = boot("GraceSeconds=1 Devices=/dev/accel/*", prepare=add_devices)
    assert freed_for_the_next_step(
        cluster, "sh -c 'hold other --gpu zero,dri/renderD128; hold leak --gpu accel/accel0'", "accel/accel0"
    )
    assert cluster.untouched("other")


def test_a_named_device_is_freed_for_the_next_job_and_shown_while_it_is_held(boot):
    cluster = boot("GraceSeconds=2 Devices=/dev/accel/*", prepare=add_devices)
    job = cluster.submit("hold leak --gpu accel/accel0 --works 900 --stubborn; await end")
    assert [cluster.pid("leak")] == [row["pid"] for row in status(cluster)["other_holders"]]
    cluster.write("end", "")
    cluster.wait_gone(job)
    assert not cluster.alive(cluster.pid("leak"))


def join_many_groups(node):
    groups = "".join(f"ad{number}:x:{2_000_000_000 + number}:ana\n" for number in range(3000))
    node.write("/etc/group", node.read("/etc/group") + groups)


def test_a_user_in_thousands_of_groups_is_cleaned_at_every_moment(boot):
    cluster = boot("GraceSeconds=1 ReapAt=rank", prepare=join_many_groups)
    steps = "srun hold step --gpu 1; srun flock -xn /dev/nvidia1 true || exit"
    rank = "hold rank --attached --context thread --workers 2"
    cluster.submit(f"{steps}; hold bare --gpu 2 --mark -1; hold job --gpu 3; {rank}; await end")
    assert len(cluster.status(cluster.pid("rank"), "Groups").split()) > 3000
    cluster.kill(cluster.pid("rank"))
    until(lambda: not cluster.pinned(), "the workers to go", SOON)
    cluster.write("end", "")
    assert cluster.next_job_finds_gpus_free()


def test_the_last_of_thousands_of_groups_exempts(boot):
    cluster = boot("GraceSeconds=1 ExemptUsers=@2000002999", prepare=join_many_groups)
    cluster.complete("hold server")
    assert cluster.untouched("server")


def test_a_job_id_behind_a_large_environment_is_found(cluster):
    padding = " ".join(f"PAD{number}=$pad" for number in range(10))
    cluster.complete(
        f"pad=$(printf %0100000d); env -i {padding} PATH=$PATH SLURM_JOB_ID=$SLURM_JOB_ID hold leak --mark -1"
    )
    assert not cluster.pinned()


def test_odd_job_ids_in_others_environments_void_no_question_to_the_controller(cluster):
    odd = [2**26, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1, 2**64, "9" * 5000, 0, -1, "1,2", "1_2", "--help", "\u0663"]
    for number, job in enumerate(odd):
        cluster.ok(f"hold odd{number} --gpu 1", "ben", SLURM_JOB_ID=job)
    cluster.ok("hold leak", SLURM_JOB_ID=777)
    cluster.run("gpuleash reap", "root")
    assert not cluster.pinned(0)


def test_a_requeued_job_whose_epilog_never_ran_loses_its_first_runs_leak_and_keeps_its_second_run(boot):
    cluster = boot("GraceSeconds=1", {"Epilog": None})
    job = cluster.submit("run=${SLURM_RESTART_COUNT:-0}; hold run$run --gpu $run; await end")
    cluster.pid("run0")
    cluster.ok(f"scontrol requeue {job}", "root")
    cluster.pid("run1")
    cluster.run("gpuleash health", "root")
    assert cluster.untouched("run1")
    assert not cluster.pinned(0)


def test_a_requeued_job_whose_epilog_never_ran_loses_its_leak_while_it_waits(boot):
    cluster = boot("GraceSeconds=1", {"Epilog": None})
    job = cluster.submit("hold leak; await end")
    cluster.pid("leak")
    cluster.ok(f"scontrol requeuehold {job}", "root")
    until(lambda: cluster.job_state(job) == "PENDING", "the job to wait again")
    cluster.complete("flock -xn /dev/nvidia0 touch free", "ben")
    assert cluster.exists("free")


@pytest.mark.parametrize("driver", ["host-pids", "no-sizes"])
def test_nvmls_view_from_a_container_neither_calls_a_live_job_dead_nor_its_memory_unreleased(boot, driver):
    cluster = boot(prepare=lambda node: steer(node, sizeless=int("no-sizes" in driver)))
    cluster.submit("hold live --attached", "ben", "")
    live = cluster.pid("live")
    steer(cluster, blames0=3_000_000 if "host" in driver else live)
    assert "is dead" not in cluster.ok("gpuleash status", "root")
    cluster.complete("hold leak")
    assert not cluster.alive(cluster.pid("leak")) and cluster.untouched("live")
    assert [event["released"] for event in cluster.log("gpu") if event["released"] is False] == []
    assert cluster.reason() == "none"


def test_a_host_pid_is_not_called_dead_beside_a_live_jobs_daemon(boot):
    cluster = boot(prepare=lambda node: steer(node, blames0=3_000_000))
    cluster.submit("hold server --context thread; await end")
    cluster.pid("server")
    assert "is dead" not in cluster.ok("gpuleash status", "root")


MPS_CONTROL = """#!/bin/bash
read -r command server client
case $command in
    get_server_list) echo 77 ;;
    get_client_list) cat {home}/saver.pid; echo; cat {home}/stubborn.pid ;;
    terminate_client) echo $client $(cat {home}/stubborn.signals; kill -0 $client && echo alive) >>/run/cut; echo 0 ;;
esac
"""


def test_an_mps_client_saves_before_its_gpu_work_is_cut_off_and_is_cut_off_before_sigkill(boot):
    cluster = boot("GraceSeconds=4")
    cluster.ok("mount -t tmpfs -o mode=755 lab /usr/local/sbin", "root")
    cluster.write("/usr/local/sbin/nvidia-cuda-mps-control", MPS_CONTROL.format(home=cluster.home), 0o755)
    cluster.ok("hold daemon --gpu none --comm nvidia-cuda-mps", "root")
    cluster.complete("hold saver --saves 0.5; hold stubborn --stubborn")
    assert cluster.exists("saver.saved") and not cluster.pinned()
    assert cluster.read("/run/cut").split() == [str(cluster.pid("stubborn")), "TERM", "alive"]


def test_one_file_gives_each_node_its_mode_its_log_and_its_metrics(boot):
    files = "LogFile=/var/log/%n.jsonl MetricsFile=/var/log/%n.prom"
    cluster = boot(f"NodeName=node[2-4],other Mode=audit\nGraceSeconds=1 Mode=enforce {files}", nodes=2)
    cluster.complete("srun sh -c 'hold $SLURMD_NODENAME'", options="-N 2 --gres=gpu:1")
    assert [node.pinned() for node in cluster.nodes] == [False, True]
    for node, mode in zip(cluster.nodes, ("enforce", "audit")):
        assert node.exists(f"/var/log/{node.name}.jsonl") and node.exists(f"/var/log/{node.name}.prom")
        assert json.loads(node.ok("gpuleash status --json", "root"))["mode"] == mode
        assert json.loads(node.ok("gpuleash report --json", "root"))["total"]["leaks"] == 1


def test_a_nodes_name_is_slurms_and_not_its_hostname(boot):
    """A pod's hostname is seldom its node's name."""
    settings = "GraceSeconds=1 LogFile=/var/log/%n.jsonl\nNodeName=node2 Mode=audit"
    cluster = boot(settings, nodes=2, slurmd="name=$(hostname); [ $name = node1 ] || hostname pod-7; slurmd -N $name")
    pod = cluster.nodes[1]
    cluster.complete("srun hold leak", options="-w node2 --gres=gpu:1")
    pod.run("gpuleash health; gpuleash reap", "root")
    assert pod.untouched("leak")
    assert [path.name for path in pod.path("/var/log").glob("*.jsonl")] == ["node2.jsonl"]
