"""`make test-gpu` runs these one at a time, as they share a GPU. What they measure is printed at the end."""

import pytest

from gpu.hardware import PYTHON, RELEASED_MIB, STAND_INS, FirstGpu, give_gpus
from lab.node import Node
from lab.waiting import until

FINDINGS = {}


@pytest.fixture(scope="session")
def idle(product):
    """What NVML says of the GPU before any test. It also makes sure that the tests can prove something here."""
    if not PYTHON:
        pytest.skip("run these through `make test-gpu`")
    with Node(product) as node:
        give_gpus(node)
        gpu = FirstGpu(node)
        reading = gpu.read()
        if node.run('"$PYTHON" -c "import torch"', PYTHON=PYTHON).code:
            pytest.exit(f"other users cannot run {PYTHON}. Keep it outside /tmp, /run and private homes", 1)
    if reading["used_mib"] is None or reading["unified"] or reading["mig"] or gpu.all[0]["mps"]:
        pytest.exit(f"the tests need a whole GPU with memory of its own, and no MPS: {reading}", 1)
    if reading["used_mib"] > RELEASED_MIB or reading["blamed"]:
        pytest.exit(f"the first GPU is in use, or has over {RELEASED_MIB} MiB in use when idle: {reading}", 1)
    FINDINGS["GPU"] = f"{reading['name']}, {reading['total_mib']} MiB, CUDA {gpu.all[0]['cuda_version']}"
    FINDINGS["In use when idle"] = f"{reading['used_mib']} MiB"
    FINDINGS["From starting NVML to its first reading"] = f"{reading['seconds']} s"
    return reading


def once_free(node):
    """The last test's processes ended with their node, and the driver may still be at work on that."""
    gpu = FirstGpu(node)
    until(lambda: not gpu.is_pinned(), "the GPU to be free")
    return gpu


@pytest.fixture
def gpu(idle, node):
    """On a node with no Slurm."""
    give_gpus(node)
    return once_free(node)


@pytest.fixture
def gpu_under_slurm(idle, boot):
    """Boots a cluster with Slurm's own KillWait. The result's `node` is the cluster."""

    def make(settings="", leash=True):
        return once_free(boot(settings, {"KillWait": "30"}, leash=leash, prepare=give_gpus))

    return make


@pytest.fixture
def findings():
    return FINDINGS


def pytest_terminal_summary(terminalreporter):
    if FINDINGS:
        terminalreporter.section("STAND-INS: none of this is about a real GPU" if STAND_INS else "measured on the GPU")
    for name, value in FINDINGS.items():
        terminalreporter.line(f"{name}: {value}")
