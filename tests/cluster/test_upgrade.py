"""Jobs that began under the last release run on through an upgrade, and their leaks still go.

A step keeps the shim that it began with. stored/ has the records that the last release's shim and Prolog wrote.
"""

import re
from pathlib import Path

from cluster.scenes import act, step, sweep_every_way, wait_sweeps
from lab.waiting import until

STORED = Path(__file__).with_name("stored")
PREFIX = "/run/p"


def as_the_last_release_left_it(cluster):
    """Give each record the stored one's keys, with its own values for those that it has too."""
    for kind in ("steps", "jobs"):
        for path in cluster.path(f"/run/gpuleash/{kind}").iterdir():
            own = dict(re.findall(r"^(\w+)=(.*)$", path.read_text(), re.MULTILINE))
            stored = (line.partition("=") for line in (STORED / f"{kind}.record").read_text().splitlines())
            path.write_text("".join(f"{key}{equals}{own.get(key, value)}\n" for key, equals, value in stored))


def test_running_jobs_keep_their_work_and_lose_their_leaks(cluster):
    daemon = act("daemon", "detach(); ready(); until('later'); start('worker', 'gpu(1); ready(); idle()'); idle()")
    scripts = [
        step("hold leak --workers 2; await end-step") + "; srun flock -xn /dev/nvidia0 true || exit",
        f"srun {daemon}; srun --gpuleash=job hold kept --gpu 1; hold scripts --gpu 1 --exec /bin/sleep 900",
    ]
    jobs = [cluster.submit(f"{script}; touch $SLURM_JOB_ID.done; await end-job") for script in scripts]
    cluster.pid("leak"), cluster.pid("scripts")
    wait_sweeps(cluster)
    as_the_last_release_left_it(cluster)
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


def test_no_upgrade_takes_the_code_of_a_hook_that_runs_and_the_next_takes_it_after(product, boot):
    """The hook may be on another node that shares the prefix, and so not in /proc."""
    install = f"gpuleash install --prefix {PREFIX} --shim {product.prefix}/lib/gpuleash/spank_gpuleash.so"
    cluster = boot("ReapAt=rank", prefix=PREFIX, prepare=lambda node: node.ok(install, "root"))
    (code,) = cluster.ok(f"ls -d {PREFIX}/lib/gpuleash/*/").split()
    cluster.ok("mkdir /run/new; cp -r $(python -c 'import gpuleash; print(*gpuleash.__path__)') /run/new", "root")
    job = cluster.submit("sleep 900")
    until(lambda: cluster.ok("pgrep -x sleep; true") and is_locked(cluster, code), "the watcher of ranks")
    apart = "unshare --pid --fork --mount-proc"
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
