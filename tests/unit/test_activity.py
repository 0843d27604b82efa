"""What is remembered of a process from one scan to the next."""

from gpuleash.kill.activity import Watch
from lab.scene import NOW, process, scene


def test_activity_outlasts_a_scan_that_missed_its_process_and_goes_with_the_process():
    """A scan can miss one that is being adopted. If it were new, it would seem woken by its parent's SIGTERM."""
    watch = Watch()
    watch.add_to(scene(process()))
    watch.add_to(scene(now=NOW + 1))
    assert watch.add_to(scene(process(), now=NOW + 2)).activity[process().key].idle_since == NOW
    assert not watch.add_to(scene(now=NOW + 7)).activity
