"""What a sweep counts, while other sweeps end leftovers and tidy the history beside it."""

import pytest

from gpuleash.kill import rule
from gpuleash.model import TERM, Signal, Turn
from gpuleash.node import proc
from gpuleash.node.gpu_memory import Readings
from gpuleash.node.history import History
from gpuleash.report.accounting.leaks import Accounting
from gpuleash.report.log import Log
from lab.scene import NOW, job, process, scene, step

SNAPSHOT = scene(process(), step(), job(), call={"dry_run": True})
LEFTOVER = rule.decide(SNAPSHOT)[0].but(enforced=True)
FOUND = Turn(snapshot=SNAPSHOT, decisions=(LEFTOVER,), owned=(LEFTOVER,), planned=(), due=())


@pytest.fixture
def accounting():
    history, log = History(shared=False), Log(SNAPSHOT.settings, "node1", "after-step", writes=False)
    return Accounting(history, Readings(history, pytest.fail), log, SNAPSHOT.hook)


@pytest.mark.parametrize("alive", [True, False])
def test_a_leftover_that_went_before_it_was_noted_may_have_been_counted_by_another(monkeypatch, accounting, alive):
    monkeypatch.setattr(proc, "is_alive", lambda *key: alive)
    assert accounting.note(FOUND) == ({LEFTOVER.process.key} if alive else set())


@pytest.mark.parametrize("outcome", ["ended", "finished"])
def test_a_sweep_knows_whom_it_signalled_with_no_note_of_that_in_the_history(monkeypatch, accounting, outcome):
    monkeypatch.setattr(proc, "is_alive", lambda *key: True)
    accounting.note(FOUND)
    accounting.note_signals(FOUND.but(sent=(Signal(leftover=LEFTOVER, kind=TERM, due=NOW),) * (outcome == "ended")))
    monkeypatch.setattr(proc, "is_alive", lambda *key: False)
    gone = FOUND.but(decisions=(), owned=())
    accounting.note(gone)
    accounting.count(gone, but=(), last=True)
    assert accounting.outcomes == {LEFTOVER.process.key: outcome}
