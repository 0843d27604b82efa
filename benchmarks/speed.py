"""What gpuleash costs. Each figure is a median, measured in turn with its baseline."""

from __future__ import annotations

import fcntl
import json
import math
import signal
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from lab.cluster import Cluster, has_cgroup_v1
from lab.files import program_text
from lab.node import GPUS, Node
from lab.nvml import add_nvml
from lab.product import Product
from lab.waiting import PATIENCE, until

STOPWATCH = Path(__file__).with_name("stopwatch.py").read_text()
CROWD = """
import os, sys
fds = [(os.POSIX_SPAWN_DUP2, 0, fd) for fd in range(3, 100)]
for _ in range(int(sys.argv[1])):
    os.posix_spawn("/bin/sleep", ["sleep", "900"], {}, file_actions=fds)
"""
# `python -c "$LARGE" FILES THREADS [COMMAND ...]` opens files, and then sleeps in threads or becomes the command.
LARGE = program_text(__file__, "large.py")
FORGOTTEN = {
    "monitor": "sh -c 'exec 9</dev/nvidia0; while date; do sleep 1; done'",
    "web server": "python3 -m http.server -b 127.0.0.1 6006",
}
# In a hook's place. As a subreaper, it is also charged for a sweep that goes on in the background.
TIMED = program_text(__file__, "timed_epilog.py")
HOOK_MIB = 40


class Row(NamedTuple):
    name: str
    ours: float
    baseline: float
    limit: float
    unit: str = "x"  # Or "s", for a difference, or the unit of a figure that has no baseline.

    @property
    def figure(self) -> float:
        return {"x": self.ours / self.baseline, "s": self.ours - self.baseline}.get(self.unit, self.ours)

    def __str__(self) -> str:
        unit = "\N{MULTIPLICATION SIGN}" if self.unit == "x" else f" {self.unit}"
        missed = " MISSED" if self.figure > self.limit else ""
        limit = f"{self.limit:g}{unit}" if self.limit < math.inf else "none"
        times = f"{self.ours * 1000:,.0f} ms against {self.baseline * 1000:,.0f} ms" if self.unit in ("x", "s") else ""
        return f"| {self.name} | {self.figure:.3g}{unit}{missed} | {limit} | {times} |"


def in_turn(rounds: int, *measures: Callable[[], float]) -> list[float]:
    return [statistics.median(runs) for runs in zip(*([measure() for measure in measures] for _ in range(rounds)))]


def stopwatch(cluster: Node, rounds: int, *commands: str, user: str = "root", job: int = 9999) -> list[list[float]]:
    """The Epilog runs as slurmd would run it for `job`."""
    quoted = " ".join(f"'{command}'" for command in commands)
    env = {"SLURM_JOB_ID": job, "SLURMD_NODENAME": "node1", "SLURM_SCRIPT_CONTEXT": "epilog_slurmd"}
    env["SLURM_CONF"] = "/etc/slurm/slurm.conf"
    script = f'python3 -IS -c "$CODE" {rounds} {quoted}'
    done = cluster.start(script, user, CODE=STOPWATCH, **env if user == "root" else {}).wait(600)
    assert done.code == 0, done.err
    return json.loads(done.out)


def add_crowd(cluster: Cluster, size: int, orphans: bool = False) -> None:
    """A live job of `size` processes with 100 fds each."""
    ending = "open('crowd', 'w')" if orphans else "open('crowd', 'w'); os.wait()"
    cluster.submit(f'python3 -c "$CROWD" {size}; sleep 900', CROWD=CROWD + ending)
    cluster.wait_file("crowd")


def quiet_epilog(product: Product) -> Iterator[Row]:
    with Cluster(product, "") as cluster:
        (ours, _), (bare, _) = stopwatch(cluster, 100, f"{cluster.hooks}/epilog", "/usr/bin/python3 -IS -c pass")
        assert not cluster.log()
        yield Row("Clean Epilog, quiet node, against `python3 -IS -c pass`", ours, bare, 2.5)


def busy_epilog(product: Product) -> Iterator[Row]:
    with Cluster(product, "") as small, Cluster(product, "") as large:
        add_crowd(small, 300)
        add_crowd(large, 3000)
        epilog = f"{large.hooks}/epilog"
        (ours, mib), (fuser, _) = stopwatch(large, 9, epilog, "fuser /dev/nvidia0")
        yield Row("Clean Epilog beside 3,000 processes with 100 fds each, against `fuser`", ours, fuser, 0.1)
        many, few = in_turn(5, lambda: stopwatch(large, 5, epilog)[0][0], lambda: stopwatch(small, 5, epilog)[0][0])
        yield Row("Clean Epilog beside 3,000 processes, against 300", many, few, 12)
        yield Row("Its peak memory beside 3,000", mib, 1, HOOK_MIB, "MiB")
        assert not large.log()
    with Cluster(product, "") as cluster:
        add_crowd(cluster, 3000, orphans=True)
        (ours, _), (fuser, _) = stopwatch(cluster, 9, epilog, "fuser /dev/nvidia0")
        assert not cluster.log()
        yield Row("Clean Epilog beside 3,000 orphans of a live job, against `fuser`", ours, fuser, 0.1)


def clean_step(product: Product) -> Iterator[Row]:
    with Cluster(product, "") as leashed, Cluster(product, leash=False) as plain:

        def steps(cluster: Cluster) -> Callable[[], float]:
            job = cluster.allocate()
            cluster.ok(f"srun --jobid={job} true")
            return lambda: stopwatch(cluster, 10, f"srun --jobid={job} true", user="ana")[0][0]

        yield Row(
            "A clean `srun true` in an allocation, against no plugin", *in_turn(15, steps(leashed), steps(plain)), 1.2
        )


def many_jobs(product: Product, rounds: int, options: str) -> list[float]:
    """Returns the seconds for 200 jobs: with gpuleash, with no hooks, and with hooks that do nothing."""
    submit = f"for i in $(seq 200); do sbatch -Q {options}; done; while squeue -h | grep -q .; do sleep 0.05; done"

    def measure(leash: bool, **slurm: str) -> float:
        with Cluster(product, "", slurm, leash=leash) as cluster:
            began = time.perf_counter()
            cluster.start(submit).wait(900)
            seconds = time.perf_counter() - began
            assert cluster.ok("squeue -h -t all -o %T").split() == ["COMPLETED"] * 200
            assert not cluster.log("notice"), cluster.notices()  # A hook that gives up early is fast too.
            return seconds

    idle = {"Prolog": "/bin/true", "Epilog": "/bin/true"}
    return in_turn(rounds, lambda: measure(True), lambda: measure(False), lambda: measure(False, **idle))


def floods_of_jobs(product: Product) -> Iterator[Row]:
    """These vary too much from run to run to have a limit."""
    kinds = {
        "half-second jobs, 4 at a time": f"--gres=gpu:{GPUS // 4} --wrap 'srun sleep 0.5'",
        "empty jobs, 64 at a time": "--wrap true",
    }
    for name, options in kinds.items():
        ours, plain, hooked = many_jobs(product, 1, options)
        yield Row(f"200 {name}, against no gpuleash", ours, plain, math.inf)
        yield Row("The same, against `/bin/true` as Prolog and Epilog", ours, hooked, math.inf)


def seconds_to_free(cluster: Cluster, rank: int) -> float:
    """From the rank's death. A blocking flock returns at the very moment, where polling would blur it."""

    def give_up(*_: object) -> None:
        raise TimeoutError(f"the GPU is still pinned after {PATIENCE} s")

    assert cluster.pinned(), "the rank does not hold the GPU that is watched"
    signal.signal(signal.SIGALRM, give_up)
    with cluster.path("/dev/nvidia0").open("rb") as device:
        signal.alarm(PATIENCE)
        try:
            began = float(cluster.ok(f"echo $EPOCHREALTIME; kill -KILL {rank}", "root"))
            fcntl.flock(device, fcntl.LOCK_EX)
            return time.time() - began
        finally:
            signal.alarm(0)


def crashed_rank(product: Product) -> Iterator[Row]:
    if not has_cgroup_v1():
        print("| From a crashed rank to a free GPU | not measured: no cgroup v1 freezer | | |")
        return

    def crash(cluster: Cluster) -> float:
        cluster.ok("rm -f rank.pid")
        job = cluster.submit("srun hold rank --attached --workers 126")
        seconds = seconds_to_free(cluster, cluster.pid("rank"))
        cluster.wait_gone(job)
        return seconds

    cgroup = {"ProctrackType": "proctrack/cgroup"}
    with Cluster(product, "") as leashed, Cluster(product, slurm=cgroup, leash=False) as tracked:
        times = in_turn(7, lambda: crash(leashed), lambda: crash(tracked))
        yield Row("From a crashed rank to a free GPU, 126 workers, later than proctrack/cgroup by", *times, 0.25, "s")


def rank_watcher(product: Product) -> Iterator[Row]:
    with Cluster(product, "", prepare=add_nvml) as cluster:

        def crash(workers: int) -> float:
            cluster.ok("rm -f rank.pid")
            rank = f"hold rank --attached --context thread --workers {workers}"
            job = cluster.submit(f"srun --gpuleash=rank sh -c '{rank}; sleep 900'")
            seconds = seconds_to_free(cluster, cluster.pid("rank"))
            cluster.ok(f"scancel {job}")
            cluster.wait_gone(job)
            return seconds

        times = in_turn(7, lambda: crash(126), lambda: crash(0))
        yield Row("`ReapAt=rank`: from a crash to a free GPU, 126 workers, later than with none by", *times, 0.5, "s")
    with Cluster(product, "") as cluster:
        add_crowd(cluster, 3000, orphans=True)
        cluster.submit("srun --gpuleash=rank hold rank --attached")
        cluster.pid("rank")

        def only_hook() -> str:
            """The Prolog's and the step's other hooks are Pythons too, and soon end."""
            pids = cluster.run("pgrep -u root python", "root").out.split()
            return pids[0] if len(pids) == 1 else ""

        watcher = until(only_hook, "the watcher")
        reading = f"echo $EPOCHREALTIME $(cat /proc/{watcher}/schedstat)"
        first, last = cluster.ok(f"sleep 3; {reading}; sleep 20; {reading}", "root").splitlines()
        seconds, nanoseconds = (float(last.split()[index]) - float(first.split()[index]) for index in (0, 1))
        yield Row("Its watcher beside 3,000 orphans", nanoseconds / seconds / 1e7, 1, 0.5, "% of a core")


def next_job(product: Product) -> Iterator[Row]:
    def beside(forgotten: str, leash: bool) -> Callable[[], float]:
        def measure() -> float:
            with Cluster(product, "", {"KillWait": 30}, leash=leash, prepare=add_nvml) as cluster:
                cluster.submit(f"{forgotten} >/dev/null 2>&1 & sleep 1; kill -0 $! && echo $EPOCHREALTIME >ended")
                ended = float(until(lambda: cluster.read("ended"), "ana's job to end"))
                until(lambda: cluster.job_state(1) != "RUNNING", "Slurm to hear of it")
                cluster.submit("echo $EPOCHREALTIME >began", "ben")
                return float(until(lambda: cluster.read("began"), "ben's job to begin")) - ended

        return measure

    for name, forgotten in FORGOTTEN.items():
        times = in_turn(3, beside(forgotten, True), beside(forgotten, False))
        yield Row(f"Another user's job start beside a forgotten {name}, later than with no gpuleash by", *times, 6, "s")


def ranks_together(product: Product) -> Iterator[Row]:
    def crash(ranks: int) -> Callable[[], float]:
        def measure() -> float:
            with Cluster(product, "", {"KillWait": 30}, prepare=add_nvml) as cluster:
                cluster.write("/run/timed", TIMED, 0o755)
                cluster.ok(
                    f"cp {cluster.hooks}/epilog /run/epilog; mount --bind /run/timed {cluster.hooks}/epilog", "root"
                )
                rank = "exec hold rank$SLURM_PROCID --attached --workers 4"
                job = cluster.submit(f"srun -O -n {ranks} sh -c '{rank}'")
                cluster.kill(" ".join(str(cluster.pid(f"rank{number}")) for number in range(ranks)))
                cluster.wait_gone(job)
                until(lambda: cluster.run("pgrep -f '[/]epilog'").code, "the hooks to end")
                assert sum(leak["processes"] for leak in cluster.log("leak")) == 4 * ranks, cluster.log("leak")
                return sum(map(float, cluster.read("/run/cpu").split()))

        return measure

    yield Row("CPU time of the hooks when 80 ranks crash together, against 8", *in_turn(11, crash(80), crash(8)), 4)


def leftovers(product: Product) -> Iterator[Row]:
    """With a grace, both would spend the same 5 s on an idle parent, which would hide how the work grows."""
    peaks = []
    with Cluster(product, "GraceSeconds=0", {"Epilog": None}) as cluster:

        def sweep(count: int) -> float:
            job = cluster.complete(f"hold leak --workers {count - 1}")
            assert cluster.pinned()
            ((seconds, mib),) = stopwatch(cluster, 1, f"{cluster.hooks}/epilog", job=job)
            assert not cluster.pinned()
            peaks.append(mib)
            return seconds

        yield Row(
            "An Epilog that ends 1,260 leftovers, against 126", *in_turn(5, lambda: sweep(1260), lambda: sweep(126)), 12
        )
        yield Row("Its peak memory with 1,260", max(peaks), 1, HOOK_MIB, "MiB")


def add_logins(cluster: Cluster, threads: int) -> None:
    """Five processes outside Slurm, such as JVMs or an IDE's servers, with 1,000 open files each."""
    logins = [cluster.start(f'exec python3 -IS -c "$LARGE" 1000 {threads}', LARGE=LARGE) for _ in range(5)]
    until(lambda: all(login.out == "ready" for login in logins), "the logins to start")


def threads_and_fds(product: Product) -> Iterator[Row]:
    """A scan that read the fds through every thread would read 200 times as many."""
    with Cluster(product, "") as threaded, Cluster(product, "") as single:
        add_logins(threaded, 200)
        add_logins(single, 1)

        def job(cluster: Cluster) -> Callable[[], float]:
            def measure() -> float:
                seconds = stopwatch(cluster, 1, "srun --gres=gpu:1 true", user="ben")[0][0]
                cluster.wait_gone()
                return seconds

            return measure

        def epilog(cluster: Cluster) -> Callable[[], float]:
            return lambda: stopwatch(cluster, 3, f"{cluster.hooks}/epilog")[0][0]

        beside = "beside five logins with 200 threads and 1,000 fds each, against one thread each"
        yield Row(f"Clean Epilog {beside}", *in_turn(7, epilog(threaded), epilog(single)), 3)
        yield Row("`srun true` there", *in_turn(9, job(threaded), job(single)), 2)
        assert not threaded.log(), threaded.log()
    with Cluster(product, "GraceSeconds=0", {"Epilog": None}) as cluster:

        def sweep(files: int) -> float:
            job = cluster.submit(f'python3 -IS -c "$LARGE" {files} 1 hold leak --workers 126', LARGE=LARGE)
            cluster.wait_gone(job)
            assert cluster.pinned()
            ((seconds, _),) = stopwatch(cluster, 1, f"{cluster.hooks}/epilog", job=job)
            assert not cluster.pinned(), cluster.story()
            return seconds

        times = in_turn(3, lambda: sweep(10000), lambda: sweep(1000))
        yield Row("An Epilog that ends 126 workers with 10,000 fds each, against 1,000 each", *times, 12)


def spared_workers(product: Product) -> Iterator[Row]:
    """A finished job's daemon and its workers stay for a running client, so every later Epilog meets them again."""

    def later_epilog(cluster: Cluster, workers: int) -> Callable[[], float]:
        forks = f"[os.fork() or idle() for _ in range({workers})]"
        server = f"detach(); gpu(); ready(); {forks}; listen('door'); done(); idle()"
        first = cluster.submit(f'act server "{server}"; await go')
        cluster.submit("act client \"until('server.done'); call('door'); ready(); idle()\"")
        cluster.pid("client")
        cluster.write("go", "")
        cluster.wait_gone(first)
        return lambda: stopwatch(cluster, 1, f"{cluster.hooks}/epilog")[0][0]

    with Cluster(product, "") as many, Cluster(product, "") as few:
        times = in_turn(5, later_epilog(many, 1260), later_epilog(few, 126))
        for cluster, workers in ((many, 1260), (few, 126)):
            assert int(cluster.ok("pgrep -c -f '[a]ct server'")) == workers + 1, "not all of them were spared"
        yield Row("A later Epilog beside 1,260 spared workers, against 126", *times, 12)


MEASURES = (
    quiet_epilog,
    busy_epilog,
    clean_step,
    floods_of_jobs,
    crashed_rank,
    rank_watcher,
    next_job,
    ranks_together,
    leftovers,
    threads_and_fds,
    spared_workers,
)


def report(product: Product, only: str) -> bool:
    """Run the measures that have `only` in their name. Returns whether all could be taken, and met their limits."""
    chosen = [measure for measure in MEASURES if only in measure.__name__]
    if not chosen:
        print(f"No measure has '{only}' in its name. They are: {', '.join(each.__name__ for each in MEASURES)}.")
        return False
    print("\n| Measure | Figure | Limit | Times |\n|---|---|---|---|", flush=True)
    passed = True
    for measure in chosen:
        try:
            for row in measure(product):
                print(row, flush=True)
                passed &= row.figure <= row.limit
        except (AssertionError, TimeoutError):  # The other measures still say something.
            traceback.print_exc()
            print(f"| {measure.__name__} | FAILED | | |", flush=True)
            passed = False
    return passed
