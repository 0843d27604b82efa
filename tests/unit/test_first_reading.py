"""How long a sweep waits for NVML's first reading, on a clock that only waiting moves."""

import math
from types import SimpleNamespace

import pytest

from gpuleash.node import gpu_memory, proc
from gpuleash.node.history import History
from gpuleash.node.nvml import LATE, Gpu, Unavailable


class Helper:
    """It answers at the time `answers_at`. It wants a CPU until `blocks_at`."""

    pid, is_asked, asked_at, now = 50, True, 0.0, 0.0

    def __init__(self, blocks_at, answers_at):
        self._blocks_at, self._answers_at = blocks_at, answers_at

    def stat(self, pid):
        return SimpleNamespace(start=1, state="R" if self.now < self._blocks_at else "D")

    def is_ready(self, within):
        self.now = min(self.now + max(within, 0), self._answers_at)
        return self.now == self._answers_at

    def read(self, seconds):
        if not self.is_ready(seconds):
            raise Unavailable(LATE)
        return [Gpu(0)]

    def ask(self):
        pass

    def close(self):
        pass


# When the helper blocks and answers, and then whether the sweep has a reading, and when it goes on.
TABLE = {
    "it answers at once": (0, 0.1, True, 0.1),
    "it waits long for a CPU": (4, 4, True, 4),
    "it hangs": (0, math.inf, False, 1.5),
    "it hangs after a slow start": (2, math.inf, False, 3.5),
    "it spins": (math.inf, math.inf, False, 5),
}


@pytest.fixture
def readings(monkeypatch):
    def make(helper, notice):
        monkeypatch.setattr(gpu_memory, "Nvml", lambda: helper)
        monkeypatch.setattr(proc, "stat", helper.stat)
        monkeypatch.setattr(proc, "now", lambda: helper.now)
        return gpu_memory.Readings(History(shared=False), notice)

    return make


@pytest.mark.parametrize("what", TABLE)
def test_only_a_helper_that_is_getting_on_is_given_longer(readings, what):
    blocks_at, answers_at, has_reading, goes_on_at = TABLE[what]
    helper, notices = Helper(blocks_at, answers_at), []
    nvml = readings(helper, notices.append)
    assert bool(nvml.first()) == has_reading
    assert helper.now == pytest.approx(goes_on_at, abs=0.1)
    nvml.close()
    assert bool(notices) != has_reading


def test_a_late_answer_is_used_when_it_comes(readings):
    nvml = readings(helper := Helper(0, 20), pytest.fail)
    assert not nvml.first() and nvml.is_awaited
    helper.now = 20
    nvml.poll()
    assert nvml.latest and not nvml.is_awaited
    nvml.close()


def test_an_answer_is_not_awaited_for_ever(readings):
    nvml = readings(helper := Helper(0, math.inf), pytest.fail)
    nvml.first()
    helper.now = gpu_memory.LATEST_SECONDS
    assert not nvml.is_awaited
