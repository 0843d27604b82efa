"""`tie_to_launcher`: a rank dies with its launcher, unless it was started under nohup."""

import pytest

from gpuleash import leash
from lab.files import program_text

RANK = program_text(__file__, "tied_rank.py")


@pytest.fixture
def launch(node, program):
    """Starts a shell that runs the rank."""

    def start(before="", after=""):
        return node.start(f"echo $$ >launcher.pid; {before} {program(RANK, 'rank')} {after}; sleep 900")

    return start


def kill_launcher(node):
    node.kill(node.pid("launcher"))
    node.wait_dead(node.pid("launcher"))


@pytest.mark.parametrize("before", ["", "setsid"])
def test_a_rank_dies_with_its_launcher(node, launch, before):
    launch(before)
    assert node.untouched("rank")
    assert node.read("tied") == "True"
    kill_launcher(node)
    node.wait_free()


@pytest.mark.parametrize("after", ["", "handles-hup"])
def test_under_nohup_it_lives_on(node, launch, after):
    launch("nohup", after)
    node.pid("rank")
    kill_launcher(node)
    assert node.read("tied") == "False"
    assert node.untouched("rank")


def test_with_a_grace_it_can_save_first(node, launch):
    launch(after="grace")
    node.wait_file("watching")
    kill_launcher(node)
    node.wait_free()
    assert node.exists("saved")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver", "Popen"])
def test_it_outlives_the_thread_that_launched_it_and_not_the_process(node, program, method):
    launcher = """
        import multiprocessing, rank

        def start():
            if sys.argv[1] == "Popen":
                subprocess.Popen([sys.executable, "rank.py"])
            else:
                multiprocessing.get_context(sys.argv[1]).Process(target=rank.rank).start()
            await_file("rank.pid")

        if __name__ == "__main__":
            thread = threading.Thread(target=start)
            thread.start()
            while os.path.exists(f"/proc/self/task/{thread.native_id}"):
                time.sleep(0.01)
            ready("launcher")
            time.sleep(900)
    """
    program(RANK, "rank")
    node.start(f"{program(launcher)} {method}")
    node.pid("launcher")
    assert node.untouched("rank")
    kill_launcher(node)
    node.wait_free()


def test_a_rank_whose_launcher_died_since_the_import_exits_with_one_line(node, launch):
    running = launch(after="late")
    rank = node.pid("waiting")
    kill_launcher(node)
    node.write("arm", "")
    node.wait_dead(rank)
    cause = f"its launcher, pid {node.pid('launcher')}, has already ended"
    assert running.err == f"gpuleash: pid {rank} exits, because {cause}."


def test_a_rank_whose_torchrun_died_before_the_import_exits_with_one_line(node, program):
    running = node.start(f"(await go; TORCHELASTIC_RUN_ID=none exec {program(RANK)}) & echo $! >orphan.pid").wait()
    node.write("go", "")
    node.wait_dead(node.pid("orphan"))
    assert running.err.endswith("exits, because the torchrun that started it has already ended.")
    assert not node.exists("tied")


@pytest.mark.parametrize(("init", "tied"), [("", "False"), ("tini --", "True")])
def test_in_a_container_it_lives_as_pid_1_and_under_pid_1(node, program, init, tied):
    node.start(f"TORCHELASTIC_RUN_ID=none unshare -pf --mount-proc {init} {program(RANK)}", "root")
    node.pid("rank")
    node.ok("pkill -URG python", "root")
    node.wait_file("rank.answers")
    assert node.read("tied") == tied


@pytest.mark.parametrize(("grace", "error"), [(-1, ValueError), (float("nan"), ValueError), ("5", TypeError)])
def test_a_bad_grace_is_named(grace, error):
    with pytest.raises(error, match="grace must be"):
        leash.tie_to_launcher(grace)


def test_what_was_typed_into_a_shell_and_disowned_outlives_the_logout(node, program, terminal):
    terminal.type(f"echo $$ >launcher.pid; {program(RANK, 'rank')} &>/dev/null & disown\n")
    node.pid("rank")
    kill_launcher(node)
    assert node.read("tied") == "False" and node.untouched("rank")
