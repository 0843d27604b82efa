"""Signals reach the command once, and the tree ends however `gpuleash run` does."""

import pytest

from lab.files import program_text
from lab.waiting import until

# `run` takes over the script's pid, which is also the id of its process group.
RUN = "echo $$ >run.pid; exec gpuleash run"

# The wakeup fd counts every delivery. A Python handler runs once for several.
COUNTER = program_text(__file__, "signal_counter.py")


def signals_so_far(node):
    """Signals are passed on in order, so once a later one is through, no copy of an earlier one is under way."""
    node.kill(node.pid("run"), "RTMIN")
    until(lambda: "RTMIN" in node.signals("counter"), "the last signal")
    return node.signals("counter")[:-1]


def keeper(node):
    return int(node.ok("pgrep -x tree-keeper"))


@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH"])
def test_a_signal_for_run_is_passed_on(node, program, name):
    node.start(f"{RUN} -- {program(COUNTER)}")
    node.pid("counter")
    node.kill(node.pid("run"), name)
    until(lambda: node.signals("counter"), "the signal")
    assert signals_so_far(node) == [name]


@pytest.mark.parametrize("own_session", ["", "setsid"])
@pytest.mark.parametrize(
    "sender",
    [
        "kill -TERM -- -$RUN",
        "kill -TERM $RUN; kill -TERM -- -$RUN",  # As timeout(1) does.
        "kill -TERM -1",
        "pkill gpuleash",
        "kill -TERM $RUN $(pgrep -x tree-keeper) $(cat counter.pid)",  # As a sweep does.
    ],
)
def test_a_signal_for_many_reaches_the_command_once(node, program, sender, own_session):
    node.start(f"{RUN} -- {program(COUNTER)} {own_session}")
    node.pid("counter")
    node.run(sender, RUN=node.pid("run"))
    until(lambda: node.signals("counter"), "the signal")
    assert signals_so_far(node) == ["TERM"]


def test_pkill_by_the_commands_name_reaches_it_once(node, program):
    node.start(f"{RUN} -- {program(COUNTER)}")
    node.pid("counter")
    node.ok("pkill -f 'progra[m].py'")
    assert signals_so_far(node) == ["TERM"]


def test_the_same_signal_is_passed_on_again(node, program):
    node.start(f"{RUN} -- {program(COUNTER)}")
    node.pid("counter")
    for count in (1, 2):
        node.kill(node.pid("run"), "USR1")
        until(lambda count=count: len(node.signals("counter")) == count, "the signal")
    assert signals_so_far(node) == ["USR1", "USR1"]


def test_under_nohup_a_hangup_is_not_passed_on(node, program):
    node.start(f"echo $$ >run.pid; exec nohup gpuleash run -- {program(COUNTER)}")
    node.pid("counter")
    node.kill(node.pid("run"), "HUP")
    assert signals_so_far(node) == []


@pytest.mark.parametrize("name", ["TERM", "INT"])
def test_a_command_whose_shutdown_hangs_is_killed_after_the_grace(node, name):
    running = node.start(f"{RUN} --grace 1 -- hold command --attached --stubborn --workers 2")
    node.pid("command")
    node.kill(node.pid("run"), name)
    assert "ended hold and 2 processes that it started (all GPUs open)" in running.wait().err
    assert node.signals("command") == list(dict.fromkeys([name, "TERM"]))
    assert not node.pinned()


@pytest.mark.parametrize("target", ["$RUN", "-$RUN", "-1"])
def test_a_trainer_under_a_wrapper_gets_one_sigterm_and_saves(node, target):
    """The wrapper dies at once, and passes nothing on. The trainer is busy, so waiting for a pause would not do."""
    running = node.start(f"{RUN} --grace 600 -- bash -c 'hold trainer --attached --works 900 --saves 2; true'")
    node.pid("trainer")
    node.ok(f"kill -TERM -- {target}", RUN=node.pid("run"))
    running.wait()
    assert node.signals("trainer") == ["TERM"]
    assert node.exists("trainer.saved")


def test_a_trainer_that_its_wrapper_has_told_is_left_to_save(node):
    running = node.start(f"""{RUN} -- bash -c 'trap "kill %1; exit" TERM; hold trainer --attached --saves 2 & wait'""")
    node.pid("trainer")
    node.kill(node.pid("run"), "TERM")
    assert running.wait().err == ""
    assert node.exists("trainer.saved")


def test_once_everyone_has_had_sigterm_nobody_gets_another(node):
    running = node.start(f"{RUN} --grace 2 -- bash -c 'hold left --stubborn; touch started; await never'")
    node.wait_file("started")
    node.ok("kill -TERM -1")
    running.wait()
    assert node.signals("left") == ["TERM"]
    assert not node.pinned()


@pytest.mark.parametrize(
    "killer",
    ["kill -KILL $RUN", "kill -KILL -- -$RUN", "pkill -KILL gpuleash", "pkill -KILL -f 'launche[r]|bin/gpuleas[h]'"],
)
def test_the_tree_ends_when_run_is_killed(node, killer):
    node.write("launcher", "hold rank --works 900 --saves 1; sleep 900")
    running = node.start(f"{RUN} --grace 600 -- sh launcher")
    until(lambda: node.run("pgrep -r S -fx 'sleep 900'").out, "the launcher's last command")
    its_keeper = keeper(node)
    node.ok(killer, RUN=node.pid("run"))
    node.wait_dead(its_keeper)
    assert node.run("pgrep -u ana", "root").out == ""
    assert node.signals("rank") == ["TERM"]
    assert node.exists("rank.saved")
    assert "gpuleash: ended " in running.err


@pytest.mark.parametrize("wrapper", ["", "timeout 900"])
def test_the_try_after_a_killed_run_starts_on_a_free_gpu(node, wrapper):
    node.write("attempt", "flock -xn /dev/nvidia0 echo free; hold left --saves 3; pkill -KILL -x gpuleash; sleep 900")
    assert node.run(f"for try in 1 2; do {wrapper} gpuleash run -- sh attempt; done").out.split() == ["free", "free"]


def test_a_run_waits_neither_for_a_live_run_nor_for_another_sessions(node):
    node.start(f"{RUN} --grace 600 -- hold other --attached --stubborn")
    node.pid("other")
    node.kill(node.pid("run"))
    node.ok("gpuleash run -- hold live --attached & await live.pid; gpuleash run --grace 600 -- true")
    assert node.alive(node.pid("other"))
    assert node.untouched("live")


@pytest.mark.parametrize(("name", "target"), [("INT", "$RUN"), ("INT", "-$RUN"), ("TERM", "-$RUN")])
def test_a_rank_that_the_launchers_fatal_signal_missed_is_told_at_once(node, program, name, target):
    launcher = program("subprocess.call('hold rank --works 900 --saves 2'.split()); ready('launcher'); time.sleep(900)")
    running = node.start(f"{RUN} --grace 600 -- {launcher}")
    node.pid("launcher")
    node.ok(f"kill -{name} -- {target}", RUN=node.pid("run"))
    running.wait()
    assert node.signals("rank") == ["TERM"]
    assert node.exists("rank.saved")


@pytest.mark.parametrize(
    ("rank", "heard"),
    [
        ("(trap - INT QUIT; exec hold rank --attached --saves 2)", "INT"),
        ("python deaf.py", "TERM"),
    ],
)
def test_after_ctrl_c_only_a_background_job_that_ignored_it_gets_sigterm(node, program, rank, heard):
    deaf = """
        signal.signal(signal.SIGTERM, lambda *_: (note("rank.signals", "TERM"), note("rank.saved"), sys.exit()))
        take_gpu()
        ready("rank")
        while True:
            time.sleep(0.01)
    """
    program(deaf, "deaf")
    running = node.start(f"{RUN} --grace 600 -- bash -c '{rank} & await rank.pid; touch started; exec sleep 900'")
    node.wait_file("started")
    node.ok("kill -INT -- -$RUN", RUN=node.pid("run"))
    running.wait()
    assert node.signals("rank") == [heard]
    assert node.exists("rank.saved")


def test_when_run_is_killed_a_supervisor_with_a_handler_stops_its_own_workers(node):
    node.write(
        "launcher", 'trap "sleep 1; touch asked; kill %1; wait; exit" TERM; hold rank --attached --saves 1 & wait'
    )
    node.start(f"{RUN} -- bash launcher")
    node.pid("rank")
    node.kill(node.pid("run"))
    until(lambda: node.signals("rank"), "the rank's signal")
    assert node.exists("asked")
    node.wait_free()
    assert node.exists("rank.saved")


def test_run_ends_the_tree_itself_when_the_keeper_is_killed(node):
    command = "sh -c 'hold left; exec hold command --attached --saves 1'"
    running = node.start(f"hold sibling --attached --gpu 1 & await sibling.pid; {RUN} --grace 9 -- {command}")
    node.pid("command")
    node.kill(keeper(node))
    assert "the keeper of sh was killed" in running.wait().err
    assert node.exists("command.saved")
    assert not node.pinned()
    assert node.untouched("sibling")


def test_signals_are_passed_on_when_the_witness_is_killed(node, program):
    node.start(f"{RUN} -- {program(COUNTER)}")
    node.pid("counter")
    node.ok("pkill -KILL -x signal-witness")
    node.kill(node.pid("run"), "USR1")
    assert signals_so_far(node) == ["USR1"]


@pytest.mark.parametrize("rest", ["", "; true"], ids=["run", "its-shell"])
def test_a_run_waits_for_one_whose_terminal_its_parent_has_closed(node, program, rest):
    """As IPython runs and interrupts `!command`."""
    notebook = f"""
        first = subprocess.Popen(["bash", "-c", "gpuleash run -- sh attempt{rest}"], start_new_session=True)
        await_file("started")
        os.killpg(first.pid, signal.SIGINT)
        await_file("left.signals")
        first.kill()
        first.wait()
        subprocess.run("gpuleash run -- flock -xn /dev/nvidia0 true".split(), start_new_session=True, check=True)
    """
    node.write("attempt", "hold left --works 900 --saves 3; touch started; exec sleep 900")
    node.ok(program(notebook))
    assert node.exists("left.saved")


def test_a_run_waits_neither_for_a_background_run_nor_for_one_whose_shell_still_waits(node):
    run = "gpuleash run --grace 600 --"
    node.ok(
        f"({run} hold orphan --attached &); {run} hold told --attached --stubborn & await orphan.pid; await told.pid;"
        f"kill $!; await told.signals; {run} true"
    )
    assert node.untouched("orphan")
    assert node.alive(node.pid("told"))
