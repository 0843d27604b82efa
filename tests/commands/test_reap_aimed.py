"""`gpuleash reap --orphans`, aimed at one GPU, one process or one job, and the lines that `status` gives for it."""

import json

import pytest

from cluster.scenes import act, wait_sweeps
from lab.node import MINORS
from lab.nvml import steer
from lab.waiting import until

REAP = "gpuleash reap --orphans"
CRASHED = "hold rank --attached --gpu 0 --workers 3 & await rank.pid; kill -KILL $!; wait"
NOHUP = "nohup hold nohup --gpu 1 --workers 2"
CONTAINER = "unshare --pid --fork --kill-child --mount-proc"
AS_ANA = "setpriv --reuid ana --regid ana --clear-groups"


@pytest.fixture
def two_runs(node):
    """Ana's run on GPU 0 has crashed, and her run on GPU 1 is only detached. Both have every GPU open."""
    node.configure("GraceSeconds=1")
    node.ok(f"{NOHUP}; {CRASHED}")
    until(lambda: "--gpu" in holders(node)[0][0]["reap"], "the workers to block")
    return node


def holders(node, user="ana"):
    return [gpu["holders"] for gpu in json.loads(node.ok("gpuleash status --json", user))["gpus"]]


@pytest.mark.parametrize("user", ["ana", "root"])
def test_the_line_that_status_gives_frees_that_gpu_and_no_other(two_runs, user):
    (crashed,), detached, *_ = holders(two_runs, user)
    assert "crashed" in crashed["why"] and not any("crashed" in row["why"] for row in detached)
    assert crashed["reap"] == f"{REAP} --gpu 0"
    shown = two_runs.ok("gpuleash status", user)
    assert crashed["reap"] in shown and "hold rank --attached" in shown
    two_runs.ok(crashed["reap"], user)
    assert not two_runs.pinned(0) and two_runs.untouched("nohup")


def test_of_a_holder_that_it_leaves_it_says_why_and_what_would_end_it(two_runs):
    done = two_runs.run(f"{REAP} --gpu {MINORS.index(1)}")
    assert done.code == 1 and "it ignores SIGHUP" in done.out and "job" not in done.out
    command = f"{REAP} --pid {two_runs.pid('nohup')}"
    assert f": {command}\n" in f"{done.out}\n"
    two_runs.ok(command)
    assert not two_runs.pinned(1)


def test_a_pid_takes_its_whole_tree_and_nothing_else(two_runs):
    two_runs.ok("setsid -f sh -c 'echo $$ >loop.pid; while :; do hold try --attached --gpu 2; done' &>/dev/null")
    two_runs.pid("try")
    two_runs.ok(f"{REAP} --pid {two_runs.pid('loop')}")
    assert not two_runs.alive(two_runs.pid("loop")) and not two_runs.pinned(2)
    assert two_runs.pinned(0) and two_runs.untouched("nohup")


def test_bad_aim_is_refused_with_its_cause_and_ends_nothing(two_runs):
    two_runs.start("hold child --attached --gpu 2; true")
    two_runs.ok("hold bens --gpu 3", "ben")
    for options, code, cause in [
        ("--orphans --gpu 8", 2, "no GPU 8"),
        ("--orphans --gpu 0,1", 2, "not one whole number"),
        ("--gpu 0", 2, "need --orphans"),
        ("--orphans --pid 99999", 1, "is not there"),
        (f"--orphans --force --pid {two_runs.pid('bens')}", 1, "is not yours"),
        (f"--orphans --pid {two_runs.pid('child')}", 1, "is no orphan"),
        (f"--orphans --gpu 0 --pid {two_runs.pid('nohup')}", 1, "not the one"),
    ]:
        done = two_runs.run(f"gpuleash reap {options}")
        assert done.code == code and cause in done.err, done.err
    assert two_runs.pinned(0) and all(map(two_runs.untouched, ("nohup", "child", "bens")))


def test_under_audit_it_takes_force(two_runs):
    two_runs.configure("Mode=audit")
    done = two_runs.run(f"{REAP} --gpu 0")
    assert done.code == 1 and "--force" in done.out and two_runs.pinned(0)
    two_runs.ok(f"{REAP} --gpu 0 --force")
    assert not two_runs.pinned(0)


def test_root_ends_only_dead_ends_and_what_it_names(two_runs):
    two_runs.ok("hold dcgm --gpu 2; " + CRASHED.replace("rank", "roots").replace("--gpu 0", "--gpu 3"), "root")
    two_runs.ok(REAP, "root")
    assert not (two_runs.pinned(0) or two_runs.pinned(3))
    assert two_runs.untouched("nohup") and two_runs.untouched("dcgm")
    two_runs.ok(f"{REAP} --pid {two_runs.pid('dcgm')}", "root")
    assert not two_runs.pinned(2)


@pytest.mark.parametrize("user", ["ana", "root"])
def test_a_running_job_can_be_named_from_outside_it(boot, user):
    cluster = boot("GraceSeconds=1")
    job = cluster.submit("hold live --attached --gpu 2 & hold engine; await end")
    cluster.submit("hold other --gpu 1; await end")
    cluster.pid("engine"), cluster.pid("live"), cluster.pid("other")
    cluster.ok(f"{REAP} --job {job}", "ben")
    assert cluster.untouched("engine")
    cluster.ok(f"{REAP} --job {job}", user)
    assert not cluster.pinned(0) and cluster.untouched("live") and cluster.untouched("other")


def test_in_a_container_a_child_of_pid_1_is_no_orphan_and_a_dead_ranks_fork_is(node):
    """PID 1 is the user's own shell, which is both the real parent and the adopter."""
    node.configure("GraceSeconds=1")
    crash = CRASHED.replace("; wait", "; wait $!")
    script = f"hold live --attached --gpu 1 & await live.pid; {crash}; {REAP}; touch reaped; await end"
    node.start(f'{CONTAINER} {AS_ANA} bash -c "$SCRIPT"', "root", SCRIPT=script)
    node.wait_file("reaped")
    assert not node.pinned(0) and node.pinned(1) and not node.signals("live")


def test_under_audit_an_aimed_force_ends_no_other_leftover(boot):
    cluster = boot("Mode=audit GraceSeconds=1")
    cluster.complete("hold first --respawned; hold second --gpu 1; hold third --gpu 2; hold helper --gpu none")
    wait_sweeps(cluster)
    cluster.ok(f"{REAP} --force --gpu 0; {REAP} --force --pid {cluster.pid('second')}", "root")
    assert not (cluster.pinned(0) or cluster.pinned(1))
    assert cluster.untouched("third") and cluster.untouched("helper")


def test_on_a_terminal_it_asks_nothing_and_leaves_what_works_until_it_is_told_yes(node, terminal):
    node.ok(f"{act('trainer', 'detach(); gpu(); ready(); write()')}; {CRASHED}")
    terminal.type(f"{REAP} --gpu 0; echo done-$?\n")
    assert "it is working" in terminal.expect("done-1")
    assert node.untouched("trainer") and node.run("pgrep pt_data_worker").code == 1
    node.ok(f"{REAP} --gpu 0 --yes")
    assert not node.pinned(0)


def test_gpus_count_as_in_nvidia_smi_and_only_those_that_the_caller_can_see(node):
    node.ok(f"hold second --gpu {MINORS[1]}; hold third --gpu {MINORS[2]}; hold other --gpu 1")
    done = node.run(f"{REAP} --gpu 0", CUDA_VISIBLE_DEVICES="1,2")
    assert done.code == 2 and "your GPUs are: 1, 2" in done.err
    assert "GPU 1)" in node.ok(f"{REAP} --gpu 1") and node.untouched("third")
    node.ok(REAP, CUDA_VISIBLE_DEVICES="2")
    assert not (node.pinned(MINORS[1]) or node.pinned(MINORS[2])) and node.untouched("other")


def test_where_nvml_gives_host_pids_a_run_that_may_be_on_another_gpu_has_to_be_named(node):
    steer(node, host_pids=1)
    node.ok("hold theirs", "ben")
    node.ok("hold live --gpu 1")
    done = node.run(f"{REAP} --gpu 0")
    assert done.code == 1 and f"--pid {node.pid('live')}" in done.out and node.untouched("live")


RUNS = {
    "a launcher": "sh -c 'while :; do hold rank --attached; done' &>/dev/null & await rank.pid",
    "a pool": act("pool", "gpu(); [os.fork() or (os.setsid(), idle()) for _ in range(3)]") + " &>/dev/null",
}


@pytest.mark.parametrize("user", ["ana", "root"])
@pytest.mark.parametrize("run", RUNS)
def test_one_line_of_status_frees_the_gpu_for_good(node, run, user):
    node.ok(RUNS[run], user)
    node.ok(holders(node, user)[0][0]["reap"], user)
    assert not node.pinned(0) and node.run("pgrep -f '[h]old rank'").code == 1


def test_what_runs_in_tmux_is_no_orphan(node):
    node.ok("tmux new -d hold pane --attached; await pane.pid")
    node.ok(f"{REAP} --gpu 0 --yes")
    assert node.untouched("pane") and holders(node)[0][0]["reap"] is None
