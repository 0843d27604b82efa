"""What each setting does. GraceSeconds is in test_letting_finish.py, and KillWaitSeconds in test_drain.py."""

from cluster.scenes import wait_sweeps
from lab.waiting import until


def leak_and_wait(cluster, script="srun hold leak", user="ana"):
    cluster.complete(script, user)


def test_mode_audit_logs_what_it_would_end_and_signals_nothing(boot):
    cluster = boot("Mode=audit")
    leak_and_wait(cluster)
    cluster.ok("gpuleash health; gpuleash reap", "root")
    assert cluster.untouched("leak")
    assert [event["outcome"] for event in cluster.log("leak")] == ["would-end"]
    assert cluster.log("signal") == []


def test_mode_off_does_nothing(boot):
    cluster = boot("Mode=off")
    leak_and_wait(cluster)
    assert cluster.untouched("leak")
    assert cluster.ok("srun bash -c 'ulimit -Sx'") == "unlimited"
    cluster.wait_gone()
    assert (cluster.log(), cluster.records()) == ([], [])


def test_a_missing_file_gives_the_defaults(cluster):
    cluster.path("/etc/slurm/gpuleash.conf").unlink()
    leak_and_wait(cluster)
    assert not cluster.pinned()


def test_reap_at_job_keeps_a_steps_daemon_until_the_job_ends(boot):
    cluster = boot("ReapAt=job")
    job = cluster.allocate()
    cluster.ok(f"srun --jobid={job} hold daemon; srun --jobid={job} true")
    cluster.ok("gpuleash health", "root")
    assert cluster.untouched("daemon")
    cluster.ok(f"scancel {job}")
    assert cluster.next_job_finds_gpus_free()


def test_scope_gpu_leaves_what_holds_no_gpu_and_supervises_no_holder(boot):
    cluster = boot("Scope=gpu GraceSeconds=1")
    leak_and_wait(cluster, "hold agent --gpu none; hold leak --respawned")
    cluster.ok("gpuleash health", "root")
    assert cluster.untouched("agent")
    assert not cluster.pinned()
    assert cluster.run("pgrep -f 'hold [l]eak'").code == 1


def test_unowned_reap_ends_a_rank_from_ssh_once_its_user_has_no_job_on_the_node(boot):
    cluster = boot("Unowned=reap")
    first, second = cluster.allocate(), cluster.allocate()
    cluster.ok("hold rank --workers 2; hold editor --gpu none")
    cluster.ok(f"scancel {first}")
    cluster.wait_gone(first)
    cluster.ok("gpuleash health", "root")
    assert cluster.untouched("rank")
    cluster.ok(f"scancel {second}")
    cluster.wait_gone(second)
    assert not cluster.pinned()
    assert cluster.untouched("editor")


def test_exempt_users_are_matched_whole(boot):
    cluster = boot("ExemptUsers=ben, nobody-here,an,600")
    leak_and_wait(cluster, "srun hold kept --gpu 1", "ben")
    leak_and_wait(cluster)
    assert cluster.untouched("kept")
    assert not cluster.pinned(0)


def test_exempt_programs_go_by_the_executable_and_not_by_a_name(cluster):
    cluster.ok("mkdir /run/bin; cd /run/bin; cp /bin/sleep keeper; cp /bin/sleep keeper2; ln -s keeper link", "root")
    cluster.configure("ExemptPrograms=/run/bin/link")
    script = (
        "cp /bin/sleep keeper; hold kept --gpu 1 --exec /run/bin/keeper 900; hold longer --exec /run/bin/keeper2 900"
    )
    leak_and_wait(cluster, f"{script}; hold copy --exec ./keeper 900; hold named --comm keeper")
    assert cluster.alive(cluster.pid("kept"))
    assert not cluster.pinned(0)


def test_log_file_and_metrics_file_go_where_they_are_set(boot):
    cluster = boot("LogFile=/run/leash.log\nMetricsFile=/run/leash.prom")
    leak_and_wait(cluster)
    until(lambda: 'gpuleash_leaks_total{outcome="ended"} 1' in cluster.read("/run/leash.prom"), "the counter")
    assert '"event":"leak"' in cluster.read("/run/leash.log")
    assert cluster.log() == []


def test_with_a_bad_file_hooks_log_the_line_and_kill_nothing_until_it_is_mended(boot):
    cluster = boot("# ours\nExemptUser=ana")
    leak_and_wait(cluster)
    assert cluster.untouched("leak")
    assert (cluster.job_state(1), cluster.state()) == ("COMPLETED", "idle")
    assert "line 2: unknown key 'ExemptUser'. Did you mean ExemptUsers?" in cluster.log("notice")[0]["message"]
    for command in ("gpuleash reap", "gpuleash health", f"SLURM_JOB_ID=1 {cluster.hooks}/epilog"):
        done = cluster.run(command, "root")
        assert (done.code, "gpuleash.conf, line 2" in done.err) == (2, True)
    cluster.configure("")
    assert cluster.next_job_finds_gpus_free()


def test_a_change_of_mode_reaches_the_next_step_of_a_running_job(boot):
    cluster = boot("Mode=audit")
    job = cluster.allocate()
    cluster.ok(f"srun --jobid={job} hold first --gpu 1")
    wait_sweeps(cluster)
    cluster.configure("Mode=enforce GraceSeconds=1")
    assert cluster.untouched("first")
    cluster.ok(f"srun --jobid={job} hold second")
    cluster.wait_free(0)
