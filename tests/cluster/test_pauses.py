"""Idle is not finished. Only what is known to be useless is hurried."""

import shlex

import pytest

from cluster.scenes import FOR_EVER, act, step
from lab.waiting import until

WORK = {  # How each leaves its task, and what it does once the task is over. An idle one would go after 5 s.
    "unix-peer": ("detach()", "call('store', 'sleep(8)')"),
    "tcp-peer": ("detach()", "call('7000', 'sleep(8)')"),
    "forked-peer": ("fork(); link = call('7000')", "link.sendall(b'sleep(8)\\n'); link.recv(1)"),
    "child": ("detach()", "start('its-child', 'ready(); write(8)').wait()"),
    "grandchild": ("detach()", "os.system('act its-grandchild compute\\\\(8\\\\); true')"),
    "computes": ("detach()", "compute(8)"),
    "long-pause": ("detach()", "write(unless='seen'); write(0.1); sleep(6); write(0.1)"),
    "first-pause": ("detach()", "sleep(3); write(1)"),
    "forked-pauses": ("fork()", "write(3); [(sleep(1), write(0.1)) for _ in range(4)]"),
    "listens": ("detach(); listen('7001')", "write(8)"),
}
ENDINGS = {
    "a step's crash": lambda script: step(f"{script}; kill -KILL $$") + "; true",
    "a batch script's exit": str,
    "gpuleash run": lambda script: f"gpuleash run -- bash -c {shlex.quote(script)}",
}


def complete_once_seen(cluster, script):
    """Only work that gpuleash has seen earns a long pause, and a busy node is late with its first look."""

    def is_watched():
        verdicts = [event for event in cluster.log("verdict") if event["action"] == "end"]
        return verdicts or "gpuleash: waiting for" in cluster.read(f"slurm-{job}.out")

    job = cluster.submit(script)
    until(is_watched, "a first look at the leftovers")
    cluster.write("seen", "")
    cluster.wait_gone(job)
    assert cluster.job_state(job) == "COMPLETED"


@pytest.mark.parametrize("ending", ENDINGS)
def test_work_that_pauses_or_waits_finishes_with_no_signal(boot, ending):
    cluster = boot("GraceSeconds=60")
    cluster.ok(act("store", "detach(); listen('store'); listen('7000'); ready(); idle()"), "ben")
    actors = [act(name, f"{how}; gpu(); ready(); until('go'); {work}; done()") for name, (how, work) in WORK.items()]
    complete_once_seen(cluster, ENDINGS[ending]("\n".join([*actors, "touch go"])))
    assert [name for name in WORK if cluster.signals(name) or not cluster.exists(f"{name}.done")] == []


def test_work_with_no_gpu_finishes_in_the_background_with_no_signal(boot):
    cluster = boot("GraceSeconds=60 Scope=all")
    cluster.ok(act("store", "detach(); listen('store'); listen('7000'); ready(); idle()"), "ben")
    actors = [act(name, f"{how}; ready(); until('go'); {work}; done()") for name, (how, work) in WORK.items()]
    complete_once_seen(cluster, "\n".join([*actors, "touch go"]))
    for name in WORK:
        cluster.wait_dead(cluster.pid(name))
    assert [name for name in WORK if cluster.signals(name) or not cluster.exists(f"{name}.done")] == []


def test_what_is_useless_does_not_get_the_grace(boot):
    cluster = boot(FOR_EVER)
    engine = act("engine", "detach(); gpu(1); listen('7000'); ready(); idle()")
    pair = act(
        "pair", "detach(); gpu(2); listen('pair'); start('half', 'call(\"pair\"); ready(); idle()'); ready(); idle()"
    )
    rank = "hold rank --attached --workers 4 & await rank.pid; kill -KILL $! $$"
    cluster.submit(step(f"{engine}; {pair}; hold sleeper --gpu 3; {rank}") + "; sleep 900")
    cluster.pid("rank")
    for gpu in range(4):
        cluster.wait_free(gpu)


@pytest.mark.parametrize(("kill_wait", "grace"), [(3, 30), (120, 120)])
def test_the_default_grace_is_slurms_kill_wait_and_at_least_30_s(boot, kill_wait, grace):
    cluster = boot("", {"KillWait": kill_wait})
    job = cluster.complete(act("leak", "detach(); gpu(); ready(); write(2)"))
    assert f"after up to {grace} s" in cluster.read(f"slurm-{job}.out")
