"""Settings, records and connections are read again just before each signal, and what they then say can only spare."""

import pytest

from gpuleash.model import TERM
from lab.scene import ANA, EPILOG, NOW, Disk, FakeSweep, connect, helper, job, process, scene, schedule, step

OVERDUE = process(), step(ended=50.0), job(ended=50.0)
BRAKES = {
    "Mode=warn": {"settings": {"mode": "warn"}},
    "Mode=audit": {"settings": {"mode": "audit"}},
    "Mode=off": {"settings": {"mode": "off"}},
    "ExemptUsers=ana": {"settings": {"exempt_users": ("ana",)}, "exempt_as": {ANA: {"ana": True}}},
    "ExemptUsers=@ana": {"settings": {"exempt_users": ("@ana",)}, "exempt_as": {ANA: {"@ana": True}}},
    "an ExemptUsers that cannot be looked up": {"settings": {"exempt_users": ("ana",)}},
    "ExemptPrograms": {"settings": {"exempt_programs": ("/bin/python",)}},
}


def one_turn(snapshot, reread):
    """The pids that get a signal, and the notes that are left."""
    sent, disk = [], Disk()
    FakeSweep(disk, lambda: NOW, lambda pid, *rest: sent.append(pid) or True).turn(snapshot, reread)
    return sent, disk.notes


def test_with_no_change_the_signal_is_sent():
    sent, notes = one_turn(scene(*OVERDUE, **EPILOG), scene(*OVERDUE, **EPILOG))
    assert sent == [100]
    assert (*process().key, TERM) in notes


@pytest.mark.parametrize("brake", BRAKES)
def test_a_brake_between_the_scan_and_the_signal_stops_it_and_leaves_no_note_of_one(brake):
    sent, notes = one_turn(scene(*OVERDUE, **EPILOG), scene(*OVERDUE, **EPILOG | BRAKES[brake]))
    assert sent == []
    assert (*process().key, TERM) not in notes


@pytest.mark.parametrize("brake", BRAKES)
def test_a_brake_during_the_grace_stops_the_first_signal(brake):
    assert schedule(process(), step(), later={2: BRAKES[brake]}, scans=(5, 31)) == {}


@pytest.mark.parametrize("brake", BRAKES)
def test_a_brake_after_sigterm_stops_sigkill(brake):
    assert schedule(process(), step(), later={6: BRAKES[brake]}, scans=(31,)) == {100: [("TERM", 5)]}


def test_a_job_that_has_just_begun_keeps_what_works_for_it():
    things = process(job=2), process(101), *OVERDUE[1:]
    assert one_turn(scene(*things, **EPILOG), scene(*things, job(2, began=NOW), **EPILOG))[0] == [101]


def test_a_client_that_has_just_called_keeps_its_server():
    def node(*calls):
        things, options = connect(*OVERDUE, helper(of=2), step(2, 2), job(2), calls=calls, listening=[100], **EPILOG)
        return scene(*things, passed_over=[101], **options)

    assert one_turn(node(), node())[0] == [100]
    assert one_turn(node(), node((101, 100)))[0] == []


def test_a_record_that_has_gone_stops_the_signal():
    assert one_turn(scene(*OVERDUE, **EPILOG), scene(process(), **EPILOG))[0] == []


def test_the_last_check_adds_no_signal():
    things = *OVERDUE, process(101, of=2), step(2, 2, 50.0, keep=True)
    assert one_turn(scene(*things, job(2), **EPILOG), scene(*things, job(2, 50.0), **EPILOG))[0] == [100]


def test_a_scan_that_has_gone_stale_is_made_again_before_a_signal_and_only_once():
    sent = []
    sweep = FakeSweep(Disk(), lambda: NOW + 1, lambda pid, *rest: sent.append(pid) or True)
    sweep.turn(scene(*OVERDUE, **EPILOG))
    assert (sent, sweep.pause) == ([], 0)
    sweep.turn(scene(*OVERDUE, **EPILOG))
    assert sent == [100]


def test_a_leftover_is_noted_before_its_signal_even_after_a_stale_scan():
    order = []
    sweep = FakeSweep(Disk(), lambda: NOW + 1, lambda pid, *rest: order.append(f"signal {pid}") or True)
    sweep.turn(scene(*OVERDUE, **EPILOG))
    sweep.take_note = lambda turn: order.extend(f"note {each.process.pid}" for each in turn.owned)
    sweep.turn(scene(process(101), *OVERDUE[1:], **EPILOG))
    assert order == ["note 101", "signal 101"]
