"""Is a use over? Ana's job 1 has left a server on GPU 0. Her job 2 is connected to it, and ben's job 3 starts."""

import pytest

from gpuleash.hooks import table
from gpuleash.model import CLAIMED, IN_USE, Site
from lab.scene import (
    ALL_GPUS,
    ANA,
    BEN,
    GPU0,
    GPU1,
    NOW,
    SITE,
    connect,
    decisions,
    helper,
    job,
    noted,
    nvml,
    process,
    scene,
    schedule,
    step,
    stepd,
)

SERVER = process(devices=ALL_GPUS)
BENS = job(3, uid=BEN, began=NOW, gpus="0")
THINGS = SERVER, step(keep=True), job(ended=50.0, gpus="0"), job(2, began=30.0), helper(200, of=0, job=2), BENS
PROLOG = {"hook": table.PROLOG, "call": {"job": 3, "step": None}, "waiting_job": 3}
LATER = {"hook": table.HEALTH, "call": {"job": None, "step": None}, "waiting_job": None}
LISTED, HOST_PIDS = nvml({100: [0]}), nvml(unexplained=[0])
MIG, MIXED = {"site": Site(gres=True, minors=(0, 0, 1, 1))}, {"site": SITE.but(minors=None)}
ANAS_OWN_GPU = job(2, began=30.0, gpus="1")
CLEO = 1002

# Whether ben's job ends the use.
TABLE = {
    "ben has its GPU": ([], LISTED, True),
    "also once his job runs": ([step(3, 3, None, uid=BEN), stepd(3)], LISTED | LATER, True),
    "he has another": ([BENS.but(gpus="1")], LISTED, False),
    "he has none": ([BENS.but(gpus="")], LISTED, False),
    "it is ana who has it": ([BENS.but(uid=ANA)], LISTED, False),
    "ana has a shard of it too": ([job(2, gpus="0")], LISTED, False),
    "it only has that GPU open": ([], nvml({100: [1]}), False),
    "it is on that GPU and on ana's": ([ANAS_OWN_GPU], nvml({100: [0, 1]}), True),
    "it is on ben's GPU, which its job never had": ([BENS.but(gpus="1")], nvml({100: [1]}), True),
    "there is no NVML": ([], {}, False),
    "NVML cannot read that GPU": ([], nvml(unread=[0]), False),
    "its job runs on": ([job(gpus="1"), step()], LISTED | {"hook": table.AFTER_STEP, "call": {}}, False),

    # NVML does not list it
    "ben's GPU is not empty": ([], HOST_PIDS, True),
    "it is empty": ([ANAS_OWN_GPU], nvml(unexplained=[1]), False),
    "the memory may be ben's own by now": ([], HOST_PIDS | LATER, False),
    "or that of his earlier step": ([step(3, 3, uid=BEN)], HOST_PIDS, False),
    "not that of the step that waits": (
        [step(3, 3, None, uid=BEN), stepd(3)], HOST_PIDS | {"hook": table.BEFORE_STEP, "call": {"job": 3, "step": 3}},
        True,
    ),
    "it was there before he began": ([], HOST_PIDS | LATER | {"history": noted(CLAIMED, SERVER, job=3)}, True),
    "before another job did": ([], HOST_PIDS | LATER | {"history": noted(CLAIMED, SERVER, job=9)}, False),
    "the memory may be a third user's, who shares the GPU": ([job(4, uid=CLEO, gpus="0")], HOST_PIDS, False),
    "or whose GPUs are not known": ([job(4, uid=CLEO, gpus="?")], HOST_PIDS, False),
    "not if she has another": ([job(4, uid=CLEO, gpus="1")], HOST_PIDS, True),
    "it may be that of a leak which is about to go": ([process(101, devices=GPU0)], HOST_PIDS, False),

    # Pins do not say which of Slurm's indexes it is on
    "ben has the MIG instance that its job had": ([], LISTED | MIG, True),
    "he has the other": ([BENS.but(gpus="1")], LISTED | MIG, False),
    "ana has the other": ([ANAS_OWN_GPU], LISTED | MIG, True),
    "and a daemon may have started it for her": (
        [ANAS_OWN_GPU, helper(), SERVER.but(ppid=101, start=process(started=40).start)], LISTED | MIG, False,
    ),
    "not if the daemon is newer than her job": (
        [job(2, gpus="1"), helper(), SERVER.but(ppid=101, start=process(started=40).start)], LISTED | MIG, True,
    ),
    "it began after its own job": ([job(2, gpus="1"), process(started=60)], LISTED | MIG, False),
    "its environment names her job": ([ANAS_OWN_GPU, SERVER.but(job=2)], LISTED | MIG, False),
    "which has no GPU": ([SERVER.but(job=2)], LISTED | MIG, True),
    "it is on another device": ([], nvml({100: [1]}) | MIG, False),
    "ben has the index that its job had, of mixed models": ([], LISTED | MIXED, True),
    "he has another index": ([BENS.but(gpus="1")], LISTED | MIXED, False),
    "only its environment says which index its job had": (
        [job(ended=50.0, uid=None), SERVER.but(gpus="0")], LISTED | MIXED, True,
    ),
}  # fmt: skip


def with_client(*things, **options):
    return connect(*THINGS, *things, calls=[(200, 100)], **PROLOG | options)


@pytest.mark.parametrize("name", TABLE)
def test_whether_the_use_is_over(name):
    things, options, is_over = TABLE[name]
    things, options = with_client(*things, **options)
    found = decisions(scene(*things, **options))[100]
    expected = ("end", 3, 2) if is_over else ("spare", None, None)
    assert (found.action, found.claimed_by, found.lost_use and found.lost_use.job) == expected


def test_it_takes_its_supervisor_along_and_leaves_a_daemon_to_its_other_work():
    shell, daemon, other = helper(102, ppid=101), helper(), process(103, ppid=101, devices=GPU1, started=40)
    things, options = with_client(
        SERVER.but(ppid=102), shell, daemon, other, ANAS_OWN_GPU, listening=[101], **nvml({100: [0], 103: [1]})
    )
    found = decisions(scene(*things, **options))
    assert [found[pid].action for pid in (100, 102, 101, 103)] == ["end", "end", "spare", "spare"]


@pytest.mark.parametrize("history", [{}, noted(IN_USE, SERVER, 50.0)], ids=["first seen now", "seen in use"])
def test_it_has_a_whole_grace_from_the_claim(history):
    things, options = with_client(**LISTED)
    assert schedule(*things, history=history, **options)[100][0] == ("TERM", 30)


def test_a_claim_on_unlisted_memory_holds_after_the_job_has_gone_ahead():
    things, options = with_client(**HOST_PIDS)
    assert schedule(*things, later={10: {"waiting_job": None}}, **options)[100][0] == ("TERM", 30)


def test_the_use_comes_back_if_the_other_user_leaves_first():
    things, options = with_client(**LISTED)
    assert schedule(*things, later={10: {"things": [BENS.but(ended=NOW + 10)]}}, **options) == {}
