"""Pids are reused or wrap around, and the kernel or PID 1 is not what it usually is."""

import os
import re

import pytest

from cluster.scenes import wait_sweeps
from lab.files import program_text
from lab.waiting import until

NEXT_PID = "/proc/sys/kernel/ns_last_pid"

# A seccomp filter that fails pidfd_send_signal (424) and pidfd_open (434), which slurmd then hands down.
WITHOUT_PIDFDS = program_text(__file__, "without_pidfds.py")

# The leftover dies, and another process gets its pid, just after the sweep has chosen it.
REUSE = program_text(__file__, "reap_with_a_reused_pid.py")


@pytest.mark.parametrize("pidfds", [True, False], ids=["with pidfds", "without"])
def test_a_pid_that_is_reused_between_scan_and_signal_is_not_signalled(cluster, pidfds):
    cluster.configure("Mode=audit")
    cluster.complete("hold leak")
    wait_sweeps(cluster)  # One that still watched the leak would end it, once the settings allow that.
    cluster.configure("GraceSeconds=0")
    cluster.write("filter.py", WITHOUT_PIDFDS)
    cluster.ok(f'{"python filter.py 38" * (not pidfds)} python -c "$REUSE"', "root", REUSE=REUSE)
    assert cluster.pid("heir") == cluster.pid("leak")
    assert cluster.untouched("heir")


@pytest.mark.parametrize("errno", [38, 1], ids=["ENOSYS", "EPERM"])
def test_without_pidfds(boot, errno):
    cluster = boot(
        prepare=lambda node: node.write("/run/filter.py", WITHOUT_PIDFDS),
        slurmd=f"python /run/filter.py {errno} slurmd",
    )
    assert "Errno" in cluster.run("srun python -c 'import os; os.pidfd_open(1)'").err
    cluster.complete("srun hold leak --stubborn; srun flock -xn /dev/nvidia0 true")


def test_pid_1_never_reaps(boot):
    cluster = boot("GraceSeconds=1 KillWaitSeconds=1", reaps=False)
    job = cluster.complete("srun hold leak --stubborn --workers 3; srun flock -xn /dev/nvidia0 true; hold late")
    assert cluster.status(cluster.pid("leak"), "State").startswith("Z")
    assert (cluster.pinned(), cluster.log("survivor")) == (False, [])
    cluster.run_empty_job()
    until(lambda: not any(name.startswith(f"steps/{job}.") for name in cluster.records()), "its records to go")


@pytest.mark.parametrize("lap", [False, True], ids=["wrap", "whole lap"])
def test_a_leftover_is_found_when_pids_wrap_around_during_its_step(cluster, lap):
    """After a whole lap, the newest pid is again just past the step's first, and the leftover's is not between."""
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 14):  # Before that, it is the host's.
        cluster.ok("echo 8192 >/proc/sys/kernel/pid_max", "root")
    top = int(cluster.ok("cat /proc/sys/kernel/pid_max"))
    if lap and top > 65536:
        pytest.skip(f"a lap of {top} pids takes too long")
    cluster.ok(f"echo {5000 if lap else top - 200} >{NEXT_PID}", "root")
    spin = "import os, threading as t\nwhile not ({}): (n := t.Thread()).start(); n.join(); pid = n.native_id"
    first = spin.format("globals().get('pid', 9999) in range(1000, 2000)")
    second = spin.format("globals().get('pid', 0) > os.getpid() + 20") if lap else ""
    job = cluster.allocate()
    step = 'python3 -c "$FIRST"; hold leak --exec /bin/sleep 900; exec python3 -c "$SECOND"'
    cluster.ok(f"srun --jobid={job} sh -c '{step}'", FIRST=first, SECOND=second)
    assert cluster.pid("leak") < 5000
    cluster.ok(f"srun --jobid={job} flock -xn /dev/nvidia0 true")
