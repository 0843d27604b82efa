"""The package, the timer, a restart of slurmd and a reboot."""

from cluster.scenes import FOR_EVER, act, wait_sweeps, wait_verdict
from lab.waiting import until

SOON = "[Timer]\nOnActiveSec=1s\nRandomizedDelaySec=0\n"


def test_the_package_keeps_the_audit_that_make_install_began(site):
    node = site("no cgroups", "GraceSeconds=1")
    node.write("/usr/local/etc/gpuleash.conf", "Mode=audit")
    node.complete("hold leak")
    node.run("gpuleash health", "root")
    assert node.untouched("leak")
    node.ok("rm /usr/local/etc/gpuleash.conf; gpuleash health", "root")
    assert not node.pinned()


def test_a_job_runs_on_while_the_package_is_removed_and_installed_again(site):
    node = site("task/cgroup", "GraceSeconds=1")
    job = node.submit("srun sh -c 'hold leak; await go'")
    node.pid("leak")
    node.ok("dpkg --remove gpuleash", "root")
    node.complete("srun true", "ben", options="")
    node.ok("dpkg --install /root/gpuleash.deb", "root")
    assert node.untouched("leak")
    node.write("go", "")
    node.wait_gone(job)
    assert (node.job_state(job), node.pinned()) == ("COMPLETED", False)


def test_the_timer_ends_what_no_hook_did(site):
    node = site("no cgroups", "Mode=audit")
    node.complete("hold leak")
    wait_sweeps(node)
    node.configure("GraceSeconds=1")
    node.write("/run/systemd/system/gpuleash-health.timer.d/soon.conf", SOON)
    assert node.untouched("leak")
    node.ok("systemctl daemon-reload; systemctl start gpuleash-health.timer", "root")
    node.wait_free(0)
    until(lambda: node.run("systemctl is-active gpuleash-health.service").out == "inactive", "it to succeed")
    node.ok("systemctl stop gpuleash-health.timer; rm -r /run/systemd/system/gpuleash-health.timer.d", "root")


def test_slurmd_restarts_while_an_epilog_waits_and_the_next_step_waits_in_its_place(site):
    node = site("task/cgroup", FOR_EVER)
    node.submit(act("saver", "detach(); gpu(); ready(); write(unless='saved'); done()"))
    wait_verdict(node, "saver")
    node.ok("systemctl restart slurmd", "root")
    assert node.ok("journalctl -u slurmd -g 'timed out' -q || true", "root") == ""
    following = node.submit("srun flock -xn /dev/nvidia0 true", "ben")
    until(lambda: "gpuleash: waiting" in node.read(f"slurm-{following}.out"), "the next job to wait")
    assert node.untouched("saver")
    node.write("saved", "")
    node.wait_gone(following)
    assert node.job_state(following) == "COMPLETED" and node.exists("saver.done")


def test_after_a_reboot_the_timer_lifts_the_drain_and_leaks_are_ended_again(site):
    node = site("no cgroups", "GraceSeconds=1 KillWaitSeconds=1")
    node.write("/etc/systemd/system/gpuleash-health.timer.d/soon.conf", f"{SOON}OnUnitInactiveSec=10s\n")
    node.ok("systemctl enable gpuleash-health.timer; stall-fs &>/dev/null", "root")
    node.submit("hold stuck --stuck")
    node.wait_state("drained")
    node.reboot()
    until(lambda: node.log("resume"), "the drain to be lifted")
    node.ok("systemctl disable --now gpuleash-health.timer", "root")
    node.complete("hold leak")
    assert not node.pinned() and node.log("drain")
