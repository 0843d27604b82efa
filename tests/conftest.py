import contextlib
import zlib

import pytest

from lab.cluster import Cluster
from lab.node import Node
from lab.product import Product
from lab.terminal import Terminal

LONG = ("tests/packaging/", "tests/cluster/test_soak")
# These keep their order. Those of doctor share a cluster, and the tables are short enough to fill the last gaps.
LAST = ("tests/commands/test_doctor.py", "tests/rule/", "tests/unit/", "tests/real/", "tests/gpu/", "tests/vm/")

Node.cheap_tcp = True


def pytest_collection_modifyitems(items):
    """Keep the cores busy: mix tests that mostly wait with tests that mostly compute, and start no long one late."""

    def place(item):
        if item.nodeid.startswith(LAST):
            return 1
        scattered = zlib.crc32(item.nodeid.encode()) / 2**32
        return scattered * 0.7 if item.nodeid.startswith(LONG) else scattered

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
