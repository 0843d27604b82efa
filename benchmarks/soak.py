"""Jobs that leak and jobs that must not be harmed, while sweeps are killed, /run fills and slurmd restarts.

The seed fixes each node's habits, its jobs and the order of its faults. soak_job.py has what each kind of job does.
"""

from __future__ import annotations

import functools
import json
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab.cluster import Cluster
from lab.node import GPUS, MINORS
from lab.nvml import HABITS, steer
from lab.product import Product
from lab.waiting import until

USERS = ("ana", "ben", "cleo")
SETTINGS = "GraceSeconds=3 Scope={scope}"
SLURM = {"MaxArraySize": 100000, "MinJobAge": 60}
JOBS_PER_NODE = 250  # More jobs go to more clusters, as a node starts no job while an Epilog runs.
NODES_AT_ONCE = (os.cpu_count() or 1) + 1  # Enough to keep every core busy.
FAULT_SECONDS = 8  # On average, between faults.
STALL_SECONDS = 150
SLOW_EXIT_SECONDS = 2
IN_USE_SECONDS = 10  # How much earlier than a job's look at its GPU its Prolog may have seen a connection.
BYSTANDERS = ("long-orphan", "login", "daemon")
END_THEMSELVES = ("saver", "trainer", "slow_exit")
# Kind, where it runs, and weight. The second group needs no GPU.
ON_A_GPU = [
    *(("nothing", "script", 22), ("workers", "script", 18), ("workers", "step", 5), ("crash", "step", 8)),
    *(("stubborn", "script", 2), ("stubborn", "step", 2), ("saver", "script", 4), ("saver", "step", 4)),
    *(("trainer", "script", 4), ("use_late_server", "script", 3), ("idle_fork", "script", 4)),
    *(("slow_exit", "script", 3), ("server", "script", 3)),
]
ON_NO_GPU = [
    *(("nothing", "script", 12), ("nothing", "step", 4), ("monitor", "script", 4), ("share", "script", 8)),
    ("watch", "script", 6),
]

Plan = tuple[str, bool, str]  # User, whether it has a GPU, and its line.


def plan(jobs: int, dice: random.Random) -> list[Plan]:
    kinds, plans = ON_A_GPU + ON_NO_GPU, []
    for index in dice.choices(range(len(kinds)), [weight for _, _, weight in kinds], k=jobs):
        what, where, _ = kinds[index]
        (ending,) = dice.choices(["exit", "cancel", "requeue"], [16, 3, 1] if what not in END_THEMSELVES else [1, 0, 0])
        plans.append((dice.choice(USERS), index < len(ON_A_GPU), f"{what} {where} {ending}\n"))
    return plans


def habits_of(number: int, dice: random.Random) -> list[str]:
    """The nodes take the habits in turn, with a plain node first. Each of the others draws a second habit too."""
    own = [None, *HABITS][number % (len(HABITS) + 1)]
    return sorted({own, dice.choice(list(HABITS))}) if own else []


def prepare(node: Cluster, habits: list[str]) -> None:
    node.ok("mkdir /run/gpuleash; mount -t tmpfs -o size=4m,mode=755 lab /run/gpuleash", "root")
    node.ok(f"stall-fs {SLOW_EXIT_SECONDS}", "root")
    node.write("job", Path(__file__).with_name("soak_job.py").read_text(), 0o755)
    for habit in habits:
        steer(node, **HABITS[habit])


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


def pinned_by_a_server_in_use(seen: list[list[str]]) -> int:
    """How many jobs found their GPU pinned by their own user's server alone, while that user's job was connected to it.

    It goes by what the jobs themselves saw, and not by gpuleash's log.
    """
    calls = {job: (detail, float(at)) for what, job, detail, at in seen if what == "connected"}
    hung_up = {job: float(at) for what, job, _, at in seen if what == "hung-up"}

    def was_in_use(server: str, at: float) -> bool:
        spans = ((began, hung_up.get(job, at)) for job, (called, began) in calls.items() if called == server)
        return any(began < at < ended + IN_USE_SECONDS for began, ended in spans)

    return sum(was_in_use(pinners, float(at)) for what, _, pinners, at in seen if what == "pinned")


def soak(cluster: Cluster, jobs: int, seed: int, scope: str) -> tuple[Counter[str], dict[str, int]]:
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
        cluster.submit("exec ./job job", user, options, MINORS=" ".join(map(str, MINORS)), SCOPE=scope)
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
    report = json.loads(cluster.ok("gpuleash report --json", "root"))
    logged.update({row["job"]: row["ended"] for row in report["by_job"]})
    # srun fails by itself when it finds no slurmd.
    failures = [(int(began), float(ended)) for what, _, began, ended in seen if what == "srun-failed"]
    excused = [1 for began, ended in failures if any(began <= back and ended >= gone for gone, back in away)]
    counts.update({"jobs": jobs, "processes leaked": sum(made.values()), "processes logged": sum(logged.values())})
    counts.update({"checkpoints": said["saved"], "uses of a shared daemon": said["shared"]})
    counts.update({"late servers": said["served"], "sruns that met no slurmd": len(excused)})
    in_use = pinned_by_a_server_in_use(seen)
    lost = {int(server.split(":")[1]) for what, _, server, _ in seen if what == "lost"}
    claimed = {event["pid"] for event in cluster.log("verdict") if "another user" in event["why"]}
    counts.update({"slow exits": said["slow"], "connections to a finished job's GPU server": said["connected"]})
    counts.update({"servers in use that went because another user was given their GPU": len(lost & claimed)})
    counts.update({"jobs that started beside their own user's server in use": in_use})
    return counts, {
        "jobs that never ran": jobs - len({job for what, job, *_ in seen if what == "ran"}),
        "checkpoints lost": said["saving"] - said["saved"],
        "signals to running work": said["harmed"]
        + len(lost - claimed)
        + sum(not cluster.untouched(name) for name in BYSTANDERS),
        "failed sruns": len(failures) - len(excused),
        "drains": len(cluster.log("drain")) + cluster.read("/var/log/slurmctld.log").count("DRAIN"),
        "GPUs found pinned otherwise": said["pinned"] - in_use + sum(map(cluster.pinned, range(GPUS))),
        "jobs whose count in the log is not what they leaked": sum(made[job] != logged[job] for job in made | logged),
        "files gained under /run/gpuleash": sum(not name.startswith(theirs) for name in cluster.records()),
    }


def report(product: Product, jobs: int, seed: int) -> bool:
    began, nodes = time.monotonic(), -(-jobs // JOBS_PER_NODE)

    def one_node(number: int) -> tuple[Counter[str], dict[str, int]]:
        own_seed, scope = seed * 1000 + number, "all" if number % 3 == 2 else "gpu"
        habits = habits_of(number, random.Random(own_seed))
        settings = SETTINGS.format(scope=scope)
        with Cluster(product, settings, SLURM, prepare=functools.partial(prepare, habits=habits)) as cluster:
            counts, findings = soak(cluster, len(range(number, jobs, nodes)), own_seed, scope)
            if any(findings.values()):
                story = Path(f"/var/tmp/gpuleash-soak-{seed}-{number}.txt")
                parts = ("seen", "/var/log/gpuleash.jsonl", "/var/log/slurmd.log", "/var/log/slurmctld.log")
                story.write_text("\n".join([*map(cluster.read, parts), *cluster.records()]))
                print(f"{ ({what: count for what, count in findings.items() if count}) }: see {story}", flush=True)
            kind = ", ".join([f"Scope={scope}", *habits])
            print(f"Node {number + 1} of {nodes} is done, after {time.monotonic() - began:.0f} s: {kind}", flush=True)
            return counts, findings

    assert product.prefix  # Installed once, before the threads ask for it.
    with ThreadPoolExecutor(NODES_AT_ONCE) as pool:
        results = list(pool.map(one_node, range(nodes)))
    print(f"\nSoak, seed {seed}, on {nodes} nodes, {time.monotonic() - began:.0f} s")
    for part in zip(*results):
        for what in dict.fromkeys(what for counts in part for what in counts):
            print(f"  {what}: {sum(counts.get(what, 0) for counts in part)}")
    return not any(count for _, findings in results for count in findings.values())
