"""Jobs that began under one release run on through `gpuleash install` of another, and their leaks still go."""

import subprocess
import sys

import pytest

from cluster.scenes import act, step, sweep_every_way, wait_sweeps
from lab import cache
from lab.node import MINORS
from lab.product import CHECKOUT, Product, call
from lab.waiting import until

FIRST, SECOND, THIS = "51dd028", "0275bce", "this"
PREFIX = "/run/p"


@pytest.fixture
def install(product, tmp_path, monkeypatch):
    """Installs a release on a node. An earlier one is built from its commit, once."""

    def earlier_release(commit):
        git = ["git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT]
        if subprocess.run([*git, "cat-file", "-e", f"{commit}^{{commit}}"], capture_output=True).returncode:
            pytest.skip(f"this copy has no commit {commit} to build that release from")
        call(*git, "archive", f"--prefix={commit}/", "-o", tmp_path / "source.tar", commit)
        call("tar", "-xf", "source.tar", cwd=tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr("lab.product.CHECKOUT", tmp_path / commit)
            return Product(cache.directory_for("release", commit, sys.executable))

    def install(node, release):
        built = product if release == THIS else earlier_release(release)
        shim = f"{built.prefix}/lib/gpuleash/spank_gpuleash.so"
        node.ok(f"{built.command} install --prefix {PREFIX} --shim {shim}", "root")

    return install


@pytest.fixture
def boot_release(boot, install):
    return lambda release: boot("GraceSeconds=4", prefix=PREFIX, prepare=lambda node: install(node, release))


@pytest.fixture
def cluster(boot_release):
    return boot_release(FIRST)


@pytest.fixture
def upgrade(install):
    """The running steps keep the shim that they have loaded, and call the new hooks."""

    def upgrade(cluster, release=THIS):
        def sums():
            return set(cluster.ok(f"sha256sum {PREFIX}/lib/gpuleash/*.so {cluster.hooks}/epilog").splitlines())

        before = sums()
        install(cluster, release)
        assert sums().isdisjoint(before)

    return upgrade


@pytest.mark.parametrize("releases", [(FIRST, SECOND, THIS), (SECOND, THIS), (THIS, SECOND)], ids=" to ".join)
def test_running_jobs_keep_their_work_and_lose_their_leaks(boot_release, upgrade, releases):
    cluster = boot_release(releases[0])
    opens = "" if releases[-1] == THIS else "--bare"  # Earlier releases spare a rank that has every GPU open.
    daemon = act("daemon", "detach(); ready(); until('later'); start('worker', 'gpu(1); ready(); idle()'); idle()")
    scripts = [
        step(f"hold leak --workers 2 {opens}; await end-step") + "; srun flock -xn /dev/nvidia0 true || exit",
        f"srun {daemon}; srun --gpuleash=job hold kept --gpu 1; hold scripts --gpu 1 --exec /bin/sleep 900",
    ]
    jobs = [cluster.submit(f"{script}; touch $SLURM_JOB_ID.done; await end-job") for script in scripts]
    cluster.pid("leak"), cluster.pid("scripts")
    wait_sweeps(cluster)
    for release in releases[1:]:
        upgrade(cluster, release)
    cluster.write("later", "")
    cluster.pid("worker")
    sweep_every_way(cluster)
    assert cluster.untouched("leak")
    cluster.write("end-step", "")
    cluster.wait_file(f"{jobs[0]}.done")
    sweep_every_way(cluster)
    assert [name for name in ("daemon", "worker", "kept") if not cluster.untouched(name)] == []
    assert cluster.alive(cluster.pid("scripts"))
    cluster.write("end-job", "")
    cluster.wait_gone()
    assert [cluster.job_state(job) for job in jobs] == ["COMPLETED"] * 2
    assert cluster.next_job_finds_gpus_free()
    assert "gpuleash:" in cluster.read(f"slurm-{jobs[0]}.out")
    assert cluster.notices() == ""


def test_the_old_shims_word_of_a_crash_or_a_cancel_is_understood(cluster, upgrade):
    ranks = "[ $SLURM_PROCID = 0 ] || exec hold other --attached --gpu 3; exec hold rank --attached --workers 4"
    trainer = act("trainer", "patient(); gpu(1); ready(); asked(); sleep(1); write(1); done()")
    cluster.submit(step(ranks), options="-n 2 --gres=gpu:1")
    saving = cluster.submit(step(f"{trainer}; true"))
    hidden = cluster.submit("srun hold hidden --attached --gpu 2 --comm 'my trainer'; sleep 900")
    for name in ("rank", "other", "trainer", "hidden"):
        cluster.pid(name)
    upgrade(cluster)
    cluster.kill(cluster.pid("rank"))
    cluster.ok(f"scancel {saving} {hidden}")
    for gpu in range(3):
        cluster.wait_free(gpu)
    assert cluster.exists("trainer.done") and cluster.signals("trainer") == ["TERM"]
    assert cluster.untouched("other")
    assert cluster.notices() == ""


def test_under_the_old_shim_too_a_dead_canary_proves_nothing(cluster, upgrade):
    hide = "open('/proc/self/comm', 'w').write('my trainer')"
    job = cluster.submit("exec " + act("task", f"gpu(); {hide}; ready(); until('go'); write(5); done()"))
    cluster.pid("task")
    upgrade(cluster)
    cluster.ok("kill -KILL $(pgrep -x leash-canary); touch go", "root")
    cluster.wait_gone(job)
    assert cluster.exists("task.done")


def test_jobs_that_share_a_daemon_keep_it_until_the_last_has_ended(cluster, upgrade):
    first = cluster.submit(act("server", "detach(); listen('socket'); ready(); idle()") + "; await go")
    cluster.pid("server")
    order = act("user", f"""call('socket', "start('work', 'gpu({MINORS[1]}); ready(); idle()')")""")
    second = cluster.submit(f"{order}; sleep 900")
    cluster.pid("work")
    upgrade(cluster)
    cluster.write("go", "")
    cluster.wait_gone(first)
    sweep_every_way(cluster)
    assert cluster.untouched("work")
    cluster.ok(f"scancel {second}")
    assert cluster.next_job_finds_gpus_free()


@pytest.mark.parametrize("hook", ["on this node", "out of sight"])
def test_no_upgrade_takes_the_code_of_a_hook_that_runs_and_the_next_takes_it_after(product, boot, hook):
    """An earlier release's hook takes no lock. One on another node that shares the prefix is not in /proc."""
    install = f"gpuleash install --prefix {PREFIX} --shim {product.prefix}/lib/gpuleash/spank_gpuleash.so"
    cluster = boot("ReapAt=rank", prefix=PREFIX, prepare=lambda node: node.ok(install, "root"))
    (code,) = cluster.ok(f"ls -d {PREFIX}/lib/gpuleash/*/").split()
    cluster.ok("mkdir /run/new; cp -r $(python -c 'import gpuleash; print(*gpuleash.__path__)') /run/new", "root")
    job = cluster.submit("sleep 900")
    until(lambda: cluster.ok("pgrep -x sleep; true") and is_locked(cluster, code), "the watcher of ranks")
    if hook == "on this node":
        cluster.ok(f"cp {code}places.py /run/places.py; mv /run/places.py {code}", "root")
    apart = "unshare --pid --fork --mount-proc" if hook == "out of sight" else ""
    release = f"echo '#' >>/run/new/gpuleash/__init__.py; PYTHONPATH=/run/new {apart} {install}"
    cluster.ok(f"set -e; {release}; {release}", "root")
    assert cluster.exists(f"{code}epilog.py")
    cluster.ok(f"scancel {job}")
    cluster.wait_gone()
    wait_sweeps(cluster)
    cluster.ok(release, "root")
    assert not cluster.exists(code)


def is_locked(node, code):
    return node.run(f"flock -xn {code}places.py true", "root").code == 1
