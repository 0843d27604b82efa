"""What `gpuleash run` ends when its command is over, and how."""

import pytest

from lab.waiting import until

PROBE = "flock -xn /dev/nvidia0 true"


@pytest.mark.parametrize(
    "way",
    ["", "--workers 8", "--stubborn", "--mapped", "--dead-leader", "--respawned", "--hops",
     "--keep-output", "--mark 7", "--exec /bin/sleep 900"],
)  # fmt: skip
def test_the_gpu_is_free_when_run_returns(node, way):
    done = node.run(f"gpuleash run --grace 1 -- sh -c 'hold left {way}; ! {PROBE}' && {PROBE}")
    assert done.code == 0, done.err
    assert done.err.startswith("gpuleash: ended ")
    assert len(done.err.splitlines()) == 1


def test_a_process_that_hops_as_fast_as_c_can_is_caught(node):
    node.write("hop.c", "#include <unistd.h>\nint main(void) { for (;;) { if (fork() > 0) _exit(0); setsid(); } }")
    node.ok("cc -O2 -o hop hop.c")
    node.ok(f"gpuleash run --grace 1 -- sh -c 'exec 9</dev/nvidia0; flock -s 9; ./hop; ./hop' && {PROBE}")


def test_every_try_of_a_retry_loop_starts_on_a_free_gpu(node):
    attempt = f"sh -c '{PROBE} && echo free || echo pinned; hold left --workers 2; kill -KILL $$'"
    loop = "for try in 1 2 3; do {} && break; done; true"
    assert node.ok(loop.format(f"gpuleash run -- {attempt}")).split() == ["free", "free", "free"]
    assert node.ok(loop.format(attempt)).split() == ["free", "pinned", "pinned"]


def test_one_line_says_what_was_ended(node):
    done = node.run(
        r"""gpuleash run --grace 2 -- bash -c "hold a --gpu 0,3 --workers 2 --stubborn --comm $'x\n\e[2J'" """
    )
    assert done.err == (
        r"gpuleash: ended 3 processes that bash left behind (all GPUs open): pt_data_worker x2, x\n\x1b[2J."
        " 1 needed SIGKILL."
    )


def test_what_the_command_did_not_start_is_untouched(node):
    node.ok(
        "hold stranger --gpu 1; hold sibling --attached --gpu 2 & await sibling.pid; exec gpuleash run -- hold left"
    )
    assert node.signals("left") == ["TERM"]
    assert node.untouched("stranger")
    assert node.untouched("sibling")


def test_a_daemon_lives_as_long_as_the_command(node):
    running = node.start("gpuleash run -- sh -c 'hold daemon; touch started; await finish'")
    node.wait_file("started")
    assert node.untouched("daemon")
    node.write("finish", "")
    assert running.wait().code == 0
    assert not node.pinned()


def test_orphans_that_exit_are_reaped_while_the_command_runs(node):
    node.start("gpuleash run -- sh -c 'for n in $(seq 50); do (true &); done; touch made; await finish'")
    node.wait_file("made")
    until(lambda: "Z" not in node.ok("ps -u ana -o state="), "no zombie to be left")


def test_a_stubborn_leftover_gets_one_sigterm_and_then_sigkill(node):
    node.ok("gpuleash run --grace 2 -- hold left --stubborn")
    assert node.signals("left") == ["TERM"]
    assert not node.alive(node.pid("left"))


def test_a_stopped_leftover_is_woken_for_its_sigterm(node):
    node.ok("gpuleash run -- sh -c 'hold left --saves 0.2; kill -STOP $(cat left.pid)'")
    assert node.exists("left.saved")


def test_a_supervisor_is_ended_before_it_can_replace_its_worker(node):
    node.write("supervisor", "while :; do echo >>starts; hold worker --attached; done")
    node.ok("gpuleash run -- sh -c 'setsid sh supervisor & await worker.pid'")
    assert node.read("starts") == "\n"
    assert not node.pinned()


@pytest.mark.parametrize("gpu", ["0", "none"])
def test_a_leftover_that_is_working_may_finish(node, gpu):
    node.ok(f"gpuleash run -- hold left --works 2 --gpu {gpu}")
    assert node.exists("left.worked")


def test_a_leftover_may_save_after_its_sigterm(node):
    node.ok("gpuleash run -- hold left --saves 3")
    assert node.exists("left.saved")


def test_the_grace_bounds_a_leftover_that_never_stops_working(node):
    node.ok("gpuleash run --grace 1 -- hold left --works 900 --stubborn")
    assert not node.pinned()


def test_a_log_filter_outlasts_the_holder_that_feeds_it(node):
    node.ok("""gpuleash run -- bash -c 'exec > >(gzip >log.gz); echo last words; hold left --keep-output --saves 1'""")
    assert node.ok("zcat log.gz") == "last words"


def test_a_run_inside_a_run_is_ended_with_all_below_it(node):
    node.ok("gpuleash run -- sh -c 'gpuleash run -- hold inner --attached --saves 1 & await inner.pid'")
    assert node.signals("inner") == ["TERM"]
    assert node.exists("inner.saved")
    assert not node.pinned()


def test_run_waits_for_a_gpu_that_is_slow_to_be_released(node, slow_to_release):
    running = node.start(f"gpuleash run --grace 1 -- sh -c 'hold last --stubborn; {slow_to_release}' && {PROBE}")
    node.wait_file("closing")
    slow = node.pid("slow")
    assert node.run(f"ls /proc/{slow}/fd", "root").out == ""
    node.wait_dead(node.pid("last"))  # The SIGKILLs have gone out.
    assert node.pinned()
    assert running.code is None
    node.write("unstick", "")
    assert running.wait().code == 0


@pytest.mark.parametrize(("own", "expected"), [(0, 1), (7, 7)])
def test_what_outlives_sigkill_is_named(node, slow_to_release, own, expected):
    done = node.run(f"gpuleash run --grace 1 --kill-wait 1 -- sh -c '{slow_to_release}; exit {own}'")
    assert done.code == expected
    assert done.err == f"gpuleash: pid {node.pid('slow')} (python) outlived SIGKILL (GPU 0). Tell the node's admin."


def test_a_leftover_of_another_user_is_named(node):
    node.ok("cp /usr/bin/setpriv become; chmod u+s become", "root")
    done = node.run("gpuleash run --grace 1 -- ./become --reuid ben hold other")
    assert done.code == 1
    assert f"not permitted to end pid {node.pid('other')} (hold)" in done.err


def test_a_kernel_that_lists_no_children_gives_the_same_tree(node, program):
    compare = """
        from gpuleash.leash.leftovers import Tree
        threading.Thread(target=subprocess.call, args=("hold a --attached --workers 3".split(),), daemon=True).start()
        await_file("a.pid")
        listed, scanned = Tree(), Tree()
        scanned._listed = False
        assert {p.key for p in listed.look()} == {p.key for p in scanned.look()}
        print(len(scanned.look()))
    """
    assert node.ok(program(compare)) == "4"
