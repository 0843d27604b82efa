"""Mixed jobs of three users, with random leaks, cancels, requeues and slurmd restarts. The seed fixes the plan."""

from __future__ import annotations

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from lab.cluster import Cluster
from lab.node import GPUS
from lab.product import Product
from lab.waiting import until

USERS = ("ana", "ben", "cleo")
AT_ONCE = 6
JOBS_PER_RESTART = 40
SHAPES = ("", "--stubborn", "--workers 8", "--exec /bin/sleep 900", "--dead-leader", "--respawned", "--mark -1")

# Each job first checks that its own GPU is free. Its witness is live work, which has to outlast everyone else's sweeps.
SCRIPT = """
gpu=$SLURM_JOB_GPUS; run=$SLURM_JOB_ID.${{SLURM_RESTART_COUNT:-0}}
flock -xn /dev/nvidia$gpu true || touch pinned.$run
hold witness$run --gpu nvidiactl
{leak}
[ ! -e witness$run.signals ] && kill -0 $(cat witness$run.pid) || touch harmed.$run
touch ready.$run
{stay}
"""


class Plan(NamedTuple):
    user: str
    leak: str
    ending: str  # exit, cancel or requeue.
    restarts_slurmd: bool


def plan(jobs: int, seed: int) -> list[Plan]:
    dice, plans = random.Random(seed), []
    for number in range(1, jobs + 1):
        hold = f"hold leak$run --gpu $gpu {dice.choice(SHAPES)}"
        leak = dice.choice(["srun true", hold, f"srun {hold}", f'srun sh -c "{hold}; kill -KILL \\$\\$"'])
        (ending,) = dice.choices(["exit", "cancel", "requeue"], [14, 5, 1])
        plans.append(Plan(dice.choice(USERS), leak, ending, number % JOBS_PER_RESTART == JOBS_PER_RESTART // 2))
    return plans


def run_job(cluster: Cluster, planned: Plan) -> None:
    stay = {"exit": "", "cancel": "sleep 900", "requeue": "[ $SLURM_RESTART_COUNT ] || sleep 900"}[planned.ending]
    job = cluster.submit(SCRIPT.format(leak=planned.leak, stay=stay), planned.user)
    if planned.restarts_slurmd:
        cluster.restart_slurmd()
    if planned.ending == "exit":
        cluster.wait_gone(job)
        return

    def is_ready() -> bool:
        return any(cluster.home.glob(f"ready.{job}.*"))

    until(lambda: is_ready() or cluster.job_state(job) not in ("PENDING", "RUNNING"), f"job {job} to get going", 600)
    cluster.run(f"scancel {job}" if planned.ending == "cancel" else f"scontrol requeue {job}", "root")


def soak(cluster: Cluster, jobs: int, seed: int) -> dict[str, int]:
    """Returns counts that should all be 0."""
    long_job = cluster.submit("hold long-orphan --gpu nvidiactl; sleep 1d", "ben", "")
    cluster.ok("hold login --gpu nvidiactl", "ana")
    cluster.ok("hold daemon --gpu nvidiactl", "gpud")
    cluster.pid("long-orphan")
    cluster.run_empty_job()
    before = len(cluster.records())
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(lambda planned: run_job(cluster, planned), plan(jobs, seed)))
    until(lambda: cluster.ok("squeue -h -o %A") == str(long_job), "the queue to empty", 600)
    cluster.run_empty_job()
    files = Counter(path.name.partition(".")[0] for path in cluster.home.iterdir())
    return {
        "jobs that never ran": max(0, jobs - len({path.name.split(".")[1] for path in cluster.home.glob("ready.*")})),
        "jobs that found their GPU pinned": files["pinned"],
        "GPUs pinned at the end": sum(map(cluster.pinned, range(GPUS))),
        "bystanders signalled": files["harmed"]
        + sum(not cluster.untouched(n) for n in ("long-orphan", "login", "daemon")),
        "drains": len(cluster.log("drain")) + cluster.read("/var/log/slurmctld.log").count("DRAIN"),
        "files gained under /run/gpuleash": max(0, len(cluster.records()) - before),
    }


def report(product: Product, jobs: int, seed: int) -> bool:
    began = time.monotonic()
    with Cluster(product, "GraceSeconds=1") as cluster:
        findings = soak(cluster, jobs, seed)
        leaks = [event for event in cluster.log("leak") if event["gpus"]]
        endings = Counter(planned.ending for planned in plan(jobs, seed))
        restarts = sum(planned.restarts_slurmd for planned in plan(jobs, seed))
        print(
            f"\nSoak, seed {seed}, {time.monotonic() - began:.0f} s: {jobs} jobs, {endings['cancel']} cancelled, "
            f"{endings['requeue']} requeued, {restarts} slurmd restarts, {len(leaks)} GPU leaks ended."
        )
        print("".join(f"  {what}: {count}\n" for what, count in findings.items()), end="")
        if any(findings.values()):
            print(cluster.records(), cluster.notices(), cluster.story(), sep="\n")
    return not any(findings.values())
