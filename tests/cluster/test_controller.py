"""Asking the controller. Where a pyslurm that matches Slurm is installed, it has to give squeue's answers."""

import importlib.util
import json

import pytest

from lab.files import program_text
from lab.waiting import until

ASK = program_text(__file__, "controller_ask.py")
has_pyslurm = pytest.mark.skipif(not importlib.util.find_spec("pyslurm"), reason="pyslurm is not installed")


@pytest.fixture(params=["squeue", pytest.param("pyslurm", marks=has_pyslurm)])
def ask(request, cluster):
    command = f'python -c "$ASK" {request.param} "$WHAT"'
    return lambda what: json.loads(cluster.ok(command, "root", ASK=ASK, WHAT=what, SQUEUE_USERS="cleo"))


def test_job_states(cluster, ask):
    done, running, pending = cluster.run_empty_job(), cluster.allocate(), cluster.submit("true", options="--hold")
    expected = {done: ["COMPLETED", True], running: ["RUNNING", False], pending: ["PENDING", False]}
    expected[9999] = ["FORGOTTEN", True]
    for ids in (list(expected), *([job] for job in expected)):
        answers = ask(f"[(job, a.state, a.over) for job, a in controller.jobs({ids}).items()]")
        assert {job: rest for job, *rest in answers} == {job: expected[job] for job in ids}
    assert ask(f"controller.jobs([{done}])[{done}].ended > 0")
    assert ask("[(job, a.state) for job, a in controller.jobs_on('node1')[6001].items()]") == [[running, "RUNNING"]]


def test_drain_and_undrain(cluster, ask):
    ask("controller.drain('node1', 'gpuleash: pid 7, State=DOWN')")
    assert ask("['DRAIN' in (n := controller.node('node1')).flags, n.reason]") == [True, "gpuleash: pid 7, State=DOWN"]
    ask("controller.undrain('node1')")
    until(lambda: cluster.state() == "idle", "an idle node")


@pytest.mark.parametrize(
    "broken",
    ["raise ImportError('libslurmfull.so')", "import os; os.abort()", "import time; time.sleep(900)"],
    ids=["fails to import", "crashes", "hangs"],
)
def test_squeue_stands_in_for_a_broken_pyslurm(cluster, broken):
    cluster.write("/run/site/pyslurm.py", broken)
    cluster.ok("hold leak", SLURM_JOB_ID=9999)
    cluster.ok("hold live --gpu 1", SLURM_JOB_ID=cluster.allocate())
    assert "squeue stands in for pyslurm" in cluster.ok("gpuleash reap", "root", PYTHONPATH="/run/site")
    assert not cluster.pinned(0)
    assert cluster.untouched("live")
