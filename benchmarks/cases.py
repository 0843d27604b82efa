"""The rows of the comparison. Each is given a fresh cluster, and returns whether things went as they should.

A row whose name has a `Key=value` in backticks runs with that setting.
"""

from __future__ import annotations

from collections.abc import Callable

from lab.cluster import Cluster
from lab.node import OWN_GPU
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


def dead_rank(cluster: Cluster) -> bool:
    cluster.submit("srun sh -c 'hold rank --attached --context thread --workers 8; sleep 900'")
    cluster.kill(cluster.pid("rank"))
    return happens(lambda: not cluster.pinned())


def array(cluster: Cluster) -> bool:
    """Sixteen tasks share the eight GPUs, and each leaves an idle fork."""
    task = f"{OWN_GPU}; flock -xn /dev/nvidia$minor true || touch pinned; hold leak$SLURM_ARRAY_TASK_ID --gpu $minor"
    cluster.submit(task, options="--gres=gpu:1 --array=0-15")
    cluster.wait_gone()
    return not cluster.exists("pinned")


def slow_exit(cluster: Cluster) -> bool:
    cluster.ok("stall-fs 5", "root")
    rank = "act leak 'gpu(); slow_to_exit(); ready(); idle()'"
    cluster.complete(f"{rank} &>/dev/null & await leak.pid; kill -KILL $!; sleep 0.5")
    return cluster.next_job_finds_gpus_free()


def killed_server(cluster: Cluster) -> bool:
    cluster.submit("sh -c 'echo $$ >server.pid; hold engine --attached --context thread; true'; sleep 900")
    cluster.pid("engine")
    cluster.kill(cluster.pid("server"))
    return happens(lambda: not cluster.pinned())


def during_a_job(cluster: Cluster, command: str) -> None:
    """Run a command outside Slurm, as a login does, while a job of that user runs. Then cancel the job."""
    job = cluster.submit("touch began; sleep 900")
    cluster.wait_file("began")
    cluster.ok(command)
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)


def over_ssh_beside_a_newer_job(cluster: Cluster) -> bool:
    during_a_job(cluster, "hold leak; sleep 3; sbatch --wrap 'touch newer; sleep 900'; await newer")
    return happens(lambda: not cluster.pinned())


def ranks_over_ssh(cluster: Cluster) -> bool:
    during_a_job(cluster, "hold leak --workers 8 --respawned")
    return cluster.next_job_finds_gpus_free()


def train_in_older_tmux(cluster: Cluster) -> None:
    cluster.ok("tmux new-session -d 'hold live --attached --gpu none'; await live.pid")
    during_a_job(cluster, "tmux new-session -d 'hold leak --attached'; await leak.pid")


def pane_of_older_tmux(cluster: Cluster) -> bool:
    train_in_older_tmux(cluster)
    return cluster.next_job_finds_gpus_free()


def other_pane(cluster: Cluster) -> bool:
    train_in_older_tmux(cluster)
    return cluster.untouched("live")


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
    "An array whose tasks each leave an idle fork": array,
    "A killed rank that takes 5 s to exit": slow_exit,
    "A step's orphan, by the next step": next_step,
    "A crashed task's orphan, while other tasks run": crashed_task,
    "An orphan that sheds its mark": left_by_job("srun hold leak --mark -1"),
    "An orphan that sheds its mark and its environment": left_by_job("srun hold leak --mark -1 --exec /bin/sleep 900"),
    "A rank started over ssh (`Unowned=report`)": over_ssh,
    "A dead rank's workers, inside a running step (`ReapAt=rank`)": dead_rank,
    "A killed server's engine, inside a running job (`ReapAt=parent`)": killed_server,
    "Ranks started over ssh (`Unowned=adopt`)": ranks_over_ssh,
    "A rank started over ssh, whose user has a newer job (`Unowned=adopt`)": over_ssh_beside_a_newer_job,
    "A trainer in a pane of an older tmux (`Unowned=adopt`)": pane_of_older_tmux,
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
    "The other panes of that tmux (`Unowned=adopt`)": other_pane,
    "A GPU login that is older than the job (`Unowned=adopt`)": bystander(lambda c: c.ok("hold live")),
}
