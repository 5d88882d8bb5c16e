import pytest

from .common import STREAMED, answer
from .harness import TINY, VISION_MODEL, Cluster, serve
from .hub import Hub
from .private import Machine
from .streams import undisturbed


@pytest.fixture(scope="session")
def tiny():
    with serve(TINY) as node:
        yield node.ready()


@pytest.fixture(scope="session")
def expected(tiny):
    """The result of `answer` on one process without expert nodes."""
    return answer(tiny)


@pytest.fixture(scope="session")
def cases(tiny):
    return undisturbed(tiny, STREAMED)


@pytest.fixture(scope="module")
def vision_node():
    with serve(VISION_MODEL, "--weights=bf16") as node:
        yield node.ready()


@pytest.fixture
def hub():
    with Hub(TINY) as hub:
        yield hub


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def machine():
    with Machine() as machine:
        yield machine


@pytest.fixture(scope="session")
def policy(machine):
    return machine.policy(TINY)


@pytest.fixture(scope="session")
def private(machine, policy):
    """A private `serve`, and a proxy to it."""
    with machine.serving(TINY, policy) as both:
        yield both
