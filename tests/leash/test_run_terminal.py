"""`gpuleash run` typed at an interactive shell."""

from cluster.scenes import act
from lab.waiting import until


def test_the_command_reads_and_owns_the_terminal(terminal):
    terminal.type("""gpuleash run -- sh -c 'echo "ask"ing; read a; read b </dev/tty; echo "got $a$b"'\n""")
    terminal.expect("asking")
    terminal.type("one\ntwo\n")
    terminal.expect("got onetwo")


def test_ctrl_c_ends_the_tree_and_the_retry_loop(node, terminal):
    node.write("retry", "for try in 1 2; do echo >>tries; gpuleash run --grace 2 -- sh train; done")
    node.write("train", "hold rank; touch started; exec sleep 900")
    terminal.type("bash retry\n")
    node.wait_file("started")
    terminal.type("\x03")
    terminal.expect("gpuleash: ended 1 process")
    terminal.type('echo "status=$?."\n')
    terminal.expect("status=130.")
    assert node.read("tries") == "\n"
    assert not node.pinned()


def test_a_command_that_handles_ctrl_c_gets_it_once_and_lives_on(node, terminal):
    terminal.type("gpuleash run --grace 0 -- hold repl --attached --stubborn\n")
    repl = node.pid("repl")
    terminal.type("\x03")
    until(lambda: node.signals("repl"), "the Ctrl-C")
    for count in range(1, 9):  # Each trip through the keeper takes a while, and together they outlast the grace.
        node.ok("pkill -USR1 -x gpuleash")
        until(lambda count=count: node.signals("repl").count("USR1") == count, "a signal that is passed on")
    assert node.signals("repl") == ["INT", *["USR1"] * 8]
    assert node.alive(repl)


def test_ctrl_c_cuts_the_grace_short(node, terminal):
    terminal.type("gpuleash run --grace 600 -- hold left --works 900\n")
    terminal.expect("Ctrl-C ends it now.")
    assert node.untouched("left")
    terminal.type("\x03")
    terminal.expect("gpuleash: ended 1 process")
    terminal.type('echo "status=$?."\n')
    terminal.expect("status=130.")


def test_ctrl_c_ends_a_loop_that_waits_for_a_killed_run(node, terminal):
    node.write("train", "echo >>tries; hold left --stubborn; pkill -KILL -x gpuleash")
    node.write("retry", "for try in 1 2 3; do gpuleash run --grace 600 -- sh train; done")
    terminal.type("bash retry\n")
    terminal.expect("an earlier run, which was killed")
    terminal.type("\x03")
    terminal.expect("$ ")
    terminal.type('echo "status=$?."\n')
    terminal.expect("status=130.")
    assert node.read("tries") == "\n"


def test_ctrl_z_stops_the_command_and_fg_continues_it(node, terminal):
    terminal.type("""gpuleash run -- sh -c 'echo $$ >command.pid; read word; echo "got $word"; exit 4'\n""")
    command = node.pid("command")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    until(lambda: node.status(command, "State").startswith("T"), "the command to stop")
    terminal.type("fg\n")
    until(lambda: node.status(command, "State").startswith("S"), "the command to continue")
    terminal.type("more\n")
    terminal.expect("got more")
    terminal.type('echo "status=$?."\n')
    terminal.expect("status=4.")


def test_a_shell_can_be_the_command(node, terminal):
    terminal.type("PS1='inner''> ' gpuleash run -- bash --norc -i\n")
    terminal.expect("inner> ")
    terminal.type("hold left; hold job --attached --gpu 1\n")
    node.pid("job")
    terminal.type("\x03")
    terminal.expect("inner> ")
    assert node.untouched("left")
    terminal.type("exit\n")
    terminal.expect("gpuleash: ended 1 process that bash left behind (all GPUs open)")


def test_closing_the_terminal_ends_the_tree(node, terminal):
    terminal.type("gpuleash run --grace 2 -- sh -c 'hold rank; touch started; sleep 900'\n")
    node.wait_file("started")
    terminal.hang_up()
    node.wait_free()
    assert node.signals("rank") == ["TERM"]


def test_under_nohup_the_tree_outlives_the_terminal(node, terminal):
    terminal.type(
        "echo $$ >shell.pid; nohup gpuleash run -- sh -c 'hold rank; touch started; await finish; touch done' &\n"
    )
    node.wait_file("started")
    terminal.hang_up()
    node.wait_dead(node.pid("shell"))
    assert node.untouched("rank")
    node.write("finish", "")
    node.wait_free()
    assert node.exists("done")


def test_a_notebooks_interrupt_asks_the_whole_tree_to_stop_at_once(node):
    """IPython sends SIGINT to the command's group, and SIGKILL to the command a moment later."""
    rank = act("rank", "patient(); gpu(); ready(); write(unless='rank.signals'); write(1); done()")
    node.start(
        """echo $$ >run.pid; exec gpuleash run --grace 600 -- bash -c "$SCRIPT" """,
        SCRIPT=f"trap : INT; setsid {rank}",
    )
    node.pid("rank")
    node.ok(f"kill -INT -- -{node.pid('run')}; kill -KILL {node.pid('run')}")
    node.wait_file("rank.done")
