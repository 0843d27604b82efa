import sysconfig
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")


def furnish(node):
    for program in PROGRAMS.glob("*.py"):
        node.write(program.name, program.read_text())
    for command in ("torchrun", "ray"):
        (node.directory / "bin" / command).symlink_to(Path(sysconfig.get_path("scripts"), command))
    return node


@pytest.fixture
def machine(node):
    """It has no Slurm and no hooks."""
    return furnish(node)


@pytest.fixture
def site(boot):
    """Boots a cluster with Slurm's own KillWait, and gpuleash's default settings or no gpuleash at all."""

    def make(leash=True, **slurm):
        return furnish(boot("", {"KillWait": "30"} | slurm, leash=leash))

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
