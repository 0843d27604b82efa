"""What the .deb and the .rpm do on a node. rpm runs on Debian here, where it cannot check dependencies."""

import pytest

from lab.nvml import add_nvml
from lab.waiting import until

INSTALL = {"deb": "dpkg -i", "rpm": "rpm -U --nodeps --oldpackage"}
REMOVE = {"deb": "dpkg --purge gpuleash", "rpm": "rpm -e gpuleash"}
VERIFY = {"deb": "dpkg --verify gpuleash", "rpm": "rpm -V --nodeps gpuleash"}
HOOKS = [f"/usr/libexec/gpuleash{name}" for name in ("", "/epilog", "/health", "/prolog")]

pytestmark = pytest.mark.parametrize("kind", INSTALL)


@pytest.fixture
def install(admin, package, kind):
    return lambda version="1.0": admin.ok(f"{INSTALL[kind]} {package(kind, version)}")


def test_it_ends_a_leak_on_a_node_with_no_compiler_no_headers_and_no_library_for_manuals(admin, install, kind):
    cluster = admin.cluster
    add_nvml(cluster, held0=700)
    admin.ok("rm -r /usr/include/slurm /usr/bin/cc /usr/bin/gcc")
    admin.ok("rm -rf /usr/lib/python3/dist-packages/{shtab,argparse_manpage}")
    admin.add_lines(install())
    assert admin.leak_is_ended("a")
    assert cluster.log("leak")[0]["reclaimed_mib"] == {"0": 700}
    assert cluster.log("verdict")[0]["command"]
    admin.ok("gpuleash doctor && gpuleash status && gpuleash report")
    assert "--since TIME" in admin.ok("man gpuleash-report") and "GraceSeconds" in admin.ok("man gpuleash.conf")
    assert admin.ok("source /usr/share/bash-completion/completions/gpuleash && complete -p gpuleash")
    cluster.ok("/usr/bin/gpuleash run -- hold b")
    assert not cluster.pinned()
    altered = admin.run(VERIFY[kind])  # Minimal images tell dpkg to leave out /usr/share/doc.
    assert ([line for line in altered.out.splitlines() if "/usr/share/doc/" not in line], altered.err) == ([], "")


def test_installing_it_switches_nothing_on(admin, install):
    files = "cat /etc/slurm/*; find /etc/systemd -name 'gpuleash*'"
    before = admin.ok(files)
    install()
    assert admin.ok(files) == before
    assert not admin.leak_is_ended("a")


def test_an_upgrade_spares_a_running_job_and_ends_what_it_leaves(admin, install):
    cluster = admin.cluster
    admin.add_lines(install())
    job = cluster.submit("srun sh -c 'hold old; await go'")
    cluster.pid("old")
    install("1.1")
    assert admin.ok("gpuleash --version") == "gpuleash 1.1"
    admin.ok("gpuleash health")
    assert cluster.untouched("old")
    cluster.write("go", "")
    cluster.wait_gone(job)
    assert (cluster.job_state(job), cluster.pinned()) == ("COMPLETED", False)
    assert [(event["outcome"], event["step"]) for event in cluster.log("leak")] == [("ended", "0")]
    assert admin.leak_is_ended("new")


def test_a_sweep_that_began_before_an_upgrade_runs_to_its_end(admin, install):
    cluster = admin.cluster
    admin.add_lines(install())
    cluster.configure("GraceSeconds=600\nMetricsFile=/run/m.prom")  # A sweep imports the metrics' code last.
    job = cluster.submit("hold a --stubborn")
    cluster.wait_file("a.signals")
    sweep = admin.ok("pgrep -nf '/[e]pilog.py'")
    admin.ok(f"rm /run/m.prom; kill -STOP {sweep}")
    install("1.1")
    cluster.kill(cluster.pid("a"))
    cluster.kill(sweep, "CONT")
    cluster.wait_gone(job)
    assert 'gpuleash_leaks_total{outcome="ended"} 1' in cluster.read("/run/m.prom")
    assert not [event for event in cluster.log("notice") if "failed" in event["message"]]


def test_a_rollback_brings_the_old_hooks_back(admin, install):
    admin.add_lines(install())
    old = admin.cluster.read("/usr/libexec/gpuleash/epilog")
    install("1.1")
    assert admin.cluster.read("/usr/libexec/gpuleash/epilog") != old
    install("1.0")
    assert admin.cluster.read("/usr/libexec/gpuleash/epilog") == old
    assert admin.leak_is_ended("a")


def test_removal_while_slurm_still_names_the_hooks_fails_no_job(admin, install, kind):
    cluster = admin.cluster
    admin.add_lines(install())
    running = cluster.submit("srun sh -c 'touch started; await go'")
    cluster.wait_file("started")
    stream = cluster.start("until [ -e go ]; do srun -Q true || exit; touch streaming; done")
    cluster.wait_file("streaming")
    assert "rm -r /usr/libexec/gpuleash" in admin.ok(REMOVE[kind])
    cluster.write("go", "")
    assert stream.wait().code == 0, stream.err
    until(lambda: cluster.job_state(running) == "COMPLETED", "the running job to complete")
    cluster.wait_gone()
    assert admin.slurm_works()
    assert admin.added_files() == HOOKS
    install()
    assert admin.leak_is_ended("a")


def test_removal_after_the_lines_are_out_leaves_only_the_settings_and_the_log(admin, install, kind):
    admin.add_lines(install())
    admin.cluster.configure("GraceSeconds=2")
    admin.ok("systemctl enable gpuleash-health.timer")
    assert admin.leak_is_ended("a")
    admin.take_lines_out()
    admin.ok(REMOVE[kind])
    assert admin.added_files() == []
    assert admin.ok("find /etc /var/log -name '*gpuleash*'").split() == [
        "/etc/slurm/gpuleash.conf",
        "/var/log/gpuleash.jsonl",
    ]
    assert admin.slurm_works()
