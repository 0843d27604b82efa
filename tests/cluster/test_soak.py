import functools
import random

import pytest
from benchmarks import soak

from lab.nvml import HABITS


def test_a_short_soak_finds_no_harm(boot):
    prepare = functools.partial(soak.prepare, habits=["a GB200"])
    cluster = boot(soak.SETTINGS.format(scope="gpu"), soak.SLURM, prepare=prepare)
    counts, findings = soak.soak(cluster, jobs=20, seed=1, scope="gpu")
    assert findings == dict.fromkeys(findings, 0), cluster.records()
    assert counts["processes leaked"] >= 10 and counts["checkpoints"]


def test_two_thousand_jobs_meet_every_habit():
    nodes = range(2000 // soak.JOBS_PER_NODE)
    assert {habit for number in nodes for habit in soak.habits_of(number, random.Random(number))} == set(HABITS)


# Job 1 of uid 7 calls pid 9 at 10 s. What else the jobs said, and whether that explains the pinned GPU.
FINDINGS = {
    "its own user's server": (["pinned 2 7:9 20"], True),
    "whose client has only just gone": (["hung-up 1 1 19", "pinned 2 7:9 20"], True),
    "whose client went long ago": (["hung-up 1 1 11", "pinned 2 7:9 40"], False),
    "before it had a client": (["pinned 2 7:9 5"], False),
    "another user's server": (["pinned 2 8:9 20"], False),
    "another process": (["pinned 2 7:10 20"], False),
    "the server and another": (["pinned 2 7:9,10 20"], False),
}


@pytest.mark.parametrize("name", FINDINGS)
def test_only_a_connection_of_the_same_user_explains_a_pinned_gpu(name):
    said, expected = FINDINGS[name]
    assert soak.pinned_by_a_server_in_use([line.split() for line in ("connected 1 7:9 10", *said)]) == expected
