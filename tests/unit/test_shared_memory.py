"""Leaks on one GPU count each MiB once, in whatever order their sweeps read and count."""

import itertools

import pytest

from gpuleash.node import gpu_memory, proc, records
from gpuleash.node.nvml import Gpu
from gpuleash.report.accounting.release import Verifier
from gpuleash.report.accounting.shared_memory import SharedMemory

SIZES = {1: 1000, 2: 2000, 3: 4000}  # By owner. Their makers are dead, so NVML explains none of it.


class Readings:
    def __init__(self, pinned):
        self._pinned = pinned
        self.read(0)

    def read(self, seconds):
        self.as_of, self.latest = proc.now(), [Gpu(0, used_mib=sum(self._pinned.values()))]
        return self.latest


@pytest.fixture
def sweep(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "ROOT", str(tmp_path))

    def begin(owner, pinned):
        nvml = Readings(pinned)
        verifier = Verifier(nvml, SharedMemory(shared=True), pytest.fail)
        verifier.note_before(owner, {100: {"nvidia0"}})

        def count(gone_at=0):
            nvml.read(0)
            return verifier.releases(owner, gone_at)[0]

        return count

    return begin


@pytest.mark.parametrize("order", list(itertools.permutations(SIZES)))
def test_each_leak_counts_what_came_back_with_it(sweep, order):
    pinned = dict(SIZES)
    counts = {owner: sweep(owner, pinned) for owner in SIZES}
    for owner in order:
        del pinned[owner]
        assert counts[owner]().reclaimed_mib == SIZES[owner]


def test_leaks_that_go_together_count_it_once(sweep):
    pinned = dict(SIZES)
    counts = [sweep(owner, pinned) for owner in SIZES]
    pinned.clear()
    assert [count().reclaimed_mib for count in counts] == [7000, 0, 0]


def test_a_later_leak_counts_afresh(sweep):
    for owner, mib in SIZES.items():
        pinned = {owner: mib}
        count = sweep(owner, pinned)
        pinned.clear()
        assert count().reclaimed_mib == mib


def test_an_audit_counts_what_is_held_once_and_leaves_it_to_be_reclaimed(sweep):
    pinned = dict(SIZES)
    *audits, enforced = (sweep(owner, pinned) for owner in SIZES)
    assert [audit(None).held_mib for audit in audits] == [7000, 0]
    del pinned[3]
    assert enforced().reclaimed_mib == 4000


def test_a_neighbour_that_is_dying_does_not_hide_what_came_back(monkeypatch):
    running, nvml = {100, 200}, Readings({})
    monkeypatch.setattr(gpu_memory, "is_running", running.__contains__)
    nvml.latest = [Gpu(0, used_mib=3000, blamed=((100, 1000), (200, 2000)))]
    verifier = Verifier(nvml, SharedMemory(shared=False), pytest.fail)
    verifier.note_before(1, {100: {"nvidia0"}})
    running.clear()
    nvml.latest = [Gpu(0, used_mib=2000, blamed=((200, 2000),))]
    (release,) = verifier.releases(1, gone_at=0)
    assert (release.reclaimed_mib, release.released) == (1000, True)


@pytest.mark.parametrize("looks", range(3))
def test_a_neighbour_that_dies_as_the_memory_is_counted_changes_nothing(monkeypatch, looks):
    nvml = Readings({})
    monkeypatch.setattr(gpu_memory, "is_running", lambda pid: True)
    nvml.latest = [Gpu(0, used_mib=3008, blamed=((100, 1000), (200, 2000)))]
    verifier = Verifier(nvml, SharedMemory(shared=False), pytest.fail)
    verifier.note_before(1, {100: {"nvidia0"}})
    alive = iter([True] * looks)
    monkeypatch.setattr(gpu_memory, "is_running", lambda pid: next(alive, False))
    nvml.latest = [Gpu(0, used_mib=2008, blamed=((200, 2000),))]
    assert verifier.releases(1, gone_at=0)[0].reclaimed_mib == 1000


def test_a_holder_that_died_just_after_the_reading_held_its_memory_once(monkeypatch):
    nvml = Readings({})
    monkeypatch.setattr(gpu_memory, "is_running", lambda pid: False)
    nvml.latest = [Gpu(0, used_mib=1000, blamed=((100, 1000),))]
    verifier = Verifier(nvml, SharedMemory(shared=False), pytest.fail)
    verifier.note_before(1, {100: {"nvidia0"}})
    assert verifier.releases(1, gone_at=None)[0].held_mib == 1000


def test_ranks_that_die_one_after_the_other_count_it_once(monkeypatch):
    running, nvml, shared = {200}, Readings({}), SharedMemory(shared=False)
    monkeypatch.setattr(gpu_memory, "is_running", running.__contains__)
    first, second = (Verifier(nvml, shared, pytest.fail) for _ in range(2))
    nvml.latest = [Gpu(0, used_mib=3000, blamed=((100, 1000), (200, 2000)))]
    first.note_before(1, {101: {"nvidia0"}})
    running.clear()
    second.note_before(2, {201: {"nvidia0"}})
    nvml.latest = [Gpu(0, used_mib=2000, blamed=((200, 2000),))]
    releases = first.releases(1, gone_at=0)
    nvml.latest = [Gpu(0, used_mib=0)]
    releases += second.releases(2, gone_at=0)
    assert sum(release.reclaimed_mib for release in releases) == 3000
