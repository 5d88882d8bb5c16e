import pytest

from .scripted import TEMPLATES, scripted


@pytest.fixture(params=TEMPLATES)
def model(request, tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("model"), request.param) as model:
        yield model
        assert model.refusals() == {}
