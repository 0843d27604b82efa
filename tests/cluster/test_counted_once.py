"""Each leak is signalled and counted once, whatever sweeps overlap."""

import json

import pytest

from cluster.scenes import FOR_EVER, counted, precede_epilog_script, step, wait_sweeps, wait_verdict
from lab.node import MINORS
from lab.waiting import until

RANKS, WORKERS, MIB = 32, 3, 4096


def assert_once(cluster, processes, contexts):
    wait_sweeps(cluster)
    condemned = [event["pid"] for event in cluster.log("verdict") if event["action"] == "end"]
    asked = [pid for event in cluster.log("signal") if event["signal"] == "SIGTERM" for pid in event["pids"]]
    assert len(condemned) == len(set(condemned)) == counted(cluster) == processes
    assert sorted(asked) == sorted(condemned)
    assert sum(sum(leak["reclaimed_mib"].values()) for leak in cluster.log("leak")) == contexts * MIB
    total = json.loads(cluster.ok("gpuleash report --json", "root"))["total"]
    assert (total["ended"], total["reclaimed_mib"]) == (processes, contexts * MIB)


@pytest.mark.parametrize("survivors", [0, 1], ids=["all", "all but one"])
def test_ranks_that_crash_together(boot, survivors):
    cluster = boot(FOR_EVER)
    precede_epilog_script(cluster, "echo >>/run/hooks-started")
    rank = f"exec hold rank$SLURM_PROCID --attached --gpu $((SLURM_PROCID % 2 * {MINORS[1]})) --workers {WORKERS}"
    tasks = f"[ $SLURM_PROCID -lt {RANKS} ] || exec hold survivor --attached --gpu {MINORS[2]}; {rank}"
    job = cluster.submit(f"{step(tasks)}; sleep 900", options=f"-n {RANKS + survivors} --gres=gpu:3")
    pids = [cluster.pid(f"rank{number}") for number in range(RANKS)]
    cluster.kill(" ".join(map(str, pids)))
    cluster.wait_free(0)
    cluster.wait_free(MINORS[1])
    assert not survivors or cluster.untouched("survivor")
    wait_sweeps(cluster)
    assert 0 < cluster.read("/run/hooks-started").count("\n") <= RANKS // 4
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)
    assert_once(cluster, RANKS * WORKERS, contexts=RANKS)


def test_a_rank_that_crashes_just_after_anothers_hook_gets_a_hook_of_its_own(boot):
    cluster = boot(FOR_EVER)
    ranks = " ".join(
        f"{rank}) exec hold rank{rank} --attached --gpu {MINORS[rank]} --workers {WORKERS};;" for rank in range(3)
    )
    precede_epilog_script(cluster, "[ ! -e /run/next ] || { kill -KILL $(cat /run/next); rm /run/next; }")
    cluster.submit(step(f"case $SLURM_PROCID in {ranks} esac"), options="-n 3 --gres=gpu:3")
    first, second, _ = (cluster.pid(f"rank{rank}") for rank in range(3))
    cluster.write("/run/next", str(second))
    cluster.kill(first)
    cluster.wait_free(MINORS[0])
    cluster.wait_free(MINORS[1])
    assert cluster.untouched("rank2")


def test_a_leak_that_every_kind_of_sweep_sees(boot):
    cluster = boot(FOR_EVER)
    job = cluster.submit("srun hold leak --works 900 --stubborn --workers 3; touch next; srun true")
    cluster.wait_file("next")
    commands = [cluster.start(f"gpuleash {command}", "root") for command in ("reap", "health", "reap")]
    cluster.run_empty_job()
    cluster.ok(f"scancel {job}")
    cluster.configure("GraceSeconds=1")
    assert [command.wait().code for command in commands] == [0, 0, 0]
    cluster.wait_gone(job)
    assert_once(cluster, 4, contexts=1)


def test_a_sweep_that_is_killed_just_after_it_has_logged_a_leak(boot):
    cluster = boot(FOR_EVER)
    cluster.submit("hold leak --works 900")
    wait_verdict(cluster, "leak")
    cluster.ok("cd /run/gpuleash; cp -a --parents claims/*.log-end leaks/* /run", "root")
    cluster.kill(cluster.pid("leak"))
    wait_sweeps(cluster)
    assert counted(cluster) == 1
    cluster.ok("cp -a /run/claims /run/leaks /run/gpuleash; gpuleash health", "root")
    assert (counted(cluster), cluster.records()) == (2, [])
    total = json.loads(cluster.ok("gpuleash report --json", "root"))["total"]
    assert (total["leaks"], total["ended"] + total["finished"]) == (1, 1)


def test_reap_says_what_another_sweep_did_while_it_waited(boot):
    cluster = boot(FOR_EVER)
    cluster.submit("hold leak --works 900 --stubborn")
    wait_verdict(cluster, "leak")
    reap = cluster.start("exec gpuleash reap --json", "root")
    has_looked = "for pid in $(pgrep -f 'gpuleas[h] reap'); do ls -l /proc/$pid/fd | grep -q owners && echo $pid; done"
    until(lambda: cluster.run(has_looked, "root").out, "reap to find the leak")
    cluster.configure("GraceSeconds=3")
    assert [entry["outcome"] for entry in json.loads(reap.wait().out)["processes"]] == ["ended"]
