import contextlib

import pytest

from lab.cluster import Cluster
from lab.node import Node
from lab.product import Product


@pytest.fixture(scope="session")
def product():
    with contextlib.closing(Product()) as built:
        yield built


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
