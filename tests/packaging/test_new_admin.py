"""The README's way in, on a stock linuxproc cluster."""

import importlib.metadata
import zipfile

import pytest
from packaging.requirements import Requirement


def with_dependencies(requirements):
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            distribution = importlib.metadata.distribution(requirement.name)
            yield distribution
            yield from with_dependencies(distribution.requires or ())


@pytest.fixture
def wheels(workshop):
    """Nodes have no network, so pip gets this interpreter's packages, zipped up again."""
    directory = workshop / "wheels"
    directory.mkdir()
    for distribution in with_dependencies(["hatchling", "nvidia-ml-py", "psutil", "rich"]):
        tag = distribution.read_text("WHEEL").rpartition("Tag: ")[2].split()[0]
        name = f"{distribution.name.replace('-', '_')}-{distribution.version}-{tag}.whl"
        with zipfile.ZipFile(directory / name, "w") as wheel:
            for file in distribution.files:
                if ".." not in file.parts and file.suffix != ".pyc":
                    wheel.write(file.locate(), str(file))
    return directory


def test_from_a_clone_to_a_green_doctor_and_a_reaped_leak_and_back(admin, clone, wheels):
    cluster = admin.cluster
    assert not admin.leak_is_ended("stock")
    for name in ("stock", "stock-job"):
        cluster.kill(cluster.pid(name))

    def make_install(version, options=""):
        offline = f"PIP_NO_INDEX=1 PIP_FIND_LINKS={wheels} PIP_CONFIG_FILE=/dev/null"
        done = cluster.start(f"umask 077; {offline} make -C {clone(version)} install {options}", "root").wait(600)
        assert done.code == 0, done.err
        assert admin.ok("gpuleash --version") == f"gpuleash {version}"
        return done.out

    admin.add_lines(make_install("1.1"))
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
    admin.ok("gpuleash uninstall && rm -rf /opt/gpuleash /usr/local/bin/gpuleash /etc/logrotate.d/gpuleash")
    assert admin.added_files() == []
    assert admin.slurm_works()
