"""What the .deb and the .rpm do on a node. rpm runs on Debian here, where it cannot check dependencies."""

import re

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


def test_it_says_first_how_to_audit_and_leaves_only_the_settings_and_the_log(admin, install, kind):
    admin.ok("rm -r /usr/include/slurm /usr/bin/cc /usr/bin/gcc")
    files = "cat /etc/slurm/*; find /etc/systemd /usr/etc -name 'gpuleash*' || true"
    before, said = admin.ok(files), install()
    assert admin.ok(files) == before
    advice = re.search(r"(?s)will ENFORCE.*?\n    sudo ([^\n]* --mode audit)\n.*Prolog=", said)[1]
    admin.add_lines(admin.ok(advice))
    assert not admin.leak_is_ended("a")
    assert {event["outcome"] for event in admin.cluster.log("leak")} == {"would-end"}

    admin.ok("systemctl enable gpuleash-health.timer")
    admin.take_lines_out()
    admin.ok(REMOVE[kind])
    assert admin.added_files() == ["/usr/etc/gpuleash.conf"]
    assert admin.ok("find /etc /var/log -name '*gpuleash*'") == "/var/log/gpuleash.jsonl"
    assert admin.slurm_works()


def test_an_upgrade_spares_a_running_job_and_a_clean_up_that_has_begun_and_can_be_rolled_back(admin, install):
    cluster, epilog = admin.cluster, "/usr/libexec/gpuleash/epilog"
    admin.add_lines(install())
    old = cluster.read(epilog)
    cluster.configure("GraceSeconds=600\nMetricsFile=/run/m.prom")  # A clean-up imports the metrics' code last.
    running = cluster.submit("srun sh -c 'hold old; await go'", "ben")
    cluster.pid("old")
    ended = cluster.submit("hold a --stubborn --gpu 1")
    cluster.wait_file("a.signals")
    sweep = admin.ok("pgrep -nf '/[e]pilog.py'")
    admin.ok(f"rm /run/m.prom; kill -STOP {sweep}")

    install("1.1")
    assert admin.ok("gpuleash --version") == "gpuleash 1.1" and cluster.read(epilog) != old
    cluster.kill(cluster.pid("a"))
    cluster.kill(sweep, "CONT")
    cluster.wait_gone(ended)
    until(lambda: 'gpuleash_leaks_total{outcome="ended"} 1' in cluster.read("/run/m.prom"), "the old code's metrics")
    assert not [event for event in cluster.log("notice") if "failed" in event["message"]]
    admin.ok("gpuleash health")
    assert cluster.untouched("old")
    cluster.write("go", "")
    cluster.wait_gone(running)
    assert (cluster.job_state(running), cluster.pinned()) == ("COMPLETED", False)
    assert [(event["outcome"], event["step"]) for event in cluster.log("leak")] == [("ended", "batch"), ("ended", "0")]

    install("1.0")
    assert cluster.read(epilog) == old
    assert admin.leak_is_ended("new")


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
