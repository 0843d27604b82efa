"""The rows of the comparison. Each is given a fresh cluster, and returns whether things went as they should."""

from __future__ import annotations

from collections.abc import Callable

from lab.cluster import Cluster
from lab.waiting import until

Case = Callable[[Cluster], bool]
SECONDS = 20  # For what may never happen.


def happens(condition: Callable[[], object]) -> bool:
    try:
        return bool(until(condition, "it", SECONDS))
    except TimeoutError:
        return False


def left_by_job(script: str) -> Case:
    def case(cluster: Cluster) -> bool:
        cluster.complete(script)
        return cluster.next_job_finds_gpus_free()

    return case


def cancelled(script: str, crash: bool = False) -> Case:
    def case(cluster: Cluster) -> bool:
        job = cluster.submit(script)
        pid = cluster.pid("leak")
        if crash:
            cluster.kill(pid)
        cluster.ok(f"scancel {job}")
        return happens(lambda: not cluster.pinned())

    return case


def next_step(cluster: Cluster) -> bool:
    return cluster.run("salloc --gres=gpu:1 sh -c 'srun hold leak; srun flock -xn /dev/nvidia0 true'").code == 0


def beside_own_job(cluster: Cluster) -> bool:
    cluster.submit("exec hold live --attached --gpu none", options="")
    cluster.pid("live")
    return left_by_job("hold leak")(cluster)


def crashed_task(cluster: Cluster) -> bool:
    cluster.submit("srun -n 2 sh -c '[ $SLURM_PROCID = 1 ] && exec sleep 900; hold leak; exit 1'", options="-n 2")
    cluster.pid("leak")
    return happens(lambda: not cluster.pinned())


def over_ssh(cluster: Cluster) -> bool:
    job = cluster.allocate()
    cluster.ok(f"srun --jobid={job} true; hold leak; scancel {job}")
    return cluster.next_job_finds_gpus_free()


def bystander(start: Callable[[Cluster], object]) -> Case:
    """It holds GPU 0 while a job of ana's comes and goes on that GPU."""

    def case(cluster: Cluster) -> bool:
        start(cluster)
        cluster.pid("live")
        cluster.complete("true")
        return cluster.untouched("live")

    return case


def checkpoint(cluster: Cluster) -> bool:
    job = cluster.submit("hold trainer --attached --saves 4; true")
    pid = cluster.pid("trainer")
    cluster.ok(f"scancel {job}")
    cluster.wait_dead(pid)
    return cluster.exists("trainer.saved")


def log_filter(cluster: Cluster) -> bool:
    cluster.complete("seq 40 > >(while read line; do sleep 0.05; echo $line; done >log)")
    return happens(lambda: cluster.read("log").endswith("40\n"))


def daemon_between_steps(options: str) -> Case:
    def case(cluster: Cluster) -> bool:
        job = cluster.allocate()
        cluster.ok(f"srun --jobid={job} hold live {options}; srun --jobid={job} true")
        return cluster.untouched("live")

    return case


LEAKS: dict[str, Case] = {
    "126 workers of a crashed rank, job cancelled": cancelled(
        "srun sh -c 'hold leak --attached --workers 126 >/dev/null 2>&1; sleep 900'", crash=True
    ),
    "A batch script's daemon": left_by_job("hold leak"),
    "An orphan with an empty environment": left_by_job("srun hold leak --exec /bin/sleep 900"),
    "An orphan with a mapping and no fd": left_by_job("srun hold leak --mapped"),
    "An orphan whose first thread is dead": left_by_job("srun hold leak --dead-leader"),
    "A worker that its supervisor respawns": left_by_job("srun hold leak --respawned"),
    "An orphan that forks and exits without pause": left_by_job("srun hold leak --hops --stubborn"),
    "A task with a space in its name, cancelled": cancelled("exec hold leak --attached --comm 'my trainer'"),
    "An orphan whose user has another job running": beside_own_job,
    "A step's orphan, by the next step": next_step,
    "A crashed task's orphan, while other tasks run": crashed_task,
    "An orphan that sheds its mark": left_by_job("srun hold leak --mark -1"),
    "An orphan that sheds its mark and its environment": left_by_job("srun hold leak --mark -1 --exec /bin/sleep 900"),
    "A rank started over ssh (`Unowned=report`)": over_ssh,
}
BYSTANDERS: dict[str, Case] = {
    "Another user's job on the same GPU": bystander(lambda c: c.submit("hold live; sleep 900", "ben", "")),
    "The same user's other job": bystander(lambda c: c.submit("hold live; sleep 900", "ana", "")),
    "A root daemon, such as DCGM": bystander(lambda c: c.ok("hold live", "root")),
    "The user's own login session": bystander(lambda c: c.ok("hold live")),
    "A checkpoint under a wrapper shell, after scancel": checkpoint,
    "A log filter that is still writing": log_filter,
    "A step's daemon with no GPU, for the next step": daemon_between_steps("--gpu none"),
    "A step's GPU daemon, for the next step (no `--gpuleash=job`)": daemon_between_steps(""),
}
