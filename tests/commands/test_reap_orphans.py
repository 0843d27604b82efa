"""`gpuleash reap --orphans`, as an ordinary user."""

import json

import pytest

REAP = "gpuleash reap --orphans"
ENGINE = "--context thread"


@pytest.fixture
def cluster(boot):
    return boot("GraceSeconds=1")


def in_job(cluster, before, command=REAP):
    """Runs both in a batch script, which then stays. Returns the job, the command's exit code and what it said."""
    job = cluster.submit(f"{before}\n{command} >said 2>&1; echo $? >code.part; mv code.part code; await end")
    cluster.wait_file("code")
    return job, int(cluster.read("code")), cluster.read("said")


def test_an_engine_goes_with_its_workers_and_nothing_else_does(cluster):
    cluster.ok("hold login --gpu 1")
    cluster.submit("hold my-other-job --gpu 1; await end", options="")
    cluster.submit("hold bens --gpu 1; await end", "ben", "")
    cluster.pid("my-other-job"), cluster.pid("bens")
    mine = "hold no-gpu --gpu none; hold child --attached --gpu 1 --workers 2 & await child.pid"
    job, code, said = in_job(cluster, f"{mine}; hold engine {ENGINE} --workers 2 --stubborn")
    assert code == 0 and "ended" in said, said
    assert not cluster.pinned(0) and cluster.signals("engine") == ["TERM"]
    assert [name for name in ("login", "my-other-job", "bens", "no-gpu", "child") if not cluster.untouched(name)] == []
    assert cluster.job_state(job) == "RUNNING"


def test_a_dead_ranks_workers_go(cluster):
    rank = f"hold rank --attached {ENGINE} --workers 3 & await rank.pid; kill -KILL $!; wait"
    assert in_job(cluster, rank)[1] == 0
    assert not cluster.pinned()


@pytest.mark.parametrize(
    ("before", "command"),
    [
        ("hold engine", f"srun {REAP}"),
        ("srun --gpuleash=job hold engine", REAP),
        ("srun --overlap sh -c 'hold engine; await end' & await engine.pid", REAP),
        ("hold engine", f"env -u SLURM_JOB_ID -u SLURM_JOBID {REAP}"),
        ("hold engine --exec /bin/sleep 900", REAP),
        ("hold engine --mapped", REAP),
        ("hold engine", f"srun -n 3 --overcommit {REAP}"),
    ],
    ids=["from-a-step", "kept-for-the-job", "of-a-live-step", "no-variable", "empty-environment", "mapped", "at-once"],
)
def test_it_reaches_all_of_its_job(cluster, before, command):
    _, code, said = in_job(cluster, before, command)
    assert code == 0 and not cluster.pinned(), said


def test_it_leaves_one_that_works_and_gives_an_idle_one_time_to_save(boot):
    cluster = boot("GraceSeconds=20")
    _, code, said = in_job(cluster, "hold writer --works 900; hold saver --saves 2")
    assert code == 0 and f"--pid {cluster.pid('writer')}" in said, said
    assert cluster.untouched("writer") and cluster.exists("saver.saved")


@pytest.mark.parametrize("command", [f"{REAP} --dry-run", "gpuleash reap"])
def test_a_dry_run_and_a_plain_reap_end_nothing(cluster, command):
    _, code, said = in_job(cluster, f"hold engine {ENGINE}", command)
    assert code == 0 and ("would end" in said.lower()) == ("dry" in command), said
    assert cluster.untouched("engine")


def test_an_orphan_that_holds_a_gpu_and_runs_it_keeps_itself_and_its_children(cluster):
    own = f"exec 9<>/dev/nvidia1; hold child --attached --gpu 1 & await child.pid; await orphaned; {REAP}; touch lived"
    _, code, _ = in_job(cluster, f"hold engine; setsid -f bash -c '{own}; await end'; touch orphaned", "await lived")
    assert code == 0 and not cluster.pinned(0)
    assert cluster.untouched("child")


def test_outside_any_job_it_ends_only_the_callers_orphans_of_no_job(cluster):
    cluster.submit("hold in-job --gpu 1; hold unmarked --gpu 1 --mark -1; await end", options="")
    cluster.start("hold with-parent --attached --gpu 1; true")
    cluster.ok("hold bens --gpu 1", "ben")
    cluster.pid("unmarked"), cluster.pid("with-parent")
    cluster.ok(f"hold engine {ENGINE}; {REAP}")
    assert not cluster.pinned(0)
    assert [name for name in ("in-job", "unmarked", "with-parent", "bens") if not cluster.untouched(name)] == []


def test_it_works_where_there_is_no_slurm(node):
    node.configure("GraceSeconds=1")
    assert json.loads(node.ok(f"hold engine; {REAP} --json"))
    assert not node.pinned()


def test_a_variable_that_names_the_users_other_job_does_not_turn_it_on_that_job(cluster):
    other = cluster.submit("hold other --gpu 1; await end", options="")
    cluster.pid("other")
    in_job(cluster, "hold engine", f"SLURM_JOB_ID={other} {REAP}")
    assert not cluster.pinned(0) and cluster.untouched("other")


def test_root_is_a_caller_like_any_other(cluster):
    cluster.submit("hold in-job; await end")
    cluster.pid("in-job")
    cluster.ok("hold login")
    cluster.ok("hold monitor", "gpud")
    cluster.ok(REAP, "root")
    assert all(map(cluster.untouched, ("in-job", "login", "monitor")))


def test_as_root_it_leaves_the_nodes_own_daemons(cluster):
    """Every daemon is an orphan, and nvidia-persistenced and DCGM hold every GPU."""
    cluster.ok("hold persistenced --gpu 0,1,nvidiactl", "root")
    cluster.run(REAP, "root")
    assert cluster.untouched("persistenced")


def test_in_a_job_with_no_plugin_it_takes_an_engine_that_erased_its_job_id(boot):
    cluster = boot("GraceSeconds=1", leash=False)
    cluster.ok("hold login --gpu 1")
    _, code, said = in_job(cluster, "hold engine --bare --exec /bin/sleep 900")
    assert code == 0 and not cluster.pinned(0), said
    assert cluster.untouched("login")


def test_a_plain_reap_takes_the_earlier_run_of_a_requeued_job_with_no_plugin(boot):
    cluster = boot("GraceSeconds=1", leash=False)
    first_run = '[ -n "$SLURM_RESTART_COUNT" ] || { hold earlier; scontrol requeue $SLURM_JOB_ID; sleep 900; }'
    _, code, said = in_job(cluster, f"{first_run}; hold own --gpu 1", "gpuleash reap")
    assert code == 0 and not cluster.pinned(0), said
    assert cluster.untouched("own")


def test_from_python_it_returns_what_it_ended_and_prints_nothing(node):
    node.ok("hold engine; nohup hold wanted --gpu 1")
    call = "from gpuleash import leash; print([(each['pid'], each['gpus']) for each in leash.reap({})])"
    assert node.ok(f'python -c "{call.format("")}" 2>&1') == "[]"
    assert node.ok(f'python -c "{call.format("orphans=True")}" 2>&1') == f"[({node.pid('engine')}, [0])]"
    assert node.untouched("wanted")
