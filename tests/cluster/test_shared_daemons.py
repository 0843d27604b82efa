"""One daemon serves several jobs or tasks of a user. It stays while it does, and goes when the last has ended."""

import pytest

from cluster.scenes import FOR_EVER, act, step, sweep_every_way, wait_sweeps, wait_verdict
from lab.files import program_text
from lab.node import GPUS, MINORS, OWN_GPU
from lab.waiting import until

SECOND_GPU = MINORS[1]
# `reap`, with a client that calls after the last scan before the signal.
LATE_CALL = program_text(__file__, "late_call.py")


@pytest.fixture
def cluster(boot):
    return boot("GraceSeconds=1")


def server(address="socket", first="gpu()"):
    return act("server", f"detach(); {first}; listen({address!r}); ready(); idle()")


def client(address="socket", name="client", line="pass"):
    return act(name, f"until('server.pid'); call({address!r}, {line!r}); ready(); until('end-{name}')")


def begin(cluster, script, name):
    """A job that runs until `end`. Returns once the actor `name` is ready. The nth such job has index n."""
    job = cluster.submit(f"{script}; await end-$SLURM_JOB_ID")
    cluster.pid(name)
    return job


def end(cluster, job, *clients):
    for name in (*clients, job):
        cluster.write(f"end-{name}", "")
    cluster.wait_gone(job)
    wait_sweeps(cluster)


def test_a_server_stays_until_the_last_of_three_jobs_has_ended(cluster):
    address = "@socket"
    first = begin(cluster, server(address), "server")
    second = begin(cluster, client(address), "client")
    third = begin(cluster, "srun " + client(address, "last"), "last")
    end(cluster, first)
    end(cluster, second, "client")
    sweep_every_way(cluster)
    assert cluster.untouched("server")
    end(cluster, third, "last")
    assert not cluster.pinned()


def test_a_server_goes_when_its_jobs_are_cancelled_together(cluster):
    jobs = [begin(cluster, server(), "server"), *(begin(cluster, client(name=name), name) for name in "ab")]
    cluster.ok(f"scancel {' '.join(map(str, jobs))}")
    cluster.wait_gone()
    assert not cluster.pinned()


def test_a_server_goes_once_its_client_has_gone_although_that_job_runs_on(cluster):
    first = begin(cluster, server(), "server")
    begin(cluster, client(), "client")
    end(cluster, first)
    assert cluster.untouched("server")
    cluster.write("end-client", "")
    cluster.wait_dead(cluster.pid("client"))
    cluster.ok("gpuleash health", "root")
    assert not cluster.pinned()


def test_a_client_that_a_running_job_has_detached_counts(cluster):
    first = begin(cluster, server(), "server")
    second = begin(cluster, act("client", "detach(); call('socket'); ready(); idle()"), "client")
    end(cluster, first)
    assert cluster.untouched("server")
    end(cluster, second)
    assert not cluster.pinned()


def test_no_other_connection_spares_a_leak(cluster):
    """Not another user's job, not a login, not another leftover, and not a call that the leak itself has made."""
    address, hub = "7000", "7001"
    begin(cluster, act("sibling", f"listen({hub!r}); ready(); idle()"), "sibling")
    leftover = act("leftover", f"detach(); call({address!r}); ready(); idle()")
    leaker = begin(cluster, f"{server(address, f'gpu({SECOND_GPU}); call({hub!r})')}; {leftover}", "leftover")
    cluster.submit(client(address, "stranger"), "ben")
    cluster.start(client(address, "login"))
    cluster.pid("stranger"), cluster.pid("login")
    end(cluster, leaker)
    assert not cluster.pinned(SECOND_GPU)
    assert all(cluster.untouched(name) for name in ("sibling", "stranger", "login"))


def test_the_tasks_of_an_array_keep_none_of_each_others_leaks(cluster):
    leak = f"{OWN_GPU}; n=$SLURM_ARRAY_TASK_ID; hold leak$n --gpu $minor --workers 2"
    cluster.submit(f"{leak}; await end$n", options=f"--array=0-4 --gres=gpu:{GPUS // 4}")
    for task in range(4):
        cluster.pid(f"leak{task}")
    cluster.write("end1", "")
    cluster.pid("leak4")  # It has the GPUs that task 1 had.
    assert not cluster.alive(cluster.pid("leak1"))
    assert all(cluster.untouched(f"leak{task}") for task in (0, 2, 3, 4))


def test_work_on_a_running_jobs_gpu_keeps_its_daemon_and_not_the_finished_jobs_own_work(cluster):
    order = "act asker \"call('socket', '''start('{}', 'gpu({}); ready(); idle()')''')\""
    first = begin(cluster, f"{server(first='pass')}; {order.format('early', 0)}", "early")
    second = begin(cluster, order.format("late", SECOND_GPU), "late")
    end(cluster, first)
    sweep_every_way(cluster)
    assert cluster.untouched("late") and cluster.untouched("server")
    assert not cluster.pinned(0)
    end(cluster, second)
    assert not cluster.pinned(SECOND_GPU) and not cluster.alive(cluster.pid("server"))


def test_a_steps_server_stays_for_another_step_and_goes_with_it(cluster):
    job = cluster.allocate()
    first = cluster.start(step(f"{server()}; await client.pid", f"--jobid={job} --overlap"))
    second = cluster.start(f"srun --jobid={job} --overlap {client()}")
    assert first.wait().code == 0
    sweep_every_way(cluster)
    assert cluster.untouched("server")
    cluster.write("end-client", "")
    assert second.wait().code == 0
    cluster.ok(f"srun --jobid={job} flock -xn /dev/nvidia0 true")


def two_tasks(cluster, first, second):
    tasks = f"if [ $SLURM_PROCID = 0 ]; then {first}; else {second}; fi"
    return cluster.submit(f"{step(tasks)}; sleep 900", options="-n 2 --gres=gpu:1")


def test_a_failed_tasks_server_stays_for_the_other_task_and_goes_with_the_step(cluster):
    job = two_tasks(cluster, f"{server('7000')}; await client.pid; kill -KILL $$", client("7000"))
    wait_verdict(cluster, "server")
    sweep_every_way(cluster)
    assert cluster.untouched("server")
    cluster.write("end-client", "")
    cluster.wait_free()
    assert cluster.job_state(job) == "RUNNING"


@pytest.mark.parametrize("link", ["listen", "call"])
def test_a_crashed_ranks_workers_go_although_they_hold_its_socket_to_a_live_rank(cluster, link):
    listens, calls = "listen('7000'); note('up'); until('linked')", "call('7000'); open('linked', 'w')"
    own, other = (
        (listens, f"until('rank.up'); {calls}") if link == "listen" else (f"until('live.up'); {calls}", listens)
    )
    rank = act("rank", f"gpu(); {own}; [os.fork() or idle() for _ in range(3)]; ready(); idle()")
    two_tasks(cluster, f"exec {rank}", act("live", f"{other}; ready(); idle()"))
    cluster.pid("live")
    cluster.kill(cluster.pid("rank"))
    cluster.wait_free()
    assert cluster.untouched("live")


@pytest.mark.parametrize("gpu", [SECOND_GPU, "none"], ids=["on its GPU", "before it opens its GPU"])
def test_two_batch_jobs_share_a_tmux_server(cluster, gpu):
    cluster.configure("GraceSeconds=1 Scope=all")
    first = begin(cluster, "tmux new -d hold early --attached", "early")
    second = begin(cluster, f"tmux new -d hold late --attached --gpu {gpu}", "late")
    end(cluster, first)
    sweep_every_way(cluster)
    assert cluster.untouched("late")
    assert not cluster.pinned(0)
    end(cluster, second)
    until(lambda: cluster.run("pgrep tmux").code == 1, "the server to end")
    assert not cluster.alive(cluster.pid("late"))


def test_a_pane_in_a_running_jobs_tmux_server_goes_by_the_time_both_jobs_have_ended(cluster):
    first = begin(cluster, "tmux new -d hold early --attached", "early")
    second = begin(cluster, f"tmux new -d hold late --attached --gpu {SECOND_GPU}", "late")
    end(cluster, second)
    assert cluster.untouched("early")
    end(cluster, first)
    assert not cluster.pinned(0) and not cluster.pinned(SECOND_GPU)


def test_two_tasks_share_a_tmux_server(cluster):
    first = "tmux new -d hold early --attached; await late.pid; exit 1"
    two_tasks(cluster, first, "await early.pid; tmux new -d hold late --attached --gpu 1; tmux wait-for finished")
    wait_verdict(cluster, "early")
    sweep_every_way(cluster)
    assert cluster.untouched("late")
    cluster.ok("tmux wait-for -S finished")
    cluster.wait_free(0)
    cluster.wait_free(1)


@pytest.mark.parametrize(
    ("listener", "caller"),
    [
        ("socket.create_server(('::', 7000), family=socket.AF_INET6, dualstack_ipv6=True)", "127.0.0.1"),
        ("socket.create_server(('::1', 7000), family=socket.AF_INET6)", "::1"),
        ("socket.create_server(('', 7000))", "127.0.0.2"),
    ],
    ids=["dual stack", "IPv6", "another address"],
)
def test_a_tcp_client_counts_however_it_calls(cluster, listener, caller):
    first = begin(cluster, act("server", f"detach(); gpu(); s = {listener}; ready(); c = s.accept(); idle()"), "server")
    begin(cluster, act("client", f"c = socket.create_connection(({caller!r}, 7000)); ready(); idle()"), "client")
    end(cluster, first)
    assert cluster.untouched("server")


@pytest.mark.parametrize("address", ["socket", "7000"], ids=["unix", "tcp"])
def test_a_client_that_is_not_yet_accepted_counts(cluster, address):
    opened = f"s, where = endpoint({address!r})"
    first = begin(
        cluster, act("server", f"detach(); gpu(); {opened}; s.bind(where); s.listen(); ready(); idle()"), "server"
    )
    begin(cluster, act("client", f"{opened}; s.connect(where); ready(); idle()"), "client")
    end(cluster, first)
    assert cluster.untouched("server")


def test_a_client_that_calls_during_the_grace_counts(boot):
    cluster = boot(FOR_EVER)
    cluster.submit("await go; " + act("server", "detach(); gpu(); listen('socket'); ready(); write()"))
    second = begin(cluster, "echo $$ >shell.pid; await call; " + client(), "shell")
    cluster.write("go", "")
    wait_verdict(cluster, "server")
    cluster.write("call", "")
    cluster.pid("client")
    cluster.configure("GraceSeconds=1")
    cluster.wait_gone(1)
    assert cluster.untouched("server")
    end(cluster, second, "client")
    assert not cluster.pinned()


def test_a_client_in_a_job_with_no_gpu_counts_and_the_first_job_is_told_in_the_end(cluster):
    cluster.configure("GraceSeconds=1 Scope=all")
    first = begin(cluster, server(first="pass"), "server")
    second = cluster.submit(client(), options="")
    cluster.pid("client")
    end(cluster, first)
    assert cluster.untouched("server")
    end(cluster, second, "client")
    assert not cluster.alive(cluster.pid("server"))
    assert "1 process that job 1 left behind" in cluster.read(f"slurm-{first}.out")


def test_its_own_users_next_job_on_a_shared_servers_gpu_starts_and_is_told(cluster):
    first = begin(cluster, server(), "server")
    begin(cluster, client(), "client")
    end(cluster, first)
    job = cluster.complete("true")
    assert f"pid {cluster.pid('server')}" in cluster.read(f"slurm-{job}.out")
    assert cluster.untouched("server")


def test_a_steps_server_goes_as_soon_as_the_step_that_used_it_has_ended(cluster):
    job = cluster.allocate()
    cluster.start(f"srun --jobid={job} --overlap {client()}")
    cluster.ok(step(f"{server()}; await client.pid", f"--jobid={job} --overlap"))
    wait_verdict(cluster, "server")
    assert cluster.untouched("server")
    cluster.write("end-client", "")
    cluster.wait_free()


def test_a_failed_tasks_server_goes_when_its_client_fails_too_while_a_third_task_runs(cluster):
    tasks = f"""case $SLURM_PROCID in 0) {server()}; await client.pid;; 1) {client()};;
    2) exec hold third --attached --gpu {SECOND_GPU};; esac; exit 1"""
    cluster.submit(step(tasks), options="-n 3 --gres=gpu:2")
    wait_verdict(cluster, "server")
    cluster.write("end-client", "")
    cluster.wait_free()
    assert cluster.untouched("third")


def test_a_client_that_calls_between_the_scan_and_the_signal_keeps_its_server(boot):
    cluster = boot("Mode=audit")
    cluster.complete(server())
    wait_sweeps(cluster)
    second = cluster.submit(f"touch began; await call; {client()}", options="--gpuleash=job")  # So no hook stays.
    cluster.wait_file("began")
    wait_sweeps(cluster)
    cluster.configure("GraceSeconds=0")
    cluster.ok('python -c "$LATE_CALL"', "root", LATE_CALL=LATE_CALL)
    assert cluster.exists("client.pid") and cluster.untouched("server")
    end(cluster, second, "client")
    assert not cluster.alive(cluster.pid("server"))
