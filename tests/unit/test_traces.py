"""What is remembered of a process from one look to the next."""

import subprocess

from gpuleash.node import proc
from gpuleash.node.examine import Examiner


def test_a_trace_outlasts_a_look_that_missed_its_process_and_goes_with_the_process():
    """A look can miss one that is being adopted. With a new trace, it would seem woken by its parent's SIGTERM."""
    examiner = Examiner()
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as child:
        found = [proc.process(child.pid, proc.mark_of(child.pid) or 0)]
        key = examiner.examine(found)[child.pid].key
        first = examiner.traces[key].first
        examiner.examine([])
        examiner.examine(found)
        assert examiner.traces[key].first is first
    examiner.examine([])
    assert not examiner.traces
