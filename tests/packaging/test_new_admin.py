"""The README's way in, on a stock linuxproc cluster."""

import re
import sys

from lab.product import CHECKOUT
from lab.waiting import until

README = (CHECKOUT / "README.md").read_text()
INSTALL = README.partition("\n## Install\n")[2].partition("\n## ")[0]
# The lab has no sudoers, and no network for pip, which WHEELS in the environment makes up for.
SUDO = 'sudo() { "$@"; }'


def test_the_readme_word_for_word_goes_from_audit_to_warn_to_enforce(admin, clone, wheels):
    cluster, source = admin.cluster, clone("1.0")
    install, lines, check, warn, enforce = re.findall(r"```\w+\n(.*?)```", INSTALL, re.DOTALL)

    def follow(commands):
        script = f"set -e -o pipefail; {SUDO}; cd {source}\n{commands}"
        done = cluster.start(script, "root", PATH=admin.ok("echo $PATH"), WHEELS=wheels).wait(600)
        assert done.code == 0, f"{done.out}\n{done.err}"
        return done.out

    def leak(name, gpu):
        """Returns the job's output."""
        job = cluster.complete(f"srun hold {name} --gpu {gpu}", options="")
        return cluster.read(f"slurm-{job}.out")

    follow(install)
    for path, remark, text in re.findall(r"^# (/[\w/.]+)(.*)\n((?:.+\n)+)", lines, re.MULTILINE):
        cluster.write(path, text + cluster.read(path) if "first line" in remark else cluster.read(path) + text)
    reconfigure, prove = check.splitlines()
    follow(reconfigure)
    # scontrol returns before slurmd has read the file, and a person types more slowly than that.
    until(lambda: cluster.run_empty_job() and cluster.exists("/run/gpuleash/prolog.ran"), "slurmd to read slurm.conf")
    proof = follow(prove)
    assert len(re.findall(r"^ok +proof +Mode=audit", proof, re.MULTILINE)) == 2
    assert proof.endswith("All is well.")

    assert leak("audited", 1) == ""
    assert cluster.untouched("audited")
    status, *shown = re.search(r"```console\n\$ (.*?)```", README, re.DOTALL)[1].splitlines()
    said = follow(status)
    assert re.search(r"ana .* end +its job is over", said)
    assert shown[1].split() in (line.split() for line in said.splitlines())
    assert shown[-1].replace("126", "1") in said.splitlines()

    assert re.search(r"^  ana +1 ", follow(warn), re.MULTILINE)
    assert "gpuleash: Mode=enforce would end 1 process" in leak("warned", 2)
    assert cluster.untouched("audited") and cluster.untouched("warned")
    assert cluster.log("signal") == []

    follow(enforce)
    assert re.search(r"gpuleash: (ended 1 process|1 process .* will be ended)", leak("ended", 3))
    assert cluster.next_job_finds_gpus_free()
    assert [cluster.signals(name) for name in ("audited", "warned", "ended")] == [["TERM"]] * 3
    assert admin.slurm_works()


def test_from_a_clone_to_a_green_doctor_and_a_reaped_leak_and_back(admin, clone, prebuilt):
    cluster = admin.cluster
    assert not admin.leak_is_ended("stock")
    for name in ("stock", "stock-job"):
        cluster.kill(cluster.pid(name))

    def make_install(version, options):
        command = f"umask 077; make -C {clone(version)} install DEPS=no PYTHON={sys.executable} {options}"
        done = cluster.start(command, "root").wait(600)
        assert done.code == 0, done.err
        assert admin.ok("gpuleash --version") == f"gpuleash {version}"
        return done.out

    admin.add_lines(make_install("1.1", f"ARGS={prebuilt}"))
    admin.ok("gpuleash doctor")
    assert admin.leak_is_ended("a")
    cluster.ok("/usr/local/bin/gpuleash status && srun --gpuleash=job true")

    job = cluster.submit("srun sh -c 'hold running; await go'")
    cluster.pid("running")
    admin.ok("mkdir -p /opt/slurm/include; cp -r /usr/include/slurm /opt/slurm/include")
    make_install("1.0", 'ARGS="--slurm-include /opt/slurm/include"')
    assert cluster.untouched("running")
    cluster.write("go", "")
    cluster.wait_gone(job)
    assert (cluster.job_state(job), cluster.pinned()) == ("COMPLETED", False)

    admin.ok("gpuleash uninstall")
    assert admin.slurm_works()
    assert not admin.leak_is_ended("b")
    admin.take_lines_out()
    admin.ok(f"make -C {clone('1.0')} uninstall")
    assert admin.added_files() == []
    assert admin.slurm_works()
