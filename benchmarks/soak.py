"""Jobs that leak and jobs that must not be harmed, while sweeps are killed, /run fills and slurmd restarts.

The seed fixes the jobs and the order of the faults. soak_job.py has what each kind of job does.
"""

from __future__ import annotations

import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

from lab.cluster import Cluster
from lab.node import GPUS, MINORS
from lab.nvml import steer
from lab.product import Product
from lab.waiting import until

USERS = ("ana", "ben", "cleo")
SETTINGS = "GraceSeconds=3"
SLURM = {"MaxArraySize": 100000, "MinJobAge": 60}
JOBS_PER_NODE = 500  # More jobs go to more clusters, as a node starts no job while an Epilog runs.
NODES_AT_ONCE = (os.cpu_count() or 1) + 1  # Enough to keep every core busy.
FAULT_SECONDS = 8  # On average, between faults.
STALL_SECONDS = 150
BYSTANDERS = ("long-orphan", "login", "daemon")
SAVERS = ("saver", "trainer")
# Kind, where it runs, and weight. The second group needs no GPU.
ON_A_GPU = [
    *(("nothing", "script", 22), ("workers", "script", 18), ("workers", "step", 5), ("crash", "step", 8)),
    *(("stubborn", "script", 2), ("stubborn", "step", 2), ("saver", "script", 4), ("saver", "step", 4)),
    *(("trainer", "script", 4), ("use_late_server", "script", 3)),
]
ON_NO_GPU = [("nothing", "script", 12), ("nothing", "step", 4), ("monitor", "script", 4), ("share", "script", 8)]

Plan = tuple[str, bool, str]  # User, whether it has a GPU, and its line.


def plan(jobs: int, dice: random.Random) -> list[Plan]:
    kinds, plans = ON_A_GPU + ON_NO_GPU, []
    for index in dice.choices(range(len(kinds)), [weight for _, _, weight in kinds], k=jobs):
        what, where, _ = kinds[index]
        (ending,) = dice.choices(["exit", "cancel", "requeue"], [16, 3, 1] if what not in SAVERS else [1, 0, 0])
        plans.append((dice.choice(USERS), index < len(ON_A_GPU), f"{what} {where} {ending}\n"))
    return plans


def prepare(node: Cluster) -> None:
    node.ok("mkdir /run/gpuleash; mount -t tmpfs -o size=4m,mode=755 lab /run/gpuleash", "root")
    node.write("job", Path(__file__).with_name("soak_job.py").read_text(), 0o755)
    steer(node, no_bare_flocks=1)  # Or else a reading could make a job find its GPU pinned.


def make_trouble(cluster: Cluster, dice: random.Random, counts: Counter[str]) -> tuple[float, float] | None:
    """Returns the time during which slurmd was away, if it was."""
    (fault,) = dice.choices(["sweeps killed", "times /run was full", "slurmd restarts", "health checks"], [4, 1, 1, 2])
    began = time.time()
    if fault == "sweeps killed":
        sweeps = "pkill -c -KILL -u root -f '^/usr/bin/python3 .*/epilog.py'"
        counts[fault] += (
            cluster.run(f"for i in $(seq 20); do {sweeps} && exit; sleep 0.1; done; false", "root").code == 0
        )
        return None
    if fault == "times /run was full":
        cluster.run(
            "cd /run/gpuleash; for i in $(seq 10); do cat /dev/zero >>filler; sleep 0.2; done; rm filler", "root"
        )
    elif fault == "health checks":
        cluster.run(f"{cluster.hooks}/health", "root")
    else:
        cluster.restart_slurmd()
    counts[fault] += 1
    return (began, time.time()) if fault == "slurmd restarts" else None


def pinned_within_the_limit(cluster: Cluster, seen: list[list[str]]) -> int:
    """How many jobs found their GPU pinned by a leftover that had been spared for another job of its user.

    A fork has every GPU open, and NVML does not say whose memory it keeps. docs/kill-rule.md states that limit.
    """

    def time_of(event: dict) -> float:
        return datetime.strptime(event["time"], "%Y-%m-%dT%H:%M:%S.%f%z").timestamp()

    starts = [(what, int(job), gpu, float(at)) for what, job, gpu, at in seen if what in ("free", "pinned")]
    last_signal = {pid: time_of(event) for event in cluster.log("signal") for pid in event["pids"]}
    saved = {int(job): float(at) for what, job, _, at in seen if what == "saved"}

    def last_seen_alive(event: dict) -> float:
        """A leak gets a signal in the end. A checkpoint gets none, and says when it is done."""
        return last_signal.get(event["pid"]) or saved.get(event["job"], 0)

    spared = [event for event in cluster.log("verdict") if event["reason"] == "on-jobs-gpu"]
    count = 0
    for gpu, found_at in ((gpu, at) for what, _, gpu, at in starts if what == "pinned"):
        had_it = {job for _, job, its_gpu, at in starts if its_gpu == gpu and at < found_at}
        count += any(event["job"] in had_it and time_of(event) < found_at < last_seen_alive(event) for event in spared)
    return count


def soak(cluster: Cluster, jobs: int, seed: int) -> tuple[Counter[str], dict[str, int]]:
    """Returns what happened, and the counts that should all be 0."""
    dice, counts, away = random.Random(seed), Counter[str](), []
    long_job = cluster.submit("hold long-orphan --gpu nvidiactl; sleep 1d", "ben", "")
    cluster.ok("hold login --gpu nvidiactl", "ana")
    cluster.ok("hold daemon --gpu nvidiactl", "gpud")
    theirs = (f"jobs/{long_job}.", f"steps/{long_job}.", *(f"claims/{cluster.pid(name)}." for name in BYSTANDERS))
    plans = plan(jobs, dice)
    cluster.write("plan", "".join(line for _, _, line in plans))
    cluster.write("seen", "", 0o666)
    for user, gpu in sorted({each[:2] for each in plans}):
        tasks = ",".join(str(index) for index, each in enumerate(plans) if each[:2] == (user, gpu))
        options = f"--array={tasks}%{3 if gpu else 1} -o /dev/null {'--gres=gpu:1' * gpu}"
        cluster.submit("exec ./job job", user, options, MINORS=" ".join(map(str, MINORS)))
    while cluster.run("squeue -h -o %A").out != str(long_job):
        if time.time() > cluster.path(cluster.home / "seen").stat().st_mtime + STALL_SECONDS:
            raise TimeoutError(f"the jobs have stalled:\n{cluster.run('squeue').out}\n{cluster.story()}")
        time.sleep(dice.uniform(0, 2 * FAULT_SECONDS))
        away += filter(None, [make_trouble(cluster, dice, counts)])
    left = "gpuleash health; pgrep -f '/home/[j]ob |log[.]py' || find /run/gpuleash -name '.*.new' | grep ."
    until(lambda: cluster.run(left, "root").code == 1, "the last leftovers, hooks and drafts to go", 600)
    cluster.ok("gpuleash health", "root")

    seen = [line.split() for line in cluster.read("seen").splitlines()]
    said = Counter(what for what, *_ in seen)
    made, logged = Counter[int](), Counter[int]()
    for _, job, count, _ in (line for line in seen if line[0] == "leaked"):
        made[int(job)] += int(count)
    for leak in (leak for leak in cluster.log("leak") if leak["outcome"] == "ended"):
        logged[leak["job"]] += leak["processes"]
    # srun fails by itself when it finds no slurmd.
    failures = [(int(began), float(ended)) for what, _, began, ended in seen if what == "srun-failed"]
    excused = [1 for began, ended in failures if any(began <= back and ended >= gone for gone, back in away)]
    counts.update({"jobs": jobs, "processes leaked": sum(made.values()), "processes logged": sum(logged.values())})
    counts.update({"checkpoints": said["saved"], "uses of a shared daemon": said["shared"]})
    counts.update({"late servers": said["served"], "sruns that met no slurmd": len(excused)})
    within_limit = pinned_within_the_limit(cluster, seen)
    counts.update({"GPUs found pinned by a leftover that was spared as in use": within_limit})
    return counts, {
        "jobs that never ran": jobs - len({job for what, job, *_ in seen if what == "ran"}),
        "checkpoints lost": said["saving"] - said["saved"],
        "signals to running work": said["harmed"] + sum(not cluster.untouched(name) for name in BYSTANDERS),
        "failed sruns": len(failures) - len(excused),
        "drains": len(cluster.log("drain")) + cluster.read("/var/log/slurmctld.log").count("DRAIN"),
        "other GPUs found pinned": said["pinned"] - within_limit + sum(map(cluster.pinned, range(GPUS))),
        "jobs whose count in the log is not what they leaked": sum(made[job] != logged[job] for job in made | logged),
        "files gained under /run/gpuleash": sum(not name.startswith(theirs) for name in cluster.records()),
    }


def report(product: Product, jobs: int, seed: int) -> bool:
    began, nodes = time.monotonic(), -(-jobs // JOBS_PER_NODE)

    def one_node(number: int) -> tuple[Counter[str], dict[str, int]]:
        with Cluster(product, SETTINGS, SLURM, prepare=prepare) as cluster:
            counts, findings = soak(cluster, len(range(number, jobs, nodes)), seed * 1000 + number)
            if any(findings.values()):
                story = Path(f"/var/tmp/gpuleash-soak-{seed}-{number}.txt")
                parts = ("seen", "/var/log/gpuleash.jsonl", "/var/log/slurmd.log", "/var/log/slurmctld.log")
                story.write_text("\n".join([*map(cluster.read, parts), *cluster.records()]))
                print(f"{ ({what: count for what, count in findings.items() if count}) }: see {story}", flush=True)
            print(f"Node {number + 1} of {nodes} is done, after {time.monotonic() - began:.0f} s", flush=True)
            return counts, findings

    assert product.prefix  # Installed once, before the threads ask for it.
    with ThreadPoolExecutor(NODES_AT_ONCE) as pool:
        results = list(pool.map(one_node, range(nodes)))
    print(f"\nSoak, seed {seed}, on {nodes} nodes, {time.monotonic() - began:.0f} s")
    for part in zip(*results):
        for what in dict.fromkeys(what for counts in part for what in counts):
            print(f"  {what}: {sum(counts.get(what, 0) for counts in part)}")
    return not any(count for _, findings in results for count in findings.values())
