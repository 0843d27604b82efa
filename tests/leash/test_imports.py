"""The library is light enough to import into any training script."""

SWEEP = {f"gpuleash.{name}" for name in ("scan.full", "report", "hooks.entry", "cli")}
HEAVY = {"torch", "numpy", "psutil", "pynvml", "pyslurm", "rich"}


def test_using_the_library_imports_neither_torch_nor_the_sweep(node, program):
    user = """
        leash.tie_to_launcher()
        leash.tie_workers()
        leash.worker_init()(0)
        with leash.launch(["hold", "left"]) as job:
            job.wait()
        print(*sys.modules)
    """
    loaded = set(node.ok(f"{program(user)}; exit").split())
    assert "gpuleash.leash" in loaded
    assert not loaded & (SWEEP | HEAVY)


def test_the_keeper_does_without_them_too(node):
    loaded = set(node.ok("python -c 'import sys, gpuleash.leash.keeper; print(*sys.modules)'").split())
    assert "gpuleash.kill" in loaded
    assert not loaded & (SWEEP | HEAVY)


def test_the_import_alone_changes_no_handler_and_starts_no_thread(node):
    show = "print([line for line in open('/proc/self/status') if line.startswith(('Threads', 'SigC', 'SigI', 'SigB'))])"
    assert node.ok('python -c "import gpuleash.leash; $SHOW"', SHOW=show) == node.ok('python -c "$SHOW"', SHOW=show)
