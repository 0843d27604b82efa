"""`gpuleash reap --orphans`, aimed at one GPU, one process or one job, and the lines that `status` gives for it."""

import json

import pytest

from cluster.scenes import act, wait_sweeps

REAP = "gpuleash reap --orphans"
CRASHED = "hold rank --attached --gpu 0 --workers 3 & await rank.pid; kill -KILL $!; wait"
NOHUP = "hold nohup --gpu 1 --workers 2"
CONTAINER = "unshare --pid --fork --kill-child --mount-proc"
AS_ANA = "setpriv --reuid ana --regid ana --clear-groups"


@pytest.fixture
def two_runs(node):
    """Ana's run on GPU 0 has crashed, and her run on GPU 1 is only detached. Both have every GPU open."""
    node.configure("GraceSeconds=1")
    node.ok(f"{NOHUP}; {CRASHED}")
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
    said = two_runs.ok(f"{REAP} --gpu 0")
    assert "no job is known to have started it" in said
    command = said.rpartition(": ")[2]
    assert command == f"{REAP} --pid {two_runs.pid('nohup')}"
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
    assert "--force" in two_runs.ok(f"{REAP} --gpu 0") and two_runs.pinned(0)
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


@pytest.mark.parametrize(("answer", "stays"), [("", True), ("y", False)])
def test_on_a_terminal_it_asks_before_it_ends_an_orphan_that_is_working(node, terminal, answer, stays):
    node.configure("GraceSeconds=1")
    node.ok(f"{act('trainer', 'detach(); gpu(1); ready(); write()')}; {CRASHED}")
    terminal.type(f"{REAP}; echo done-$?\n")
    assert f"Pid {node.pid('trainer')} is working, on GPU 1" in terminal.expect("End it? [y/N]")
    terminal.type(f"{answer}\n")
    terminal.expect("done-0")
    assert (node.pinned(0), node.pinned(1)) == (False, stays)


def test_under_audit_an_aimed_force_ends_no_other_leftover(boot):
    cluster = boot("Mode=audit GraceSeconds=1")
    cluster.complete("hold first --respawned; hold second --gpu 1; hold third --gpu 2; hold helper --gpu none")
    wait_sweeps(cluster)
    cluster.ok(f"{REAP} --force --gpu 0; {REAP} --force --pid {cluster.pid('second')}", "root")
    assert not (cluster.pinned(0) or cluster.pinned(1))
    assert cluster.untouched("third") and cluster.untouched("helper")
