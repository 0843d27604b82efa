"""Whose a process is, by each kind of evidence. The log calls them rows 1 to 5."""

import json

from cluster.scenes import act, precede_epilog_script, step, wait_sweeps

FORGOTTEN = 9999  # The controller has no such job.


def verdict(cluster, name):
    """What a sweep by hand would make of it now."""
    shown = json.loads(cluster.ok("gpuleash reap --dry-run --json", "root"))
    (entry,) = (entry for entry in shown["processes"] if entry["pid"] == cluster.pid(name))
    return entry["row"], entry["action"], entry["reason"]


def logged(cluster, name):
    (entry,) = (entry for entry in cluster.log("verdict") if entry["pid"] == cluster.pid(name))
    return entry


def test_row_1_a_job_that_runs_the_sweep_does_not_end_itself(cluster):
    assert cluster.ok("srun sh -c 'exec 7</dev/nvidia0; gpuleash reap; echo alive'", "root").endswith("alive")


def test_row_1_slurms_names_protect_nobody(cluster):
    cluster.complete("hold leak --comm slurmd", "root")
    assert not cluster.pinned()


def test_row_2_a_live_step_keeps_a_process_with_a_finished_steps_mark_and_job(cluster):
    job = cluster.submit("ulimit -Sx >mark; hold old --gpu 2; await go")
    cluster.pid("old")
    cluster.submit(f"SLURM_JOB_ID={job} hold live --attached --mark $(cat mark); true")
    cluster.pid("live")
    cluster.write("go", "")
    cluster.wait_gone(job)
    assert not cluster.pinned(2)
    assert cluster.untouched("live")


def test_row_3_the_mark_decides_and_the_log_has_the_evidence(cluster):
    job = int(cluster.ok("srun sh -c 'echo $SLURM_JOB_ID; SLURM_JOB_ID=777 hold leak --gpu 2'"))
    cluster.wait_gone(job)
    entry = logged(cluster, "leak")
    expected = {"row": 3, "action": "end", "reason": "step-over", "job": job, "step": "0", "user": "ana", "gpus": [2]}
    assert expected.items() <= entry.items()
    assert {"mark", "step_ended_seconds_ago"} <= entry["evidence"].keys()
    assert "hold leak --gpu 2" in entry["command"]


def test_row_3_an_orphan_of_a_live_step_outlives_other_steps_and_jobs(cluster):
    job = cluster.submit("srun --overlap sh -c 'hold live; sleep 900'")
    cluster.pid("live")
    cluster.ok(f"srun --jobid={job} --overlap hold leak --gpu 1")
    cluster.run_empty_job("ana")
    cluster.ok("gpuleash health", "root")
    assert not cluster.pinned(1)
    assert cluster.untouched("live")


def test_row_3_a_suspended_job_is_alive(cluster):
    job = cluster.submit("hold live; sleep 900")
    cluster.pid("live")
    cluster.ok(f"scontrol suspend {job}", "root")
    cluster.run_empty_job("ana")
    cluster.ok("gpuleash health", "root")
    assert cluster.untouched("live")


def test_row_4_an_unmarked_orphan_goes_with_the_job_in_its_environment(cluster):
    job = cluster.submit("hold leak --mark -1 --workers 2; await go")
    cluster.pid("leak")
    cluster.run_empty_job()
    assert cluster.untouched("leak")
    cluster.write("go", "")
    cluster.wait_gone(job)
    assert not cluster.pinned()
    assert logged(cluster, "leak")["row"] == 4


def test_row_4_a_leak_older_than_the_first_hook_goes_once_the_controller_has_forgotten_its_job(cluster):
    cluster.ok("hold leak", SLURM_JOB_ID=FORGOTTEN)
    assert cluster.next_job_finds_gpus_free()
    assert logged(cluster, "leak")["evidence"]["controller"] == "FORGOTTEN"


def test_row_4_a_process_begun_after_its_job_ended_has_only_a_stale_variable(cluster):
    job = cluster.run_empty_job("ana")
    cluster.ok("hold later", SLURM_JOB_ID=job)
    cluster.run_empty_job()
    assert verdict(cluster, "later") == (5, "report", "unowned")
    assert cluster.untouched("later")


def test_row_4_an_allocation_with_no_step_is_alive(cluster):
    cluster.ok("hold live", SLURM_JOB_ID=cluster.allocate())
    cluster.run_empty_job()
    assert verdict(cluster, "live") == (4, "spare", "job-not-over")
    assert cluster.untouched("live")


def test_row_4_spares_what_is_not_an_orphan_or_has_a_terminal(cluster):
    cluster.start("hold child --attached; true", SLURM_JOB_ID=FORGOTTEN)
    cluster.ok("setsid -f script -qc 'hold typed --attached' /dev/null >/dev/null </dev/zero", SLURM_JOB_ID=FORGOTTEN)
    cluster.pid("child"), cluster.pid("typed")
    cluster.run_empty_job()
    assert cluster.untouched("child")
    assert cluster.untouched("typed")


def test_row_4_spares_another_clusters_job(cluster):
    cluster.ok("hold other", SLURM_JOB_ID=FORGOTTEN, SLURM_CLUSTER_NAME="elsewhere")
    cluster.run_empty_job()
    assert cluster.untouched("other")


def test_row_5_a_system_daemon_is_spared_whatever_its_environment_says(boot):
    cluster = boot("Unowned=reap")
    for user in ("root", "gpud"):
        cluster.ok(f"hold {user}", user, SLURM_JOB_ID=FORGOTTEN)
    cluster.run_empty_job()
    cluster.ok("gpuleash health", "root")
    assert cluster.untouched("root") and cluster.untouched("gpud")


def test_row_5_a_holder_of_no_job_is_reported_once_and_spared(cluster):
    cluster.ok("hold login")
    cluster.run_empty_job("ana")
    cluster.run_empty_job("ana")
    assert cluster.untouched("login")
    assert (logged(cluster, "login")["row"], logged(cluster, "login")["action"]) == (5, "report")


def test_under_scope_all_what_holds_no_gpu_lives_until_its_job_ends(cluster):
    cluster.configure("GraceSeconds=2 Scope=all")
    job = cluster.allocate()
    cluster.ok(f"srun --jobid={job} sh -c 'hold helper --gpu none; hold leak'; srun --jobid={job} true")
    assert not cluster.pinned()
    assert cluster.untouched("helper")
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)
    assert cluster.signals("helper") == ["TERM"]


def test_a_supervisor_is_signalled_before_its_worker(cluster):
    cluster.ok("srun --gres=gpu:1 hold leak --workers 3")
    cluster.wait_gone()
    pids = [pid for event in cluster.log("signal") for pid in event["pids"]]
    assert (pids[0], len(pids)) == (cluster.pid("leak"), 4)


def test_what_a_spared_daemon_starts_for_later_steps_belongs_to_the_job(cluster):
    job = cluster.allocate()
    daemons = "sh -c 'await go; hold actor --attached; :' & sh -c 'await go; exec hold late --attached --gpu 1' &"
    cluster.ok(f'srun --jobid={job} sh -c "exec >/dev/null 2>&1; $DAEMONS"; srun --jobid={job} true', DAEMONS=daemons)
    cluster.write("go", "")
    cluster.pid("actor"), cluster.pid("late")
    cluster.ok(f"srun --jobid={job} true")
    assert cluster.untouched("late")
    cluster.ok("gpuleash health", "root")
    assert cluster.untouched("actor") and cluster.untouched("late")
    cluster.ok(f"scancel {job}")
    assert cluster.next_job_finds_gpus_free()


def test_a_hook_that_first_looks_after_srun_has_returned_takes_only_the_steps_workers(cluster):
    precede_epilog_script(cluster, f'[ -z "$GPULEASH_STEP" ] || until [ -e {cluster.home}/look ]; do sleep 0.1; done')
    server = act("server", "detach(); ready(); until('open'); gpu(1); done(); idle()")
    trainer = act("trainer", "gpu(0); fork(); ready(); idle()")
    cluster.submit(f"{step(f'{server}; {trainer}')}; touch open; await end")
    cluster.wait_file("server.done")
    cluster.write("look", "")
    cluster.wait_dead(cluster.pid("trainer"))
    wait_sweeps(cluster)
    assert cluster.untouched("server")
    cluster.write("end", "")
    cluster.wait_dead(cluster.pid("server"))
