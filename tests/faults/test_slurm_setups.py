"""Other ways to set Slurm up, and installations that are broken."""

import re
import shutil
from pathlib import Path

import pytest

from lab.cluster import has_cgroup_v1, slurm_release
from lab.files import program_text
from lab.product import CHECKOUT

from_24_05 = pytest.mark.skipif(slurm_release() < (24, 5), reason="needs Slurm 24.05: see `make test-slurms`")
PAM = program_text(__file__, "slurm_setups_pam.sh")
LEAKS = "srun hold step --stubborn --exec /bin/sleep 900; srun flock -xn /dev/nvidia0 true || exit; hold job --gpu 1"


@pytest.mark.parametrize(
    "slurm",
    [
        {"PrologFlags": "Alloc"},
        {"PrologFlags": "Contain"},
        {"PrologFlags": "Serial"},
        pytest.param({"PrologFlags": "RunInJob"}, marks=from_24_05),
        pytest.param({"SlurmdParameters": "config_overrides,contain_spank"}, marks=from_24_05),
        {"UsePAM": "1"},
        {"JobAcctGatherType": "jobacct_gather/linux"},
        {"ProctrackType": "proctrack/pgid"},
        pytest.param(
            {"ProctrackType": "proctrack/cgroup"},
            marks=pytest.mark.skipif(not has_cgroup_v1(), reason="needs the cgroup v1 freezer"),
        ),
    ],
    ids=lambda slurm: "=".join(*slurm.items()),
)
def test_leaks_go_under(boot, slurm):
    cluster = boot(slurm=slurm, prepare=lambda node: node.write("/etc/pam.d/slurm", PAM))
    cluster.complete(LEAKS)
    assert not cluster.pinned(1)
    assert cluster.run("srun sh -c 'exit 3'").code == 3


def test_a_low_hard_limit_on_locks_fails_no_job(boot):
    def prepare(node):
        node.write("/etc/pam.d/slurm", PAM)
        node.write("/etc/security/limits.conf", "* - locks 1024\n")

    cluster = boot(slurm={"UsePAM": "1"}, prepare=prepare)
    cluster.complete("srun hold leak")
    assert not cluster.pinned()


@pytest.mark.parametrize("shim", ["missing", "for another release"])
def test_without_a_shim_the_epilog_goes_by_the_environment(boot, shim):
    def prepare(node):
        node.write("/etc/slurm/plugstack.conf", "optional /run/shim.so hooks=/nowhere\n")
        if shim != "missing":
            shutil.copytree(CHECKOUT / "spank_gpuleash", node.home / "shim")
            version = Path("/usr/include/slurm/slurm_version.h").read_text()
            month_later = int(re.search(r"define SLURM_VERSION_NUMBER (0x\w+)", version)[1], 16) + 0x100
            other = f"\n#undef SLURM_VERSION_NUMBER\n#define SLURM_VERSION_NUMBER {month_later}\n"
            node.write("include/slurm/slurm_version.h", version + other)
            node.ok("make -C shim OUT=/run/shim.so CPPFLAGS=-I$HOME/include", "root")

    cluster = boot(prepare=prepare)
    cluster.complete("[ $(ulimit -Sx) = unlimited ] && srun hold leak")
    assert not cluster.pinned()
    assert cluster.log("verdict")[0]["row"] == 4


def test_with_the_shim_alone_steps_are_still_cleaned(boot):
    boot(slurm={"Prolog": None, "Epilog": None}).complete("srun hold leak; srun flock -xn /dev/nvidia0 true")


def test_with_its_python_code_gone_no_job_fails(cluster):
    (code,) = cluster.prefix.glob("lib/gpuleash/*/epilog.py")
    cluster.ok(f"mount -t tmpfs lab {code.parent}", "root")
    cluster.complete("srun hold leak; srun true")
    assert cluster.untouched("leak")
