"""`worker_init` and `tie_workers`: workers die with their rank, and never before it."""

import functools
import pickle

import pytest

from gpuleash import leash
from lab.files import program_text
from lab.waiting import until

# The worker ignores SIGTERM, and ends up blocked on a pipe that its own copy of the read end keeps open.
RANK = program_text(__file__, "rank_with_a_worker.py")

every_method = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver", "os.fork"])
both_ways = pytest.mark.parametrize("way", ["init", "all"])


def blocked_worker(node):
    worker = node.pid("worker")
    until(lambda: node.status(worker, "State").startswith("S"), "the worker to block")
    return worker


def kill_rank(node):
    rank = node.pid("rank")
    node.kill(rank)
    node.wait_dead(rank)


@every_method
def test_without_the_leash_a_worker_outlives_its_rank(node, program, method):
    node.start(f"{program(RANK)} none {method}")
    blocked_worker(node)
    kill_rank(node)
    assert node.untouched("worker")
    assert node.pinned()


@both_ways
@every_method
@pytest.mark.parametrize("quirk", ["", "thread", "thread no-pidfds"])
def test_a_worker_on_a_full_pipe_lives_exactly_as_long_as_its_rank(node, program, way, method, quirk):
    """With `thread`, the thread that started the worker has exited."""
    running = node.start(f"{program(RANK)} {way} {method} {quirk}")
    worker = blocked_worker(node)
    node.pid("rank")
    assert node.untouched("worker")
    assert node.read("own_init") == ("7" if way == "init" else "")
    kill_rank(node)
    node.wait_dead(worker)
    node.wait_free()
    assert running.err == ""


@both_ways
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_never_lets_go_of_the_gil_dies_too(node, program, way, method):
    node.start(f"{program(RANK)} {way} {method} holds-gil")
    worker = blocked_worker(node)
    kill_rank(node)
    node.wait_dead(worker)


@both_ways
@every_method
def test_the_worker_of_a_rank_that_is_pid_1_lives(node, program, way, method):
    running = node.start(f"unshare -pf --mount-proc {program(RANK)} {way} {method} thread", "root")
    assert node.pid("rank") == 1
    until(lambda: node.run("pkill -URG python", "root") and node.exists("worker.answers"), "the worker to answer")
    assert node.pinned()
    assert running.err == ""


@every_method
@pytest.mark.parametrize("adopter", ["", "tini -s --"])
def test_a_worker_whose_rank_died_before_it_armed_exits_with_one_line(node, program, method, adopter):
    running = node.start(f"{adopter} sh -c '{program(RANK)} init {method} late & sleep 900'")
    worker, rank = node.pid("waiting"), node.pid("rank")
    kill_rank(node)
    node.write("arm", "")
    node.wait_dead(worker)
    assert running.err == f"gpuleash: pid {worker} exits, because its rank, pid {rank}, has already ended."
    assert not node.exists("own_init")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_under_tie_workers_a_child_whose_rank_died_first_runs_nothing(node, program, method):
    slow_start = """
        def linger():
            ready("waiting")
            await_file("arm")

        os.register_at_fork(after_in_child=linger)
    """
    rank = """
        import multiprocessing, slow_start

        if __name__ == "__main__":
            leash.tie_workers()
            multiprocessing.set_forkserver_preload(["slow_start"])
            multiprocessing.get_context(sys.argv[1]).Process(target=note, args=("ran",)).start()
            ready("rank")
            time.sleep(900)
        elif sys.argv[1] == "spawn":
            slow_start.linger()
    """
    program(slow_start, "slow_start")
    running = node.start(f"{program(rank)} {method}")
    worker = node.pid("waiting")
    kill_rank(node)
    node.write("arm", "")
    node.wait_dead(worker)
    assert running.err == f"gpuleash: pid {worker} exits, because its rank, pid {node.pid('rank')}, has already ended."
    assert not node.exists("ran")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_tie_workers_covers_pools_and_the_workers_of_workers(node, program, method):
    rank = """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        def inner():
            take_gpu()
            ready("inner")
            time.sleep(900)

        def outer():
            multiprocessing.get_context(sys.argv[1]).Process(target=inner).start()
            time.sleep(900)

        if __name__ == "__main__":
            leash.tie_workers()
            leash.tie_workers()
            with ProcessPoolExecutor(2, multiprocessing.get_context(sys.argv[1])) as pool:
                assert list(pool.map(abs, [-1, -2])) == [1, 2]
                ready("rank")
                pool.submit(outer).result()
    """
    node.start(f"{program(rank)} {method}")
    node.pid("inner")
    kill_rank(node)
    until(lambda: not node.run("pgrep -u ana", "root").out, "all that the rank started to end")


def test_tie_workers_leaves_alone_what_subprocess_starts(node, program):
    rank = """
        leash.tie_workers()
        subprocess.Popen(["hold", "board", "--attached"])
        await_file("board.pid")
    """
    node.ok(program(rank))
    assert node.untouched("board")


def test_a_worker_that_closes_all_its_fds_is_still_tied(node, program):
    rank = """
        def start():
            if os.fork() == 0:
                os.closerange(3, 1024)
                signal.signal(signal.SIGURG, lambda *_: note("worker.answers", time.time()))
                ready("worker")
                time.sleep(900)

        leash.tie_workers()
        threading.Thread(target=start).start()
        ready("rank")
        time.sleep(900)
    """
    node.start(program(rank))
    assert node.untouched("worker")
    kill_rank(node)
    node.wait_dead(node.pid("worker"))


def test_called_in_the_rank_itself_the_init_function_only_chains(node, program):
    rank = """
        import pickle
        init = pickle.loads(pickle.dumps(leash.worker_init(print)))
        init(3)
        signal.signal(signal.SIGURG, lambda *_: note("rank.answers", time.time()))
        sys.stdout.flush()
        ready("rank")
        time.sleep(900)
    """
    assert node.ok(f"{program(rank)} & await rank.pid") == "3"
    assert node.untouched("rank")


def test_the_callers_errors_come_through():
    with pytest.raises(ZeroDivisionError):
        pickle.loads(pickle.dumps(leash.worker_init(functools.partial(divmod, 1))))(0)


def test_passing_worker_init_uncalled_says_how_to_write_it():
    with pytest.raises(TypeError, match=r"worker_init_fn=worker_init\(\)"):
        leash.worker_init(0)
