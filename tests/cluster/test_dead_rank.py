"""`ReapAt=rank`: a dead rank's forked workers go while its step runs on, and nothing else does."""

import json
import os

import pytest

from lab.files import program_text
from lab.node import IMPORT_CUDA_RANK, MINORS
from lab.nvml import add_nvml, make_uvm_mappable, steer
from lab.waiting import until

BY_RANK = "ReapAt=rank GraceSeconds=2"
SOON = 20  # Seconds.
SOUND_FORK = "--attached --gpu 1 --maker"


def rank(name="rank", gpu=0, sign="thread"):
    return f"hold {name} --attached --gpu {gpu} --context {sign} --workers 3"


def crash(cluster, name="rank", signal="KILL"):
    """Returns the workers that it leaves."""
    pid = cluster.pid(name)
    workers = [int(worker) for worker in cluster.ok(f"pgrep -P {pid}").split()]
    assert len(workers) == 3
    cluster.kill(pid, signal)
    cluster.wait_dead(pid)
    return workers


def crash_and_see_freed(cluster, name="rank", signal="KILL"):
    workers = crash(cluster, name, signal)
    until(lambda: not any(map(cluster.alive, workers)), "the dead rank's workers to go", SOON)
    return workers


def signalled(cluster):
    return {pid for event in cluster.log("signal") for pid in event["pids"]}


@pytest.fixture
def cluster(boot):
    return boot(BY_RANK, prepare=make_uvm_mappable)


@pytest.mark.parametrize(
    ("settings", "options", "launch", "env"),
    [
        ("ReapAt=rank", "", "", {}),
        ("PartitionName=gpu ReapAt=rank", "", "srun", {}),
        ("", "--gpuleash=rank", "srun", {}),
        ("", "", "", {"GPULEASH": "rank"}),
        ("ReapAt=job", "", "srun --gpuleash=rank", {}),
    ],
    ids=["site", "partition", "sbatch", "variable", "over-the-sites-job"],
)
def test_the_workers_go_and_the_step_runs_on_whoever_asked(boot, settings, options, launch, env):
    cluster = boot(settings)
    job = cluster.submit(f"{launch} sh -c '{rank()}; await end'", options=f"--gres=gpu:1 {options}", **env)
    workers = crash_and_see_freed(cluster)
    assert not cluster.pinned()
    until(lambda: "ending 3 processes that a dead rank" in cluster.read(f"slurm-{job}.out"), "the user's line", SOON)
    cluster.write("end", "")
    cluster.wait_gone(job)
    assert cluster.job_state(job) == "COMPLETED"
    assert signalled(cluster) == set(workers)
    assert [(leak["reason"], leak["processes"]) for leak in cluster.log("leak")] == [("dead-rank", 3)]


def test_in_an_interactive_shell(cluster):
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal, "rb"):
        shell = cluster.start("srun --gres=gpu:1 --pty bash --norc", terminal=terminal)
        keys.write(f"{rank()}\n".encode())
        crash_and_see_freed(cluster)
        keys.write(b"flock -xn /dev/nvidia0 true; exit\n")
        assert shell.wait().code == 0


def test_every_try_of_a_loop_however_its_rank_dies(cluster):
    job = cluster.submit(f"ulimit -c 0; for try in SEGV TERM KILL; do {rank('$try', sign='mapping')}; done; await end")
    for signal in ("SEGV", "TERM", "KILL"):
        crash_and_see_freed(cluster, signal, signal)
    assert not cluster.pinned() and cluster.job_state(job) == "RUNNING"


def test_the_ranks_of_two_users_that_die_together(cluster):
    for user, gpu in (("ana", 0), ("ben", MINORS[1])):
        cluster.submit(f"srun sh -c '{rank(user, gpu)}; await end'", user)
    cluster.kill(f"{cluster.pid('ana')} {cluster.pid('ben')}")
    until(lambda: len(cluster.log("leak")) == 2, "both leaks to be logged", SOON)
    gpus = {leak["user"]: set(leak["gpus"]) for leak in cluster.log("leak")}
    assert 0 in gpus["ana"] and MINORS[1] in gpus["ben"]
    assert gpus["ana"] | gpus["ben"] == {0, MINORS[1]}  # NVML cannot say whose forks keep which dead pid's memory.
    assert not cluster.pinned(0) and not cluster.pinned(MINORS[1])


def test_what_is_alive_or_in_doubt_is_spared(cluster):
    """Each stays for longer than the grace, and than any idle leftover would, and is then beside a new crash."""
    spared = {
        "other-rank": "--attached --gpu 1 --context thread --workers 2",
        "fork-with-threads": "--attached --gpu 1 --maker exits --context thread --workers 2",
        "fork-with-mapping": "--attached --gpu 1 --maker crashes --context mapping --workers 2",
        "fork-before-cuda": "--attached --bare --gpu 1,nvidiactl --maker crashes",
        "fork-that-computes": f"{SOUND_FORK} crashes --works 900",
        "fork-on-amd": "--attached --gpu kfd --maker crashes",
        "fork-with-no-gpu": "--attached --gpu none --maker crashes",
        "daemon": "--gpu 1",
    }
    script = "".join(f"hold {name} {options} &\n" for name, options in spared.items())
    script += "(nohup hold nohup --attached --gpu 1 &)\n"
    cluster.submit(f"{script}{rank('first')}; hold clock --attached --gpu none --writes 9; {rank('second')}; await end")
    workers = crash_and_see_freed(cluster, "first") + crash_and_see_freed(cluster, "second")
    until(lambda: signalled(cluster) >= set(workers), "the log", SOON)
    assert [name for name in (*spared, "nohup") if not cluster.untouched(name)] == []
    assert signalled(cluster) == set(workers)


def test_a_forked_writer_finishes_its_checkpoint(cluster):
    cluster.submit(f"{rank()} & hold writer {SOUND_FORK} crashes --writes 8; await end")
    writer = cluster.pid("writer")
    crash_and_see_freed(cluster)
    cluster.wait_dead(writer)
    assert cluster.exists("writer.written") and not cluster.signals("writer")


TAKE_GPU = f"""{IMPORT_CUDA_RANK}, multiprocessing, socket, subprocess, time
cuda_rank.begin(1)
"""
WAITING_FORKS = {
    "reader": "if os.fork(): os.kill(os.getpid(), 9)\nsys.stdout.buffer.write(bytes(1 << 20))",
    "peer": "if os.fork(): os.kill(os.getpid(), 9)\nassert socket.create_connection(('localhost', 9000)).recv(1)",
    "child": "if os.fork(): os.kill(os.getpid(), 9)\nsubprocess.run(['await', 'go'], check=True)",
    "timer": "if os.fork(): os._exit(0)\ntime.sleep(8)",
    "queue": "queue = multiprocessing.Queue(); queue.put(1); queue.get()\nif os.fork(): os._exit(0)\ntime.sleep(8)",
}
PEER = program_text(__file__, "dead_rank_peer.py")


def test_a_fork_that_waits_for_something_that_will_come_is_no_dead_end(cluster):
    cluster.write("peer.py", PEER)
    cluster.start("python peer.py", "ben")
    script = "await listens\n"
    for name, code in WAITING_FORKS.items():
        cluster.write(f"for_{name}.py", f"{TAKE_GPU}{code}\nopen('{name}.done', 'w')\nos._exit(0)")
        script += f"python for_{name}.py | {{ await go; cat >/dev/null; }} &\n"
    job = cluster.submit(f"{script}hold clock --attached --gpu none --writes 9; {rank()}; wait")
    crash_and_see_freed(cluster)
    cluster.write("go", "")
    cluster.wait_gone(job)
    assert [name for name in WAITING_FORKS if not cluster.exists(f"{name}.done")] == []


def test_the_idle_pool_of_a_dead_rank_goes(cluster):
    pool = "import concurrent.futures as f; pool = f.ProcessPoolExecutor(3); list(pool.map(abs, range(9)))"
    cluster.write("rank.py", f"{TAKE_GPU}{pool}\nos.kill(os.getpid(), 9)")
    cluster.submit("python rank.py; touch crashed; await end")
    cluster.wait_file("crashed")
    until(lambda: not cluster.pinned(1), "the pool to go", SOON)


def test_a_worker_that_was_still_busy_goes_once_it_is_a_dead_end(cluster):
    """It was in the middle of a slow sample when its rank died."""
    busy = "end = time.time() + 3\nwhile time.time() < end: pass\nos.write(results, bytes(1 << 20))"
    cluster.write("rank.py", f"{TAKE_GPU}_, results = os.pipe()\nif os.fork(): os.kill(os.getpid(), 9)\n{busy}")
    cluster.submit("python rank.py; touch crashed; await end")
    cluster.wait_file("crashed")
    until(lambda: not cluster.pinned(1), "the worker to go", SOON)


def test_nvml_vetoes(boot):
    cluster = boot(BY_RANK)
    job = cluster.submit(f"{rank('listed', 1)} & {rank()}; await end")
    listed = int(cluster.ok(f"pgrep -n -P {cluster.pid('listed')}"))
    steer(cluster, blames1=listed)
    crash(cluster, "listed")
    crash_and_see_freed(cluster)
    cluster.ok("gpuleash health", "root")
    assert cluster.alive(listed) and cluster.job_state(job) == "RUNNING"


def test_a_hung_nvml_does_not_hold_up_the_step(boot):
    cluster = boot(BY_RANK, prepare=lambda node: add_nvml(node, hang=1))
    job = cluster.submit(f"srun sh -c '{rank()}; await end'")
    crash(cluster)
    cluster.write("end", "")
    cluster.wait_gone(job)
    assert cluster.job_state(job) == "COMPLETED" and not cluster.pinned()


@pytest.mark.parametrize(
    ("settings", "options", "witness"),
    [
        ("", "", "--gpuleash=rank"),
        ("ReapAt=rank", "--gpuleash=job", ""),
        ("PartitionName=calm Mode=off", "-p calm --gpuleash=rank", "--gpuleash=rank"),
    ],
    ids=["never-asked", "opted-out", "off"],
)
def test_another_jobs_watcher_and_health_leave_them(boot, settings, options, witness):
    cluster = boot(settings, lines="PartitionName=calm Nodes=ALL")
    cluster.submit(f"{rank('kept', 1)}; await end", options=options)
    kept = crash(cluster, "kept")
    cluster.submit(f"{rank()}; await end", "ben", witness)
    crash_and_see_freed(cluster)
    cluster.ok("gpuleash health; gpuleash reap", "root")
    assert all(map(cluster.alive, kept))


@pytest.mark.parametrize("mode", ["audit", "warn"])
def test_the_gentle_modes_log_them_and_only_warn_tells_the_user(boot, mode):
    cluster = boot(f"{BY_RANK} Mode={mode}")
    job = cluster.submit(f"{rank()}; await end")
    workers = crash(cluster)
    if mode == "audit":
        cluster.ok("gpuleash health", "root")
    until(lambda: {v["pid"] for v in cluster.log("verdict") if v["action"] == "end"} == set(workers), "verdicts", SOON)
    if mode == "warn":
        until(lambda: "would end 3 processes" in cluster.read(f"slurm-{job}.out"), "the warning", SOON)
    cluster.write("end", "")
    cluster.wait_gone(job)
    assert all(map(cluster.alive, workers)) and not cluster.log("signal")
    assert ("gpuleash:" in cluster.read(f"slurm-{job}.out")) == (mode == "warn")
    assert json.loads(cluster.ok("gpuleash report --json", "root"))["total"]["leaks"] == 1


def watchers(cluster):
    return cluster.run("pgrep -u root python", "root").out.split()


def test_only_a_step_that_asks_has_a_watcher_and_it_ends_with_that_step(boot):
    cluster = boot()
    cluster.submit("hold plain --attached --gpu none", options="")
    cluster.pid("plain")
    assert not watchers(cluster)
    step = cluster.start("srun --gpuleash=rank sh -c 'await end; exit 3'")
    until(lambda: watchers(cluster), "a watcher")
    cluster.write("end", "")
    assert step.wait().code == 3
    until(lambda: not watchers(cluster), "the watcher to end", SOON)


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_a_watcher_that_fails_costs_its_step_nothing(cluster, signal):
    step = cluster.start(f"srun --gres=gpu:1 sh -c '{rank()}; await end'")
    cluster.pid("rank")
    cluster.kill(" ".join(until(lambda: watchers(cluster), "a watcher")), signal)
    crash(cluster)
    cluster.write("end", "")
    assert step.wait(SOON).code == 0
    assert cluster.next_job_finds_gpus_free()


def test_a_watcher_ends_when_its_slurmstepd_is_killed(cluster):
    cluster.submit("hold task --attached --gpu none")
    cluster.pid("task")
    until(lambda: watchers(cluster), "a watcher")
    cluster.kill(cluster.ok("pgrep -o -f '^slurmstepd: .*batch'"))
    until(lambda: not watchers(cluster), "the watcher to end", SOON)


def test_by_default_status_and_health_name_the_workers_and_an_engine_and_spare_them(boot):
    cluster = boot()
    cluster.submit(f"hold engine --context thread; hold live --attached --context thread & {rank()}; await end")
    workers, engine, live = crash(cluster), cluster.pid("engine"), cluster.pid("live")
    for user in ("root", "ana"):
        rows = json.loads(cluster.ok("gpuleash status --json", user))["gpus"][0]["holders"]
        why = {tuple(row["pids"]): row["why"] for row in rows if row["verdict"] == "spare"}
        assert set(why) == {tuple(workers), (engine,), (live,)} and len(set(why.values())) == 3
        reap = {row["pid"]: row["reap"] for row in rows}
        assert reap[engine] == f"gpuleash reap --orphans --pid {engine}" and reap[live] is None
        assert reap[workers[0]] == "gpuleash reap --orphans --gpu 0"
    cluster.ok("gpuleash health && gpuleash health", "root")
    assert sorted(verdict["pid"] for verdict in cluster.log("verdict")) == sorted([*workers, engine])
    assert all(map(cluster.alive, workers)) and cluster.untouched("engine") and cluster.untouched("live")
