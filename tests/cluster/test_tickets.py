"""What an admin is asked: who is on this GPU, why the node is drained, why a process died, what it has saved."""

import json
import re
import time

import pytest

from cluster.scenes import lines_of_gpuleash, wait_sweeps
from lab.node import GPUS, MINORS
from lab.waiting import until

METRICS = "/var/log/gpuleash.prom"
SECOND_GPU, THIRD_GPU = MINORS[1:3]


def gpus(cluster):
    return json.loads(cluster.ok("gpuleash status --json", "root"))["gpus"]


def trespassers(cluster):
    return {(gpu["gpu"], row["pid"]) for gpu in gpus(cluster) for row in gpu["holders"] if row["trespassing"]}


def report(cluster, options=""):
    return json.loads(cluster.ok(f"gpuleash report --json {options}", "root"))


def test_status_says_whose_each_gpu_is_with_nvidia_smis_index(cluster):
    first = cluster.submit("hold first --attached --gpu none", options="--gres=gpu:2")
    cluster.pid("first")
    second = cluster.allocate("ben")
    cluster.ok(f"srun --jobid {second} true", "ben")
    owners = [[(job["job"], job["user"]) for job in gpu["allocated"]] for gpu in gpus(cluster)]
    by_index = [[(first, "ana")], [(first, "ana")], [(second, "ben")], *[[]] * (GPUS - 3)]
    assert [owners[minor] for minor in MINORS] == by_index
    assert re.search(rf"GPU 2: .*/dev/nvidia{THIRD_GPU}.*job {second} \(ben\)", cluster.ok("gpuleash status", "root"))
    cluster.ok(f"scancel {first} {second}", "root")
    cluster.wait_gone()
    assert not any(gpu["allocated"] for gpu in gpus(cluster))


def test_status_shows_an_allocation_that_has_run_no_step(cluster):
    job = cluster.allocate()
    assert [owner["job"] for owner in gpus(cluster)[0]["allocated"]] == [job]


def test_a_trespasser_is_flagged_on_that_gpu_alone_logged_once_counted_and_never_ended(boot):
    cluster = boot(f"GraceSeconds=1 Unowned=reap ReapAt=rank MetricsFile={METRICS}")
    job = cluster.submit("srun hold greedy --attached --gpu 0,1")
    greedy = cluster.pid("greedy")
    cluster.ok("hold login --gpu 2", "root")
    assert trespassers(cluster) == {(1, greedy)}
    assert f"Job {job} is on this GPU" in cluster.ok("gpuleash status", "root")
    cluster.ok("gpuleash health && gpuleash reap && gpuleash health", "root")
    assert [(event["job"], event["gpus"]) for event in cluster.log("trespass")] == [(job, [1])]
    assert "gpuleash_trespassing_jobs 1" in cluster.read(METRICS).splitlines()
    assert cluster.untouched("greedy")
    cluster.ok(f"scancel {job}")
    cluster.wait_gone()
    cluster.ok("gpuleash health", "root")
    assert "gpuleash_trespassing_jobs 0" in cluster.read(METRICS).splitlines()


@pytest.mark.parametrize(
    ("how", "first"), [("", "gpuleash health"), ("--bare", "true")], ids=["known-to-health", "new"]
)
def test_a_job_is_told_of_a_trespasser_on_its_gpu(cluster, how, first):
    """A clean Prolog asks no NVML, so `health` has to find the GPUs' order, and judge a rank that opens them all."""
    cluster.submit(f"hold own; await go; srun hold greedy --attached {how} --gpu 0,{SECOND_GPU}")
    cluster.pid("own")
    cluster.ok("gpuleash health && touch go", "root")
    greedy = cluster.pid("greedy")
    cluster.ok(first, "root")
    job = cluster.complete("true", "ben")
    assert f"GPU 1 is already held by pid {greedy}" in cluster.read(f"slurm-{job}.out")


def test_a_step_on_another_gpu_of_its_own_job_is_no_trespasser(cluster):
    job = cluster.allocate(options="--gres=gpu:2")
    cluster.start(f"srun --jobid {job} --gres=gpu:1 hold step --attached --gpu {SECOND_GPU},2")
    step = cluster.pid("step")
    assert trespassers(cluster) == {(2, step)}


@pytest.mark.parametrize("launch", ["sbatch --export=ALL --wrap", "srun sh -c"])
def test_a_jobs_own_variables_do_not_make_a_gpu_its_own(cluster, launch):
    claims = dict.fromkeys(["SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "CUDA_VISIBLE_DEVICES"], MINORS.index(2))
    cluster.start(f"{launch} 'hold sly --attached --gpu 2'", **claims)
    sly = cluster.pid("sly")
    assert trespassers(cluster) == {(2, sly)}


def test_a_gpu_that_cuda_only_opened_is_not_trespassed_on(cluster):
    cluster.submit("hold first --attached")
    cluster.pid("first")
    cluster.submit(f"hold second --attached --gpu {SECOND_GPU}", "ben")
    assert (
        len(cluster.ok(f"ls -l /proc/{cluster.pid('second')}/fd | grep -o 'nvidia[0-9]' | sort -u", "root").split())
        == GPUS
    )
    assert trespassers(cluster) == set()
    assert cluster.read(f"slurm-{cluster.complete('true', 'cleo')}.out") == cluster.read("slurm-2.out") == ""


@pytest.mark.parametrize(
    ("settings", "start"), [("", "hold it"), ("Mode=warn", "srun hold it")], ids=["login", "leak-under-warn"]
)
def test_a_job_is_told_once_who_holds_its_gpu(boot, settings, start):
    cluster = boot(f"GraceSeconds=1 {settings}")
    cluster.ok(start, "ben")
    cluster.wait_gone()
    job = cluster.complete("srun true; srun true")
    (line,) = lines_of_gpuleash(cluster.read(f"slurm-{job}.out"))
    assert f"GPU 0 is already held by pid {cluster.pid('it')} (user ben" in line


def test_under_audit_a_job_is_told_nothing(boot):
    cluster = boot("Mode=audit")
    cluster.complete("srun hold leak", "ben")
    job = cluster.complete("srun true")
    assert cluster.pinned() and not cluster.read(f"slurm-{job}.out")


def test_a_job_is_told_nothing_of_daemons_of_other_gpus_or_if_it_has_no_gpu(cluster):
    cluster.ok("hold persistenced --gpu 0,1,2,3", "root")
    cluster.ok("hold dcgm", "gpud")
    cluster.ok("hold login --gpu 1", "ben")
    assert cluster.ok("srun -Q --gres=gpu:1 true 2>&1; srun -Q true 2>&1") == ""


def stuck_node(boot, settings=""):
    cluster = boot(f"GraceSeconds=1 KillWaitSeconds=1 {settings}", prepare=lambda node: node.ok("stall-fs", "root"))
    job = cluster.complete("hold stuck --stuck")
    return cluster, job, cluster.pid("stuck")


def test_status_says_why_the_node_is_drained_and_what_to_do(boot):
    cluster, job, pid = stuck_node(boot)
    said = " ".join(cluster.ok("gpuleash status", "root").split())
    assert re.search(rf"Pid {pid} of user ana, \w+ {job}\b[^ ]* got SIGKILL", said), said
    assert cluster.reason() in said and "reboot" in said and "gpuleash reap" not in said
    cluster.kill(cluster.read("/run/stall.pid"))
    cluster.wait_dead(pid)
    assert "`gpuleash health` lifts the drain" in cluster.ok("gpuleash status", "root")


def test_status_does_not_take_an_admins_drain_for_its_own(cluster):
    cluster.ok("scontrol update nodename=node1 state=drain reason='fan 3'", "root")
    said = cluster.ok("gpuleash status", "root")
    assert "fan 3" in said and "lifts" not in said


def test_with_drain_no_a_survivor_is_reported_and_no_hook_takes_the_node_out(boot):
    cluster, _, pid = stuck_node(boot, f"Drain=no MetricsFile={METRICS}")
    assert cluster.run("gpuleash health", "root").code == 1
    job = cluster.complete("true", "ben")
    assert cluster.reason() == "none" and not cluster.log("drain")
    assert [event["pid"] for event in cluster.log("survivor")] == [pid]
    assert "gpuleash_survivors 1" in cluster.read(METRICS).splitlines()
    assert "got SIGKILL" in cluster.ok("gpuleash status", "root")
    assert f"pid {pid}" in cluster.read(f"slurm-{job}.out")


def test_a_roll_out_from_audit_through_warn_to_enforce(boot):
    cluster = boot("Mode=audit")
    submitted = time.time()
    array = cluster.submit(f"hold leak --gpu 0,{SECOND_GPU} --stubborn", options="--array=4,5%1 --hold --gres=gpu:2")
    cluster.ok(f"scontrol release {array}_4")
    pid = cluster.pid("leak")
    until(lambda: cluster.log("leak"), "audit to log the leak")
    leaked = time.time()
    cluster.ok(f"scancel {array}_5")
    cluster.wait_gone()
    assert cluster.read(f"slurm-{array}_4.out") == ""

    cluster.configure("Mode=warn")
    assert "would end" in cluster.ok(f"srun --gres=gpu:3 hold other --gpu {THIRD_GPU} 2>&1", "ben")
    cluster.wait_gone()
    cluster.ok("gpuleash health; gpuleash health; true", "root")
    assert cluster.untouched("leak") and cluster.untouched("other") and not cluster.log("signal")
    assert report(cluster)["total"]["leaks"] == 2

    enforced = time.time()
    cluster.configure("GraceSeconds=1")
    assert cluster.next_job_finds_gpus_free()
    cluster.wait_gone()
    whole, anas = report(cluster), report(cluster, "--user ana")
    assert (whole["total"]["leaks"], anas["total"]["leaks"]) == (2, 1)
    assert 2 * (enforced - leaked) <= anas["total"]["gpu_hours"] * 3600 <= 2 * (time.time() - submitted)
    for table in ("by_user", "by_program", "by_node"):
        assert sum(row["gpu_hours"] for row in whole[table]) == pytest.approx(whole["total"]["gpu_hours"], rel=1e-3)
    gathered = cluster.ok("sed 's/^/node1: /' /var/log/gpuleash.jsonl | gpuleash report --json -", "root")
    assert json.loads(gathered)["total"] == whole["total"]

    (process,) = report(cluster, f"--job {array}_4")["processes"]
    assert (process["pid"], [sent["signal"] for sent in process["signals"]]) == (pid, ["SIGTERM", "SIGKILL"])
    assert (process["verdicts"][0]["mode"], process["verdicts"][-1]["mode"]) == ("audit", "enforce")
    story = " ".join(cluster.ok(f"gpuleash report --job {array}_4", "root").split())
    assert all(words in story for words in (str(pid), "hold leak", "its job is over", "SIGTERM", "SIGKILL")), story
    assert not report(cluster, f"--job {array}_5")["processes"]


def test_an_audited_leak_stops_counting_when_it_goes_by_itself(boot):
    cluster = boot("Mode=audit")
    submitted = time.time()
    cluster.complete("srun hold leak --workers 3")
    leaked = time.time()
    cluster.run_empty_job()
    wait_sweeps(cluster)  # While a sweep still watches the leak, `health` leaves it to that one to log its end.
    seen = time.time()
    cluster.run("gpuleash health", "root")
    cluster.ok("pkill -KILL -u ana", "root")
    cluster.wait_free()
    cluster.ok("gpuleash health", "root")
    gone, total = time.time(), report(cluster)["total"]
    assert total["leaks"] == 1 and seen - leaked <= total["gpu_hours"] * 3600 <= gone - submitted
    cluster.run_empty_job()
    cluster.ok("gpuleash health", "root")
    assert report(cluster)["total"] == total
    assert cluster.records() == []


def test_gpu_hours_leave_out_the_jobs_own_time_and_leftovers_with_no_gpu(boot):
    cluster = boot("GraceSeconds=1 Scope=all")
    job = cluster.submit("hold leak; hold clock --attached --gpu none --writes 4; await end")
    cluster.wait_file("clock.written")
    ending = time.time()
    cluster.write("end", "")
    cluster.wait_gone(job)
    pinned = time.time() - ending
    cluster.complete("hold helper --gpu none", "ben")
    until(lambda: len(cluster.log("leak")) == 2, "both leaks to be logged")
    hours = {row["user"]: row["gpu_hours"] for row in report(cluster)["by_user"]}
    assert hours["ben"] == 0 and 0 < hours["ana"] * 3600 <= pinned


@pytest.mark.parametrize("script", ["srun hold leak", "hold leak --gpu none"])
def test_warn_says_once_what_enforce_would_end_and_never_that_it_did(boot, script):
    cluster = boot("Mode=warn GraceSeconds=1 Scope=all")
    job = cluster.complete(script)
    cluster.run("gpuleash health", "root")
    (line,) = cluster.read(f"slurm-{job}.out").splitlines()
    assert "gpuleash" in line and "would" in line and "1 process" in line
    assert cluster.untouched("leak")


def test_warn_is_silent_about_what_enforce_would_leave(boot):
    cluster = boot("Mode=warn ExemptUsers=ben")
    jobs = cluster.complete("srun true; seq 9 > >(cat >log)"), cluster.complete("srun hold server --gpu 1", "ben")
    assert [cluster.read(f"slurm-{job}.out") for job in jobs] == ["", ""]


PARTITIONS = "PartitionName=serve Nodes=ALL\nPartitionName=closed Nodes=ALL State=DOWN"


@pytest.mark.parametrize("settings", ["PartitionName=serve Mode=audit", "Mode=off\nPartitionName=gpu Mode=enforce"])
def test_a_leftover_follows_its_own_jobs_partition_whoever_sweeps(boot, settings):
    cluster = boot(f"GraceSeconds=1\n{settings}", lines=PARTITIONS)
    cluster.complete("srun hold step; hold job; hold bare --mark -1", options="-p serve --gres=gpu:1")
    cluster.complete("srun hold a --gpu 1; srun flock -xn /dev/nvidia1 true || exit; hold b --gpu 1")
    cluster.run("gpuleash health; gpuleash reap", "root")
    assert not cluster.pinned(1)
    assert [name for name in ("step", "job", "bare") if not cluster.untouched(name)] == []


def test_the_partition_is_the_one_that_the_job_ran_in_and_not_what_it_asked_for_or_says(boot):
    cluster = boot("GraceSeconds=1\nPartitionName=closed Mode=audit", lines=PARTITIONS)
    step = "SLURM_JOB_PARTITION=closed srun hold step; srun flock -xn /dev/nvidia0 true || exit"
    cluster.complete(f"{step}; hold job", options="-p closed,gpu --gres=gpu:1")
    assert not cluster.pinned()


def test_a_step_of_an_allocation_in_a_gentle_partition_is_spared_though_srun_has_no_variables(boot):
    cluster = boot("GraceSeconds=1\nPartitionName=serve Mode=audit", lines=PARTITIONS)
    job = cluster.allocate(options="-p serve --gres=gpu:1")
    cluster.ok(f"srun --jobid {job} hold server; srun --jobid {job} --export=NONE /bin/true; scancel {job}")
    cluster.wait_gone(job)
    assert cluster.untouched("server")


def test_a_groups_members_are_exempt_and_nobody_else(boot):
    cluster = boot("GraceSeconds=1 ExemptUsers=ben,@serving")
    cluster.ok("echo serving:x:7000:ana,cleopatra >>/etc/group", "root")
    cluster.complete("srun hold server --gpu 1")
    cluster.complete("srun hold leak", "cleo")
    assert cluster.untouched("server") and not cluster.pinned(0)


SERVER = "setsid -f /run/server 900"


@pytest.fixture
def serving(boot):
    return boot(
        "GraceSeconds=1 ExemptPrograms=/run/server", prepare=lambda n: n.ok("cp /bin/timeout /run/server", "root")
    )


def test_an_exempt_servers_descendants_are_exempt_and_its_siblings_are_not(serving):
    serving.write("serve", "hold worker --attached --gpu 1 --workers 2 & hold helper --attached --gpu none; true")
    script = f"{SERVER} sh serve >/dev/null 2>&1; await worker.pid; await helper.pid; hold leak"
    serving.complete(f"srun sh -c '{script}'")
    serving.ok("gpuleash health", "root")
    assert not serving.pinned(0) and serving.untouched("worker") and serving.untouched("helper")
    assert [event["pids"] for event in serving.log("signal")] == [[serving.pid("leak")]]


def test_an_exempt_server_stays_exempt_after_an_upgrade_and_its_workers_go_once_it_has(serving):
    job = serving.submit(f"{SERVER} hold worker --attached; await end")
    worker = serving.pid("worker")
    serving.ok("cp /run/server /run/new; mv /run/new /run/server; touch end", "root")
    serving.wait_gone(job)
    assert serving.untouched("worker")
    serving.kill(serving.status(worker, "PPid"))
    assert serving.next_job_finds_gpus_free()
