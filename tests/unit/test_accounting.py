"""Which leftovers a sweep counts, of those that have gone by the time that it notes them."""

import pytest

from gpuleash.kill import rule
from gpuleash.model import TERM, Signal, Turn
from gpuleash.node import proc
from gpuleash.node.gpu_memory import Readings
from gpuleash.node.history import History
from gpuleash.report.accounting.leaks import Accounting
from gpuleash.report.log import Log
from lab.scene import NOW, job, process, scene, step


@pytest.mark.parametrize("signalled", [True, False], ids=["by its own signal", "by another sweep's"])
def test_a_leftover_that_went_before_it_was_noted(monkeypatch, signalled):
    """After a signal has been put off once, the loop signals first and notes later."""
    monkeypatch.setattr(proc, "is_alive", lambda *key: False)
    snapshot = scene(process(), step(), job(), call={"dry_run": True})
    (leftover,) = rule.decide(snapshot)
    sent = (Signal(leftover=leftover, kind=TERM, due=NOW),) * signalled
    turn = Turn(snapshot=snapshot, decisions=(leftover,), owned=(leftover,), planned=sent, due=sent, sent=sent)
    history, log = History(shared=False), Log(snapshot.settings, "node1", "after-step", writes=False)
    accounting = Accounting(history, Readings(history, pytest.fail), log, snapshot.hook)
    assert accounting.note(turn) == ({leftover.process.key} if signalled else set())
