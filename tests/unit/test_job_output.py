"""Sweeps overlap, and a user is warned once. So only a sweep that can reach the user may use up that warning."""

import pytest

from gpuleash.hooks import table
from gpuleash.kill import rule
from gpuleash.model import Turn
from gpuleash.report.job_output import JobOutput
from lab.scene import NOW, Disk, FakeHistory, process, scene, step


@pytest.mark.parametrize("other", [table.EPILOG, table.BEFORE_STEP], ids=lambda hook: hook.name)
def test_another_jobs_sweep_leaves_the_warning_to_the_hook_that_has_sruns_stderr(other, capfd):
    snapshot, disk = scene(process(), step(), settings={"mode": "warn"}), Disk()
    decisions = tuple(rule.decide(snapshot))

    def said_by(hook):
        turn = Turn(snapshot=snapshot.but(hook=hook), decisions=decisions, owned=(), planned=(), due=())
        JobOutput(FakeHistory(disk, lambda: NOW), hook).at_release(turn)
        return capfd.readouterr().out

    assert said_by(other.but(time=NOW, job=2)) == ""
    assert "would end 1 process" in said_by(snapshot.hook)
    assert said_by(snapshot.hook) == ""
