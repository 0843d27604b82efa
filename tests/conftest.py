import contextlib

import pytest

from lab.cluster import Cluster
from lab.node import Node
from lab.product import Product
from lab.terminal import Terminal

SLOWEST_FIRST = ("tests/packaging/", "tests/cluster/test_soak", "tests/faults/", "tests/cluster/", "tests/")

Node.cheap_tcp = True


def pytest_collection_modifyitems(items):
    """A long test that starts last leaves the other workers idle. `make test` deals them out one by one."""

    def place(item):
        return next((rank for rank, start in enumerate(SLOWEST_FIRST) if item.nodeid.startswith(start)), 0)

    items.sort(key=place)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    Node.real_driver = item.nodeid.startswith("tests/gpu/")


@pytest.fixture(scope="session")
def product():
    return Product.shared()


@pytest.fixture
def node(product):
    """A private machine with no Slurm."""
    with Node(product) as made:
        yield made


@pytest.fixture
def boot(product):
    """Boots clusters, with the arguments of `Cluster`."""
    with contextlib.ExitStack() as stack:

        def make(*arguments, **options):
            made = stack.enter_context(Cluster(product, *arguments, **options))
            stack.callback(lambda: print(made.story()))
            return made

        yield make


@pytest.fixture
def cluster(boot):
    return boot()


@pytest.fixture
def terminal(node):
    made = Terminal(node)
    made.expect("$ ")
    yield made
    made.hang_up()
