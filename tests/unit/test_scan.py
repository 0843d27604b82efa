import subprocess

from gpuleash.node import proc
from gpuleash.scan.walk import Walk


def test_a_fork_that_was_under_way_while_proc_was_listed_is_found(monkeypatch):
    """Its parent has exited since, and it has not yet had a CPU to fork on in its turn."""
    parent = subprocess.Popen("true")
    parent.wait()
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as child:
        monkeypatch.setattr(proc, "pids", lambda: [parent.pid])
        monkeypatch.setattr(proc, "last_pid", lambda: child.pid)
        scan = Walk()
        scan.run({}, frozenset(), frozenset(), lambda uid: True, everything=True)
    assert child.pid in scan.found and scan.complete
