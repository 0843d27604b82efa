import functools
import importlib.metadata
import re
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from lab import cache
from lab.cluster import slurm_release
from lab.files import program_text
from lab.product import CHECKOUT, call
from lab.waiting import until

# Without the lab's own venv, so that `gpuleash` is the one that the test installed.
ADMIN_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
OVERLAY = program_text(__file__, "overlay.sh")
SOURCES = "CHANGELOG.md LICENSE Makefile README.md pyproject.toml docs epilog packaging prolog spank_gpuleash src"


class Admin:
    """Root on a stock cluster whose system directories are overlays, so that the host keeps no trace."""

    def __init__(self, cluster):
        self.cluster = cluster

    def run(self, script, **env):
        return self.cluster.run(script, "root", PATH=ADMIN_PATH, **env)

    def ok(self, script, **env):
        return self.cluster.ok(script, "root", PATH=ADMIN_PATH, **env)

    def add_lines(self, printed):
        """Do what `gpuleash install` asks."""
        self._stock = self.cluster.read("/etc/slurm/slurm.conf")
        keys = re.findall(r"^    (\w+=\S+\n)", printed, re.MULTILINE)
        (include,) = re.findall(r"^    (include \S+\n)", printed, re.MULTILINE)
        self.cluster.write("/etc/slurm/plugstack.conf", include)
        self.cluster.write("/etc/slurm/slurm.conf", self._stock + "".join(keys))
        self.reconfigure()

    def take_lines_out(self):
        self.cluster.write("/etc/slurm/slurm.conf", self._stock)
        self.reconfigure(wired=False)

    def reconfigure(self, wired=True):
        """scontrol returns before slurmd has read the file. A Prolog that runs leaves the node's record."""

        def prolog_runs():
            self.ok("rm -f /run/gpuleash/node")
            self.cluster.run_empty_job()
            return self.cluster.exists("/run/gpuleash/node")

        self.ok("scontrol reconfigure")
        until(lambda: prolog_runs() == wired, "slurmd to read slurm.conf")

    def leak_is_ended(self, name):
        """At the step's end, which takes the shim. The job's end then takes the Epilog."""
        script = f"srun hold {name}; flock -xn /dev/nvidia0 touch {name}.free; hold {name}-job --gpu 1"
        self.cluster.wait_gone(self.cluster.submit(script))
        return self.cluster.exists(f"{name}.free") and not self.cluster.alive(self.cluster.pid(f"{name}-job"))

    def slurm_works(self):
        """By the drain reason: sinfo on 24.11 can show the state of a moment ago."""
        job = self.cluster.run_empty_job()
        return (self.cluster.job_state(job), self.cluster.reason()) == ("COMPLETED", "none")

    def added_files(self):
        """What is new under /usr and /opt, with gpuleash in its path."""
        found = self.ok("cd /run/layers; find usr/upper opt/upper -path '*gpuleash*' ! -type c")
        return sorted("/" + name.replace("/upper", "", 1) for name in found.split())


@pytest.fixture
def admin(boot):
    return Admin(boot(slurm={"KillWait": 30}, leash=False, prepare=lambda node: node.ok(OVERLAY, "root")))


@pytest.fixture(scope="session")
def prebuilt(product):
    """The option that spares an install the compiler's wait."""
    return f"--shim={product.prefix}/lib/gpuleash/spank_gpuleash.so"


@pytest.fixture(scope="session")
def workshop():
    """A directory that nodes can read. What is built there serves every process, until the sources change."""
    sources = (CHECKOUT / name for name in SOURCES.split())
    return cache.directory_for("packages", *sources, Path(__file__), sys.executable, str(slurm_release()))


@pytest.fixture(scope="session")
def clone(workshop):
    """Makes a copy of the sources that calls itself the given version."""

    def copy(directory):
        call("mkdir", directory)
        call("cp", "-r", "--parents", *SOURCES.split(), directory, cwd=CHECKOUT)
        module = directory / "src/gpuleash/__init__.py"
        module.write_text(re.sub(r'__version__ = ".*"', f'__version__ = "{directory.name}"', module.read_text()))

    @functools.cache
    def make(version):
        cache.build_once(workshop / version, lambda: copy(workshop / version))
        return workshop / version

    return make


@pytest.fixture(scope="session")
def package(workshop, clone):
    """Builds a deb or an rpm, and returns its path."""

    @functools.cache
    def build(kind, version="1.0"):
        output, script = workshop / f"{kind}-{version}", clone(version) / "packaging/build.py"
        cache.build_once(output, lambda: call(sys.executable, script, kind, "--output", output))
        (made,) = output.iterdir()
        return made

    return build


def with_dependencies(requirements):
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            distribution = importlib.metadata.distribution(requirement.name)
            yield distribution
            yield from with_dependencies(distribution.requires or ())


@pytest.fixture(scope="session")
def wheels(workshop):
    """Nodes have no network, so pip gets this interpreter's packages, zipped up again."""
    cache.build_once(workshop / "wheels", lambda: zip_up(workshop / "wheels"))
    return workshop / "wheels"


def zip_up(directory):
    call("mkdir", directory)
    for distribution in with_dependencies(["hatchling", *importlib.metadata.requires("gpuleash")]):
        tag = distribution.read_text("WHEEL").rpartition("Tag: ")[2].split()[0]
        name = f"{distribution.name.replace('-', '_')}-{distribution.version}-{tag}.whl"
        with zipfile.ZipFile(directory / name, "w") as wheel:
            for file in distribution.files:
                if ".." not in file.parts and file.suffix != ".pyc":
                    wheel.write(file.locate(), str(file))
