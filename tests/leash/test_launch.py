"""`launch`: leaving the block ends the command's whole tree."""

import pytest

from cluster.scenes import act
from lab.waiting import until

# A launcher whose shutdown hangs, and a rank in a session of its own that ignores SIGTERM.
HUNG = '["sh", "-c", "hold rank --stubborn --workers 2; exec hold launcher --attached --stubborn --gpu none"]'


@pytest.mark.parametrize(
    ("leave", "raised"),
    [
        ("pass", "nothing"),
        ("1 / 0", "ZeroDivisionError"),
        ("sys.exit(3)", "SystemExit"),
        ("os.kill(os.getpid(), signal.SIGINT); job.wait()", "KeyboardInterrupt"),
        ("os.killpg(0, signal.SIGINT); job.wait()", "KeyboardInterrupt"),  # As a terminal and Jupyter do.
    ],
)
def test_a_tree_whose_shutdown_hangs_is_gone_when_the_block_is_left(node, program, leave, raised):
    holder = f"""
        raised = "nothing"
        try:
            with leash.launch({HUNG}, grace=1) as job:
                await_file("launcher.pid")
                {leave}
        except BaseException as error:
            raised = type(error).__name__
        print(raised, gpu_is_free(), job.gpu_free, job.returncode)
    """
    done = node.run(program(holder))
    assert done.out == f"{raised} True True -9"
    assert done.err.startswith("gpuleash: ended sh and 3 processes that it started (all GPUs open)")
    assert node.signals("rank") == ["TERM"]
    assert node.run("pgrep -u ana", "root").out == ""


@pytest.mark.parametrize(
    ("handler", "status"),
    [("signal.SIG_DFL", "143"), ("lambda *_: sys.exit(5)", "5"), ("lambda *_: None", "0")],
)
def test_sigterm_ends_the_tree_and_then_does_what_it_did_before(node, program, handler, status):
    holder = f"""
        signal.signal(signal.SIGTERM, {handler})
        with leash.launch({HUNG}, grace=1) as job:
            ready("holder")
            job.wait()
    """
    running = node.start(f"{program(holder)}; echo $?; flock -xn /dev/nvidia0 echo free")
    node.pid("launcher")
    node.kill(node.pid("holder"), "TERM")
    assert running.wait().out.split() == [status, "free"]


def test_an_ignored_sigterm_stays_ignored(node, program):
    holder = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with leash.launch(["sh", "-c", "await finish; exit 4"]) as job:
            os.kill(os.getpid(), signal.SIGTERM)
            note("finish")
            print(job.wait())
    """
    assert node.ok(program(holder)) == "4"


@pytest.mark.parametrize("place", ["main thread", "other thread"])
def test_the_tree_ends_when_the_holder_is_killed_even_if_a_fork_of_it_lives(node, program, place):
    holder = f"""
        def hold():
            with leash.launch({HUNG}, grace=1) as job:
                if os.fork() == 0:
                    time.sleep(900)
                ready("holder")
                job.wait()

        hold() if "main" in sys.argv else threading.Thread(target=hold).start()
    """
    node.start(f"{program(holder)} {place}")
    launcher = node.pid("launcher")
    node.kill(node.pid("holder"))
    node.wait_free()
    node.wait_dead(launcher)


@pytest.mark.parametrize("leave", ["pass", "1 / 0", "signal.raise_signal(signal.SIGINT)"])
def test_handlers_the_mask_and_fds_are_as_before(node, program, leave):
    holder = f"""
        import contextlib

        def state():
            handlers = {{number: signal.getsignal(number) for number in signal.valid_signals()}}
            return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, ()), os.listdir("/proc/self/fd")

        signal.signal(signal.SIGTERM, print)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        before = state()
        with contextlib.suppress(ZeroDivisionError, KeyboardInterrupt):
            with leash.launch(["sleep", "900"], stdout=subprocess.PIPE), leash.launch(["sleep", "900"]):
                assert state() != before
                {leave}
        print(state() == before)
    """
    assert node.ok(program(holder)) == "True"


def test_the_handler_is_restored_while_another_thread_is_in_a_block(node, program):
    holder = """
        def other():
            with leash.launch(["sleep", "900"]):
                note("entered")
                await_file("finish")

        with leash.launch(["true"]):
            threading.Thread(target=other).start()
            await_file("entered")
        print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
        note("finish")
    """
    assert node.ok(program(holder)) == "True"


def test_a_handler_that_the_block_sets_stays(node, program):
    holder = """
        with leash.launch(["true"]):
            signal.signal(signal.SIGTERM, print)
        print(signal.getsignal(signal.SIGTERM) is print)
    """
    assert node.ok(program(holder)) == "True"


@pytest.mark.parametrize(("command", "inside"), [("['true']", "job.wait()"), ("['sleep', '900']", "pass")])
def test_leaving_again_or_after_the_tree_has_exited_signals_nothing(node, program, command, inside):
    """A stranger has the command's pid by then, and leads a process group of that number."""
    holder = f"""
        with leash.launch({command}) as job:
            {inside}
            job.end()
            with open("/proc/sys/kernel/ns_last_pid", "w") as file:
                file.write(str(job.pid - 1))
            assert subprocess.Popen(["hold", "stranger", "--attached"], start_new_session=True).pid == job.pid
            await_file("stranger.pid")
        job.__exit__(None, None, None)
        with job:
            job.send_signal(signal.SIGUSR1)
            job.end()
        print(job.wait())
    """
    done = node.run(program(holder), "root")
    assert (done.out, done.err) == ("0" if "wait" in inside else "-15", "")
    assert node.untouched("stranger")


def test_the_holders_other_children_are_left_alone(node, program):
    holder = """
        other = subprocess.Popen(["sh", "-c", "hold sibling --gpu 1; exit 6"])
        with leash.launch(["hold", "outer", "--attached", "--gpu", "2"]) as outer:
            with leash.launch(["hold", "left"]) as inner:
                inner.wait()
            await_file("outer.pid")
            print(gpu_is_free(), other.wait(), outer.returncode, os.path.exists("outer.signals"))
    """
    assert node.ok(program(holder)) == "True 6 None False"
    assert node.untouched("sibling")


def test_a_fork_that_leaves_the_block_ends_nothing(node, program):
    holder = """
        with leash.launch(["sh", "-c", "await finish; exit 4"]) as job:
            if os.fork() == 0:
                assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
                sys.exit()
            print(os.wait()[1])
            note("finish")
            print(job.wait())
    """
    assert node.ok(program(holder)).split() == ["0", "4"]


def test_the_command_outlives_the_thread_that_launched_it(node, program):
    holder = """
        jobs = []
        thread = threading.Thread(target=lambda: jobs.append(leash.launch(["sh", "-c", "await finish; exit 4"])))
        thread.start()
        while os.path.exists(f"/proc/self/task/{thread.native_id}"):
            time.sleep(0.01)
        with jobs[0] as job:
            note("finish")
            print(job.wait())
    """
    assert node.ok(program(holder)) == "4"


def test_a_trainer_gets_one_sigterm_at_once_and_may_save(node, program):
    holder = """
        with leash.launch(["sh", "-c", "hold trainer --attached --works 900 --saves 2; true"], grace=600):
            await_file("trainer.pid")
    """
    node.ok(program(holder))
    assert node.signals("trainer") == ["TERM"]
    assert node.exists("trainer.saved")


def test_a_ctrl_c_while_leaving_cuts_the_grace_short(node, program):
    holder = f"""
        try:
            with leash.launch({HUNG}, grace=600):
                await_file("launcher.pid")
                ready("holder")
        except KeyboardInterrupt:
            print(gpu_is_free())
    """
    running = node.start(program(holder))
    until(lambda: node.signals("rank"), "the ending to begin")
    node.kill(node.pid("holder"), "INT")
    assert running.wait().out == "True"


def test_the_block_is_left_even_if_a_holder_outlives_sigkill(node, program, slow_to_release):
    holder = f"""
        with leash.launch({slow_to_release.split()}, grace=1, kill_wait=1) as job:
            job.wait()
        print(job.returncode, job.gpu_free)
    """
    done = node.run(program(holder))
    assert done.out == "0 False"
    assert "outlived SIGKILL (/dev/nvidia0)" in done.err


def test_a_killed_keeper_is_reported(node, program):
    holder = """
        with leash.launch(["hold", "command", "--attached"]) as job:
            await_file("command.pid")
            subprocess.check_call(["pkill", "-KILL", "-x", "tree-keeper"])
        print(job.gpu_free)
    """
    done = node.run(program(holder))
    assert done.out == "False"
    assert "the keeper of 'hold' was killed" in done.err
    node.wait_free()


def test_the_keeper_does_not_hold_the_holders_gpu(node, program):
    holder = """
        fd = os.open("/dev/nvidia0", os.O_RDWR)
        fcntl.flock(fd, fcntl.LOCK_SH)
        with leash.launch(["sleep", "900"]):
            os.close(fd)
            print(gpu_is_free())
    """
    assert node.ok(program(holder)) == "True"


def test_it_takes_what_popen_takes(node, program):
    holder = """
        import pathlib
        reader, writer = os.pipe()
        script = f"read line; echo $line $WORD $PWD; echo $$ >&{writer}; echo oops >&2; hold ~/left; exit 3"
        with leash.launch(
            [pathlib.Path("/bin/bash"), "-c", script], cwd="/tmp", env={**os.environ, "WORD": "two"}, text=True,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, pass_fds=[writer],
        ) as job:
            try:
                job.wait(0.05)
            except subprocess.TimeoutExpired:
                print("one", file=job.stdin, flush=True)
            print(job.stdout.read().split(), job.wait(), int(os.read(reader, 99)) == job.pid, gpu_is_free())
    """
    assert node.ok(program(holder)) == "['one', 'two', '/tmp', 'oops'] 3 True True"


def test_send_signal_reaches_the_command_alone(node, program):
    holder = """
        with leash.launch(["sh", "-c", "hold left; exec hold command --attached"]) as job:
            await_file("command.pid")
            job.send_signal(signal.SIGUSR1)
            print(job.wait())
    """
    assert node.ok(program(holder)) == "138"
    assert node.signals("left") == ["TERM"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("['no-such-program']", "FileNotFoundError: [Errno 2] No such file or directory: 'no-such-program'"),
        ("['/etc/passwd']", "PermissionError: [Errno 13] Permission denied: '/etc/passwd'"),
        ("['true'], cwd='/nowhere'", "FileNotFoundError: [Errno 2] No such file or directory: '/nowhere'"),
        ("'python train.py'", "TypeError: launch takes a list of arguments"),
        ("[]", "ValueError: launch needs a command"),
        ("['a\\0b']", "ValueError: embedded null byte"),
        ("['true'], env={'A=B': ''}", "ValueError: 'A=B' cannot be put in an environment"),
        ("['true'], grace=-1", "ValueError: grace must be a finite number"),
        ("['true'], kill_wait='9'", "TypeError: kill_wait must be a number"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(node, program, arguments, error):
    holder = f"""
        before = os.listdir("/proc/self/fd")
        try:
            leash.launch({arguments})
        except Exception as error:
            print(f"{{type(error).__name__}}: {{error}}")
            assert os.listdir("/proc/self/fd") == before
        assert subprocess.call(["pgrep", "-P", str(os.getpid())]) == 1
    """
    assert node.ok(program(holder)).startswith(error)


def test_one_ctrl_c_asks_the_whole_tree_to_stop_at_once_and_spares_a_save_that_it_began_itself(node, program):
    apart = "patient(); gpu(); ready(); write(unless='apart.signals'); write(1); done()"
    saves = "ready()\ntry: idle()\nexcept KeyboardInterrupt: signal.signal(15, 0); until('apart.done'); done()"
    saves = f"signal.signal(15, 0); signal.signal(2, signal.default_int_handler); {saves}"
    script = f"trap : INT; setsid {act('apart', apart)} & {act('saver', saves)}"
    holder = f"""
        with leash.launch(["bash", "-c", {script!r}], grace=600) as job:
            ready("holder")
            job.wait()
    """
    running = node.start(program(holder))
    node.pid("apart"), node.pid("saver")
    node.kill(f"-- -{node.status(node.pid('holder'), 'NSpgid').split()[-1]}", "INT")
    running.wait()
    assert node.exists("apart.done") and node.exists("saver.done")
