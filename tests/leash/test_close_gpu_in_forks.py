"""A fork gives up the GPU at birth, by a call or under `gpuleash run --close-gpu-in-forks`."""

import ast
import json

import pytest

from lab.files import program_text
from lab.product import CHECKOUT

RUN = "gpuleash run --close-gpu-in-forks --"
OTHER_PYTHON = "/usr/bin/python3"  # It has no gpuleash.
CONTEXT = "/dev/nvidia0 /dev/nvidia1 /dev/nvidiactl /dev/nvidia-uvm"

# Opens its arguments, every other one to be kept over exec. Prints what they are in a fork, and then in itself.
FORKER = program_text(__file__, "close_gpu_in_forks_forker.py")
CALL = "from gpuleash import leash; leash.close_gpu_in_forks(); leash.close_gpu_in_forks()"
SHOW_START = "import sys; print(sys.path, sorted(sys.modules), sys.modules.get('sitecustomize'))"


def in_a_fork(node, python, paths=CONTEXT, first="", **env):
    """Returns what `paths` have become in a fork. Nothing else may differ, and nothing at all in its parent."""
    node.write("forker.py", f"{first}\n{FORKER}")
    done = node.run(f"{python} forker.py {paths}", **env)
    assert (done.code, done.err) == (0, "")
    fork, parent = map(json.loads, done.out.splitlines())
    assert parent[0] == paths.split()
    assert fork[1:] == parent[1:]
    return fork[0]


@pytest.mark.parametrize(("python", "first"), [("python", CALL), (f"{RUN} {OTHER_PYTHON}", "")], ids=["call", "run"])
def test_a_fork_loses_only_the_gpu_and_only_once_cuda_has_started(node, python, first):
    node.ok("mkdir /tmp/dev; touch /tmp/dev/nvidia0 /dev/shm/nvidia-uvm")
    others = ["/tmp/dev/nvidia0", "/dev/shm/nvidia-uvm", "/dev/zero"]
    assert in_a_fork(node, python, " ".join([CONTEXT, *others]), first) == ["/dev/null"] * 4 + others
    nvml_alone = ["/dev/nvidia0", "/dev/nvidiactl", *others]
    assert in_a_fork(node, python, " ".join(nvml_alone), first) == nvml_alone


def test_unasked_a_fork_keeps_the_gpu(node):
    assert in_a_fork(node, "gpuleash run -- python", first="from gpuleash import leash") == CONTEXT.split()


def test_a_dead_ranks_gpu_is_free_while_its_workers_live(node, program):
    rank = """
        import multiprocessing
        take_gpu()
        os.open("/dev/nvidia-uvm", os.O_RDWR)
        def work():
            ready("worker")
            time.sleep(900)
        threading.Thread(target=multiprocessing.get_context("fork").Process(target=work).start).start()
        ready("rank")
        time.sleep(900)
    """
    node.start(f"{RUN} sh -c '{program(rank)}; touch crashed; sleep 900'")
    worker = node.pid("worker")
    assert node.pinned()
    node.kill(node.pid("rank"))
    node.wait_file("crashed")
    assert not node.pinned() and node.alive(worker)


def test_a_program_that_a_rank_starts_gets_its_fds_and_can_use_the_gpu(node, program):
    rank = """
        leash.close_gpu_in_forks()
        take_gpu()
        os.open("/dev/nvidia-uvm", os.O_RDWR)
        fd = os.open("/dev/zero", os.O_RDONLY)
        for preexec_fn in None, os.setsid:  # Only with one does subprocess run the hooks of a fork.
            script = f"exec 9</dev/nvidia1; readlink /proc/self/fd/{fd} /proc/self/fd/9"
            subprocess.run(["sh", "-c", script], pass_fds=[fd], preexec_fn=preexec_fn, check=True)
    """
    assert node.ok(program(rank)).split() == ["/dev/zero", "/dev/nvidia1"] * 2


@pytest.mark.parametrize(
    "trouble",
    [
        "resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))",
        "os.system('mount -t tmpfs none /proc')",
        "os.system('mount -t tmpfs none /dev')",
    ],
    ids=["no-fd-to-spare", "no-proc", "no-dev-null"],
)
def test_a_fork_that_cannot_close_the_gpu_goes_on_in_silence(node, program, trouble):
    rank = f"""
        import resource
        leash.close_gpu_in_forks()
        os.open("/dev/nvidia-uvm", os.O_RDWR)
        {trouble}
        print(os.wait()[1] if os.fork() else "forked")
    """
    done = node.run(f"unshare --mount {program(rank)}", "root")
    assert (done.code, done.out.split(), done.err) == (0, ["forked", "0"], "")


@pytest.mark.parametrize(
    "own",
    ["print('the site')", "raise ValueError('broken')", "import missing", "sys.path.append('/extra')"],
)
def test_a_sites_own_sitecustomize_runs_as_it_would(node, own):
    node.write("site/sitecustomize.py", f"import sys\nif sys.argv == ['-c']: {own}")  # Not in gpuleash itself.
    plain, closing = (
        node.run(f'{run} {OTHER_PYTHON} -c "$SHOW"', SHOW=SHOW_START, PYTHONPATH="site") for run in ("", RUN)
    )
    assert (closing.code, closing.out, closing.err) == (0, plain.out, plain.err)
    assert plain.err or "site/sitecustomize.py" in plain.out


@pytest.mark.parametrize("setup", ["", "export PYTHONPATH=;", "export PYTHONPATH=$':/a b:\\xff';"])
def test_python_starts_with_the_path_and_the_modules_that_it_would_have(node, setup):
    show = f'{OTHER_PYTHON} -c "$SHOW"'
    assert node.ok(f"{setup} {RUN} {show}", SHOW=SHOW_START) == node.ok(f"{setup} {show}", SHOW=SHOW_START)


def test_it_works_where_python_has_no_sitecustomize_of_its_own(node):
    node.ok("rm -f /etc/python3*/sitecustomize.py", "root")  # Debian's. The node has an /etc of its own.
    assert in_a_fork(node, f"{RUN} {OTHER_PYTHON}") == ["/dev/null"] * 4


def test_a_run_inside_a_run_adds_nothing(node):
    assert node.ok(f"{RUN} {RUN} printenv PYTHONPATH") == node.ok(f"{RUN} printenv PYTHONPATH")
    assert in_a_fork(node, f"{RUN} gpuleash run -- {OTHER_PYTHON}") == ["/dev/null"] * 4


def test_a_zipped_gpuleash_works_alone_and_around_another(node, product):
    node.write("zipped.whl", product.wheel.read_bytes())
    zipped = f"PYTHONPATH=zipped.whl python -m {RUN}"
    assert "zipped.whl/gpuleash/" in node.ok(f"{zipped} printenv PYTHONPATH")
    assert in_a_fork(node, f"{zipped} {OTHER_PYTHON}") == ["/dev/null"] * 4
    assert in_a_fork(node, f"{zipped} python -I -m {RUN} {OTHER_PYTHON}") == ["/dev/null"] * 4


def test_an_install_that_pythonpath_cannot_name_is_reported_and_the_command_runs(node, product):
    node.write("a:b/zipped.whl", product.wheel.read_bytes())
    main = "import sys; sys.path.insert(0, 'a:b/zipped.whl'); from gpuleash.cli import main; sys.exit(main())"
    done = node.run("python -c \"$MAIN\" run --close-gpu-in-forks -- sh -c 'echo ${PYTHONPATH-unset}'", MAIN=main)
    assert (done.code, done.out) == (0, "unset")
    assert "a path with a colon" in done.err


def test_the_sitecustomize_has_none_of_the_syntax_that_old_pythons_refuse():
    source = (CHECKOUT / "src/gpuleash/leash/forks/sitecustomize.py").read_text()
    for each in ast.walk(ast.parse(source, feature_version=(3, 4))):
        assert not isinstance(each, (ast.JoinedStr, ast.Starred, ast.ImportFrom))
        assert not getattr(each, "returns", None) and not getattr(each, "annotation", None)
