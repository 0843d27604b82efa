import contextlib

import pytest

from vm.machine import Machine


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    with contextlib.closing(Machine(tmp_path_factory.mktemp("vm"))) as made:
        made.wait_booted()
        yield made


@pytest.fixture
def site(machine):
    """Returns the one machine, with a set-up of Slurm's and these settings. Afterwards its GPUs are freed."""

    def prepare(setup, settings=""):
        machine.set_up(setup)
        machine.configure(settings)
        return machine

    yield prepare
    print(machine.story())
    machine.configure("GraceSeconds=0")
    machine.ok("scancel -u ana; scancel -u ben", "root")
    machine.wait_gone()
    machine.ok("gpuleash reap; rm -f /home/lab/*", "root")
