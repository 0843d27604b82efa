"""`Unowned=adopt`. What a test starts outside Slurm has no mark and no job id, like what comes in over ssh."""

import json
import os
import time

import pytest

from lab.waiting import until

ADOPT = "Unowned=adopt GraceSeconds=1"
SOON = 20  # Seconds.


@pytest.fixture
def cluster(boot):
    return boot(ADOPT)


def next_second():
    """The controller's times are whole seconds."""
    second = int(time.time())
    until(lambda: time.time() > second + 1.1, "the next second")


def running(cluster, name="job", user="ana", options="--gres=gpu:1"):
    job = cluster.submit(f"touch {name}.began; await {name}.end", user, options)
    cluster.wait_file(f"{name}.began")
    return job


def allocated(cluster, options="--gres=gpu:1"):
    job = cluster.allocate(options=options)
    next_second()
    return job


def cancel(cluster, job):
    cluster.ok(f"scancel {job}", "root")
    cluster.wait_gone(job)


def sweep(cluster):
    cluster.run("gpuleash health; gpuleash reap", "root")


def test_a_rank_that_starts_at_once_goes_when_its_job_completes_and_the_user_and_the_log_are_told(cluster):
    job = running(cluster)
    cluster.ok("hold rank --workers 2 --stubborn")
    sweep(cluster)
    assert cluster.untouched("rank")
    cluster.write("job.end", "")
    cluster.wait_gone(job)
    assert not cluster.pinned() and cluster.signals("rank") == ["TERM"]
    assert "gpuleash: ended 3 processes" in cluster.read(f"slurm-{job}.out")
    told = json.loads(cluster.ok(f"gpuleash report --job {job} --json", "root"))
    assert told["total"]["leaks"] == 1 and cluster.pid("rank") in [process["pid"] for process in told["processes"]]


def test_on_a_node_where_the_job_ran_no_step(boot):
    cluster = boot(ADOPT, nodes=2)
    second = cluster.nodes[1]
    job = running(cluster, options="-N 2 --gres=gpu:1")
    next_second()
    second.ok("hold rank --respawned")
    cancel(cluster, job)
    assert not second.pinned()
    until(lambda: not second.run("pgrep -u ana", "root").out, "what would respawn it to go", SOON)


def test_status_shows_its_jobs_and_it_goes_with_the_last_of_them(cluster):
    first, second = running(cluster, "first"), allocated(cluster)
    running(cluster, "bens", "ben")
    cluster.ok("hold rank --gpu 3")
    next_second(), next_second(), next_second()
    running(cluster, "later", options="")
    (row,) = json.loads(cluster.ok("gpuleash status --json", "root"))["gpus"][3]["holders"]
    assert (row["verdict"], row["jobs"]) == ("spare", [first, second])
    cancel(cluster, second)
    sweep(cluster)
    assert cluster.untouched("rank")
    cancel(cluster, first)
    until(lambda: not cluster.pinned(3), "the rank to go", SOON)


def test_two_jobs_that_end_together_do_not_each_leave_it_to_the_other(cluster):
    jobs = running(cluster, "first"), running(cluster, "second")
    cluster.ok("hold rank")
    cluster.ok("scancel {} {}".format(*jobs))
    cluster.wait_gone()
    assert not cluster.pinned()


def test_a_waiting_job_and_one_on_another_node_neither_keep_nor_adopt(boot):
    cluster = boot(ADOPT, nodes=2)
    cluster.submit("true", options="--hold")
    elsewhere = running(cluster, "elsewhere", options="-w node2")
    next_second()
    cluster.ok("hold mine --gpu 1")
    next_second()
    here = running(cluster, options="-w node1 --gres=gpu:1")
    cluster.ok("hold rank")
    cancel(cluster, here)
    assert not cluster.pinned(0)
    cancel(cluster, elsewhere)
    sweep(cluster)
    assert cluster.untouched("mine")


def test_what_began_just_before_or_just_after_the_job_is_only_reported(cluster):
    cluster.ok("hold before --gpu 1")
    job = running(cluster)
    cluster.ok("hold rank")
    cancel(cluster, job)
    cluster.ok("hold after --gpu 1")
    sweep(cluster)
    cluster.run_empty_job("ana")
    assert not cluster.pinned(0) and cluster.untouched("before") and cluster.untouched("after")
    reported = {verdict["pid"] for verdict in cluster.log("verdict") if verdict["action"] == "report"}
    assert reported == {cluster.pid("before"), cluster.pid("after")}


def test_the_workers_that_an_older_trainer_forks_during_a_job_are_that_trainers(cluster):
    """A DataLoader forks anew at each epoch, and its trainer dies with any of its workers."""
    cluster.ok("setsid -f sh -c 'exec 9<>/dev/nvidia1; await epoch; hold worker --attached --gpu 1; true'")
    next_second()
    job = running(cluster)
    cluster.ok("touch epoch; hold rank")
    cluster.pid("worker")
    cancel(cluster, job)
    sweep(cluster)
    assert not cluster.pinned(0) and cluster.untouched("worker")


def test_an_older_server_with_no_gpu_loses_the_kernel_that_it_started_during_the_job_and_no_more(cluster):
    server = "await cell; hold kernel --attached; exec hold server --attached --gpu none"
    cluster.ok(f"setsid -f sh -c '{server}'")
    next_second()
    job = running(cluster)
    cluster.write("cell", "")
    cluster.pid("kernel")
    cancel(cluster, job)
    assert not cluster.pinned() and cluster.untouched("server")


def test_a_login_shell_and_its_editor_outlive_the_trainer_that_was_typed_there(cluster):
    job = running(cluster)
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal, "rb"):
        shell = cluster.start("exec bash --norc -i", terminal=terminal)
        keys.write(b"hold editor --attached --gpu none & hold rank --attached\n")
        cluster.pid("rank"), cluster.pid("editor")
        cancel(cluster, job)
        assert not cluster.pinned() and cluster.untouched("editor")
        keys.write(b"exit 7\n")
        assert shell.wait().code == 7


def test_a_retry_loop_that_a_remote_command_runs_goes_with_its_holder(cluster):
    """As in `ssh node 'while :; do train; done'`, where the loop's parent is sshd."""
    job = running(cluster)
    cluster.ok("cp /bin/timeout /run/sshd", "root")
    loop = cluster.start("/run/sshd 900 sh -c 'while :; do hold rank --attached; done'")
    cluster.pid("rank")
    cancel(cluster, job)
    until(lambda: loop.code is not None, "the loop to end", SOON)
    assert not cluster.pinned()


def test_only_an_ordinary_user_who_is_not_exempt_loses_anything(boot):
    cluster = boot(f"{ADOPT} ExemptUsers=ben")
    jobs = [running(cluster, user, user, "") for user in ("root", "gpud", "ben", "ana")]
    for user in ("root", "gpud", "ben", "cleo"):
        cluster.ok(f"hold {user} --gpu 1", user)
    cluster.ok("hold rank")
    cancel(cluster, " ".join(map(str, jobs)))
    cluster.wait_gone()
    sweep(cluster)
    assert not cluster.pinned(0)
    assert [user for user in ("root", "gpud", "ben", "cleo") if not cluster.untouched(user)] == []


def test_a_suspended_job_keeps_its_rank(cluster):
    job = allocated(cluster)
    cluster.ok("hold rank")
    next_second()
    cluster.ok(f"scontrol suspend {job}", "root")
    cluster.run_empty_job("ana")
    sweep(cluster)
    assert cluster.untouched("rank")
    next_second()
    cluster.ok(f"scontrol resume {job}", "root")
    cancel(cluster, job)
    assert not cluster.pinned()


def test_a_requeued_job_loses_the_rank_of_its_first_run(cluster):
    job = running(cluster)
    cluster.ok("hold rank")
    cluster.ok(f"scontrol requeuehold {job}", "root")
    until(lambda: cluster.job_state(job) == "PENDING", "the job to wait again")
    assert not cluster.pinned()


def test_each_task_of_an_array_is_a_job(cluster):
    task = "touch $SLURM_ARRAY_TASK_ID.began; await end"
    array = cluster.submit(task, options="--array=1-2 --gres=gpu:1")
    cluster.wait_file("1.began"), cluster.wait_file("2.began")
    cluster.ok("hold rank --gpu 3")
    cluster.ok(f"scancel {array}_2")
    cluster.wait_gone(array)
    assert cluster.untouched("rank")
    cluster.write("end", "")
    cluster.wait_gone()
    assert not cluster.pinned(3)


def test_a_newer_job_of_its_user_does_not_keep_a_rank_with_no_daemon_above_it(cluster):
    first = running(cluster, "first", options="")
    cluster.ok("hold server")
    next_second()
    running(cluster, "second")
    cancel(cluster, first)
    assert not cluster.pinned()


def test_nothing_is_adopted_while_the_controller_does_not_answer(boot):
    cluster = boot("GraceSeconds=1", {"MessageTimeout": "2"})
    job = running(cluster)
    next_second()
    cluster.ok("hold rank")
    next_second()
    cancel(cluster, job)
    cluster.configure(ADOPT)
    cluster.kill(cluster.daemon("slurmctld"), "STOP")
    cluster.run("gpuleash health", "root")
    assert cluster.untouched("rank")
    cluster.kill(cluster.daemon("slurmctld"), "CONT")
    sweep(cluster)
    assert not cluster.pinned()


def test_a_gentle_mode_only_says_so(boot):
    cluster = boot(f"{ADOPT} Mode=warn")
    job = running(cluster)
    cluster.ok("hold rank")
    cancel(cluster, job)
    assert cluster.untouched("rank")
    assert [(leak["outcome"], leak["job"]) for leak in cluster.log("leak")] == [("would-end", job)]
    assert "would end" in cluster.read(f"slurm-{job}.out")


def test_one_partition_may_adopt(boot):
    cluster = boot("GraceSeconds=1\nPartitionName=mpi Unowned=adopt", lines="PartitionName=mpi Nodes=ALL")
    jobs = running(cluster, "anas", options="-p mpi"), running(cluster, "bens", "ben", "")
    cluster.ok("hold rank")
    cluster.ok("hold bens --gpu 1", "ben")
    for job in jobs:
        cancel(cluster, job)
    assert not cluster.pinned(0) and cluster.untouched("bens")
