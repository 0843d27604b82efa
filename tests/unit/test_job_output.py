"""Sweeps overlap, and a user is told once. So only a sweep that can reach the user may use up that one line."""

import pytest

from gpuleash.hooks import table
from gpuleash.kill import rule
from gpuleash.kill.timing import Timing
from gpuleash.model import Turn
from gpuleash.report.job_output import JobOutput
from gpuleash.scan.occasion import seen_by
from lab.scene import NOW, Disk, FakeHistory, process, scene, step


@pytest.mark.parametrize("other", [table.EPILOG, table.BEFORE_STEP], ids=lambda hook: hook.name)
@pytest.mark.parametrize(("mode", "line"), [("warn", "would end 1 process"), ("enforce", "will be ended")])
def test_another_jobs_sweep_leaves_the_line_to_the_hook_that_has_sruns_stderr(other, mode, line, capfd):
    snapshot, disk = scene(process(), step(), settings={"mode": mode}), Disk()
    decisions = tuple(rule.decide(snapshot))
    signals = tuple(Timing().plan(decisions, snapshot))

    def said_by(hook, sent=()):
        seen = seen_by(hook, snapshot)
        turn = Turn(snapshot=seen, decisions=decisions, owned=(), planned=signals, due=(), sent=sent, awaited=signals)
        output = JobOutput(FakeHistory(disk, lambda: NOW), hook)
        output.of_signals(turn)
        output.at_release(turn)
        return capfd.readouterr().out

    assert said_by(other.but(time=NOW, job=2), sent=signals) == ""
    assert line in said_by(snapshot.hook)
    assert said_by(snapshot.hook) == ""
