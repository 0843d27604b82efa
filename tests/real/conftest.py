import sysconfig
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture
def site(boot):
    """Boots a cluster with Slurm's own KillWait, and gpuleash's default settings or no gpuleash at all."""

    def make(leash=True, **slurm):
        cluster = boot("", {"KillWait": "30"} | slurm, leash=leash)
        for program in PROGRAMS.glob("*.py"):
            cluster.write(program.name, program.read_text())
        for command in ("torchrun", "ray"):
            (cluster.directory / "bin" / command).symlink_to(Path(sysconfig.get_path("scripts"), command))
        return cluster

    return make


@pytest.fixture
def plain(site):
    return site(leash=False)


@pytest.fixture
def leashed(site):
    return site()


@pytest.fixture(params=["plain", "leashed"])
def either(request):
    """For what finishes on plain linuxproc, and so has to finish with gpuleash."""
    return request.getfixturevalue(request.param)
