"""`gpuleash reap`, run by a user on a cluster that has no hooks."""

import json

import pytest

from lab.waiting import until


@pytest.fixture
def cluster(boot):
    return boot(leash=False)


def leak(cluster, name, how="", user="ana"):
    """Run a job to its end that leaves `hold NAME`, and return its id."""
    job = cluster.submit(f"hold {name} {how}", user)
    cluster.wait_gone(job)
    assert cluster.untouched(name)
    return job


def test_it_ends_what_the_users_finished_job_left(cluster):
    job = leak(cluster, "left", "--workers 4")
    assert f"of job {job} " in cluster.ok("gpuleash reap")
    assert cluster.signals("left") == ["TERM"]
    assert not cluster.pinned()
    assert cluster.ok("gpuleash reap") == "Nothing to end."
    assert not cluster.exists("/run/gpuleash")


@pytest.mark.parametrize(("first_line", "found"), [("true", "pinned"), ("gpuleash reap", "free")])
def test_as_the_first_line_of_a_job_script_it_frees_the_gpu(cluster, first_line, found):
    leak(cluster, "left", "--workers 2")
    job = cluster.submit(f"set -e\n{first_line}\nflock -xn /dev/nvidia0 echo free || echo pinned")
    cluster.wait_gone(job)
    assert cluster.read(f"slurm-{job}.out").split()[-1] == found
    assert cluster.job_state(job) == "COMPLETED"


def test_every_task_of_a_step_may_run_it_at_once(cluster):
    leak(cluster, "left", "--workers 2")
    cluster.ok("srun -n 4 sh -c 'gpuleash reap && flock -xw 60 /dev/nvidia0 true'")


def test_what_a_cancelled_job_left_is_ended_even_if_it_ignores_sigterm(cluster):
    job = cluster.submit("hold left --stubborn; touch started; sleep 900")
    cluster.wait_file("started")
    cluster.configure("GraceSeconds=2")
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)
    cluster.ok("gpuleash reap")
    assert not cluster.pinned()


def test_a_leftover_that_is_still_saving_may_finish(cluster):
    leak(cluster, "left", "--works 8")
    cluster.ok("gpuleash reap")
    assert cluster.exists("left.worked")
    assert not cluster.pinned()


def test_other_users_leftovers_are_spared(cluster):
    leak(cluster, "bens", "--gpu 1", "ben")
    leak(cluster, "anas")
    assert "ben" not in cluster.ok("gpuleash reap")
    assert not cluster.alive(cluster.pid("anas"))
    assert cluster.untouched("bens")


def test_live_work_is_spared(cluster):
    cluster.submit("hold daemon --gpu 1; srun hold task --attached --gpu 1")
    allocation = cluster.allocate()
    cluster.ok(f"srun --jobid {allocation} hold between-steps --gpu 2; hold over-ssh --gpu 3")
    leak(cluster, "left", "--gpu 2")
    cluster.pid("task")
    cluster.ok("srun sh -c 'hold own-job --gpu 1; gpuleash reap'")
    assert not cluster.alive(cluster.pid("left"))
    for name in ("daemon", "task", "between-steps", "over-ssh", "own-job"):
        assert cluster.untouched(name), name


def test_a_process_that_began_after_its_job_is_spared(cluster):
    """As from a shell that salloc left the variable in."""
    job = cluster.run_empty_job("ana")
    end = int(cluster.ok(f"squeue -h -t all -j {job} -o %e", SLURM_TIME_FORMAT="%s"))
    until(lambda: int(cluster.ok("date +%s")) > end + 1, "the job's last second to pass")
    cluster.ok(f"SLURM_JOB_ID={job} hold later; gpuleash reap")
    assert cluster.untouched("later")


def test_job_and_dry_run_narrow_it(cluster):
    first = leak(cluster, "first")
    second = leak(cluster, "second", "--gpu 1")
    shown = json.loads(cluster.ok("gpuleash reap --dry-run --json"))["processes"]
    assert {(entry["job"], entry["outcome"]) for entry in shown} == {(first, "would-end"), (second, "would-end")}
    assert cluster.untouched("first")
    cluster.ok(f"gpuleash reap --job {first}")
    assert not cluster.pinned()
    assert cluster.untouched("second")


def test_with_the_controller_down_nothing_is_ended(cluster):
    leak(cluster, "left")
    controller = cluster.daemon("slurmctld")
    cluster.kill(controller)
    cluster.wait_dead(controller)
    assert "no answer from the controller" in cluster.ok("gpuleash reap")
    assert cluster.untouched("left")


def test_a_job_that_the_controller_has_forgotten_is_over(boot):
    cluster = boot(leash=False, slurm={"MinJobAge": "2"})
    job = leak(cluster, "left")
    until(lambda: "Invalid job id" in cluster.run(f"squeue -t all -j {job}", "root").err, "the job to be forgotten")
    cluster.ok("gpuleash reap")
    assert not cluster.pinned()


def test_under_private_data_own_jobs_are_still_told_apart(boot):
    cluster = boot(leash=False, slurm={"PrivateData": "jobs"})
    cluster.ok(f"srun --jobid {cluster.allocate()} hold live --gpu 1")
    leak(cluster, "left")
    cluster.ok("gpuleash reap")
    assert not cluster.pinned()
    assert cluster.untouched("live")


@pytest.mark.parametrize("private", ["jobs", None])
def test_a_live_job_of_another_user_is_not_taken_for_a_forgotten_one(boot, private):
    """ben's job has started a process as ana, as `sudo -E -u ana` would."""
    cluster = boot(leash=False, slurm={"PrivateData": private})
    cluster.submit("export -p >part; chmod a+r part; mv part environment; sleep 900", "ben")
    cluster.wait_file("environment")
    cluster.ok("(. ./environment; hold guest); gpuleash reap")
    assert cluster.untouched("guest")


def test_hidepid_does_not_get_in_the_way(cluster):
    cluster.submit("hold daemon --gpu 1; hold task --attached --gpu 1")
    leak(cluster, "left", "--gpu 2")
    cluster.pid("task")
    cluster.ok("mount -o remount,hidepid=2 /proc", "root")
    cluster.ok("gpuleash reap")
    assert not cluster.pinned()
    assert cluster.untouched("daemon")
    assert cluster.untouched("task")
