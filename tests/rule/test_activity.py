"""What counts as work, and what is remembered of a process from one scan to the next."""

import pytest

from gpuleash.kill import activity
from gpuleash.kill.activity import Watch
from gpuleash.model import LONG_AGO
from lab.scene import GPU0, NOW, helper, nvml, process, scene


def watched(first, *scans):
    """The activity of a process that is first seen at NOW. Each scan has the seconds since then, and what changed."""
    watch = Watch()
    snapshot = watch.add_to(scene(first))
    for seconds, changes in scans:
        first = first.but(**changes)
        snapshot = watch.add_to(scene(first, now=NOW + seconds))
    return activity.of(first, snapshot)


# After these scans: whether it has worked, since when it has been idle, and since when it has only polled.
TABLE = {
    "nothing": ([(1, {})], (False, 0, 0)),
    "a write": ([(1, {"written": 1}), (2, {})], (True, 1, 1)),
    "a wait for a disk": ([(1, {"waits_for_work": True}), (2, {"waits_for_work": False})], (True, 1, 1)),
    "CPU time": ([(1, {"cpu": 9}), (2, {})], (True, 1, 1)),
    "a little CPU time": ([(1, {"cpu": 8.25}), (2, {})], (False, 1, 1)),
    "the same, between quick scans": ([(0.25, {"cpu": 8.0625}), (0.5, {})], (False, 0.25, 0.25)),
    "the same, spread over two seconds": ([(2, {"cpu": 8.0625})], (False, 0, 0)),
    "the same, over several quick scans": ([(0.25, {"cpu": 8.04}), (0.5, {"cpu": 8.08})], (False, 0.5, 0.5)),
    "a burst after a long rest": ([(1, {}), (2, {}), (3, {}), (4, {"cpu": 8.0625})], (False, 4, 4)),
    "a helper thread that wakes": ([(0.25, {"cpu": 8.02}), (1, {"cpu": 8.04}), (1.5, {"cpu": 8.08})], (False, 0, 0)),
    "a trickle that adds up": ([(4, {"cpu": 8.15}), (8, {"cpu": 8.3})], (True, 0, 0)),
    "a main thread that wakes": ([(1, {"wakes": 2}), (2, {})], (False, 1, 0)),
    "any thread, where wakes are not counted": ([(1, {"wakes": None, "cpu": 8.01}), (2, {})], (False, 1, 0)),
    "a new socket": ([(1, {"sockets": frozenset({1})}), (2, {})], (False, 0, 1)),
    "what cannot be read": ([(1, {"unseen": "denied"})], (False, 1, 1)),
    "another process with the same pid": ([(1, {"written": 1}), (2, {"start": 9000})], (False, 2, 2)),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLE)
def test_what_counts(name):
    scans, expected = TABLE[name]
    found = watched(process(cpu=8.0), *scans)
    assert (found.has_worked, found.idle_since - NOW, found.only_polls_since - NOW) == expected


@pytest.mark.parametrize(
    ("first", "expected"),
    [(helper(), NOW + 1), (process(), LONG_AGO), (helper(unseen="denied"), LONG_AGO), (helper(exiting=True), LONG_AGO)],
    ids=["with no GPU", "with one", "unreadable", "exiting"],
)
def test_it_is_seen_to_open_a_gpu_only_if_it_surely_had_none(first, expected):
    assert watched(first, (1, {"devices": GPU0}), (2, {})).opened_gpu_at == expected


def test_what_had_no_gpu_is_of_the_closing_step_and_of_earlier_scans():
    watch = Watch()
    assert watch.add_to(scene(helper(), process(), helper(102, of=2))).had_no_gpu == frozenset()
    watch.add_to(scene(helper(103)))
    assert watch.add_to(scene(process(101))).had_no_gpu == {helper().key, helper(103).key}


def test_a_worker_whose_files_were_half_closed_when_it_was_read_is_not_taken_for_a_daemon():
    watch, monitor = Watch(), process(101, devices=frozenset({"nvidia7"}))
    worker = process(forked=True, devices=frozenset({"nvidia7", "nvidia-uvm"}))
    watch.add_to(scene(worker, monitor, **nvml(unexplained=[0])))
    assert watch.add_to(scene()).had_no_gpu == {monitor.key}


def test_a_process_that_has_not_been_watched_is_busy_until_now():
    assert activity.of(process(), scene(now=NOW + 9)).idle_since == NOW + 9


def test_a_process_that_is_seen_in_every_scan_is_remembered_for_as_long_as_the_sweep_lasts():
    watch = Watch()
    for seconds in (0, 4, 8):
        watch.add_to(scene(process(), now=NOW + seconds))
    watch.add_to(scene(now=NOW + 9))
    assert watch.add_to(scene(process(), now=NOW + 10)).activity[process().key].idle_since == NOW


def test_activity_outlasts_a_scan_that_missed_its_process_and_goes_with_the_process():
    """A scan can miss one that is being adopted. If it were new, it would seem woken by its parent's SIGTERM."""
    watch = Watch()
    watch.add_to(scene(process()))
    watch.add_to(scene(now=NOW + 1))
    assert watch.add_to(scene(process(), now=NOW + 2)).activity[process().key].idle_since == NOW
    assert not watch.add_to(scene(now=NOW + 7)).activity
