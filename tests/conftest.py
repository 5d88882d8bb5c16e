import pytest

from .common import TINY, answer
from .harness import Cluster, serve


@pytest.fixture(scope="session")
def tiny():
    with serve(TINY) as node:
        yield node.ready()


@pytest.fixture(scope="session")
def expected(tiny):
    """What one process without expert nodes answers."""
    return answer(tiny)


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster
