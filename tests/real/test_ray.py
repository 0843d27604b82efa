"""Ray's daemons detach and never sit still, and its actors rename themselves, which erases their environment."""

import pytest

from lab.waiting import until

HEAD = f"ray start --head --num-cpus 1 --include-dashboard false --object-store-memory {80 << 20}"
# Ray then keeps to loopback, and reports to nobody.
ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0, "RAY_USAGE_STATS_ENABLED": 0}


def allocate_with_head(cluster, options=""):
    job = cluster.allocate()
    cluster.ok(f"ray get-auth-token --generate >/dev/null; srun --jobid {job} {options} {HEAD}", **ENV)
    return job


def start_driver(cluster, job, name):
    driver = cluster.start(f"srun --overlap --jobid {job} python ray_driver.py {name}", **ENV)
    until(lambda: cluster.exists(f"{name}.pid") or driver.code is not None, "the actor to start")
    assert driver.code is None, driver.err
    return driver


def finish(cluster, driver, name):
    cluster.write(f"{name}.go", "")
    assert driver.wait().code == 0, driver.err
    assert cluster.read(f"{name}.result") == "trained"


def ray_processes(cluster):
    return cluster.run("pgrep -u ana -f 'ray[/:]'", "root").out.split()


@pytest.mark.parametrize(
    ("leash", "options"), [(False, ""), (True, ""), (True, "--gpuleash=job")], ids=["plain", "leashed", "kept"]
)
def test_a_head_that_an_earlier_step_detached_serves_later_steps(site, leash, options):
    cluster = site(leash)
    job = allocate_with_head(cluster, options)
    first = start_driver(cluster, job, "first")
    cluster.ok(f"srun --overlap --jobid {job} true")
    if leash:
        cluster.ok("gpuleash health", "root")
    finish(cluster, first, "first")
    cluster.wait_free()
    finish(cluster, start_driver(cluster, job, "second"), "second")
    assert not cluster.log("signal")


def cancel_with_a_detached_actor(cluster):
    job = allocate_with_head(cluster)
    cluster.ok(f"touch a.go; srun --jobid {job} python ray_driver.py a --detached", **ENV)
    actor = cluster.pid("a")
    assert cluster.status(actor, "Name") == "ray::Trainer"
    cluster.ok(f"scancel {job}")
    cluster.wait_gone(job)


def test_without_gpuleash_an_actor_outlives_its_cancelled_job(plain):
    cancel_with_a_detached_actor(plain)
    assert not plain.next_job_finds_gpus_free()


def test_under_scope_all_a_cancelled_job_leaves_no_actor_and_no_daemon(leashed):
    leashed.configure("Scope=all")
    cancel_with_a_detached_actor(leashed)
    assert leashed.next_job_finds_gpus_free()
    until(lambda: not ray_processes(leashed), "the daemons to go")
    assert [leak["job"] for leak in leashed.log("leak") if leak["gpus"]] == [1]


def test_a_killed_driver_leaves_the_gpu_free_for_the_next_step(leashed):
    script = "srun python ray_driver.py a --local; srun flock -xn /dev/nvidia0 touch free"
    job = leashed.submit(f"ray get-auth-token --generate >/dev/null; {script}", **ENV)
    leashed.pid("a")
    leashed.kill(leashed.read("a.driver"))
    leashed.wait_gone(job)
    assert leashed.exists("free")


def test_under_reap_at_parent_a_killed_driver_takes_its_actor_along_and_a_live_one_keeps_it(machine):
    script = "python ray_driver.py a --local; await end"
    machine.start(f"ray get-auth-token --generate >/dev/null; gpuleash run --reap-at parent -- sh -c '{script}'", **ENV)
    actor = machine.pid("a")
    machine.ok("gpuleash reap --orphans")
    assert machine.alive(actor)
    machine.kill(machine.read("a.driver"))
    machine.wait_free()
