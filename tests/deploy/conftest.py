import os

import pytest

from . import images


@pytest.fixture(scope="session")
def image():
    return os.environ.get("IMAGE") or images.trackyard("cpu")
