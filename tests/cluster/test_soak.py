from types import SimpleNamespace

import pytest
from benchmarks import soak


def test_a_short_soak_finds_no_harm(boot):
    cluster = boot("GraceSeconds=3", soak.SLURM, prepare=soak.prepare)
    counts, findings = soak.soak(cluster, jobs=20, seed=1)
    assert findings == dict.fromkeys(findings, 0), cluster.records()
    assert counts["processes leaked"] >= 10 and counts["checkpoints"]


SPARED = {"event": "verdict", "time": "1970-01-01T00:00:10.000Z", "job": 1, "pid": 7, "reason": "on-jobs-gpu"}
SIGNALLED = {"event": "signal", "time": "1970-01-01T00:00:30.000Z", "pids": [7]}
# Job 1 had GPU 0, and job 2 finds it pinned at 20 s. The log, what the jobs said, and whether that is the stated limit.
FINDINGS = {
    "a leak that is ended later": ([SPARED, SIGNALLED], [], True),
    "a checkpoint that ends later": ([SPARED], ["saved 1 1 30"], True),
    "one that had ended": ([SPARED], ["saved 1 1 15"], False),
    "another job's": ([SPARED], ["saved 3 1 30"], False),
    "one that was not spared as in use": ([SPARED | {"reason": "kept-for-job"}], ["saved 1 1 30"], False),
    "a leak of a job that never had that GPU": ([SPARED | {"job": 3}, SIGNALLED], [], False),
}


@pytest.mark.parametrize("name", FINDINGS)
def test_only_what_was_spared_as_in_use_and_still_lived_excuses_a_pinned_gpu(name):
    events, said, expected = FINDINGS[name]
    cluster = SimpleNamespace(log=lambda kind: [event for event in events if event["event"] == kind])
    seen = [line.split() for line in ("free 1 0 5", "pinned 2 0 20", *said)]
    assert soak.pinned_within_the_limit(cluster, seen) == expected
