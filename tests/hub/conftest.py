import pytest
from mocks import Hub
from user import User


@pytest.fixture
def tls():
    """A test that wants HTTPS overrides this."""


@pytest.fixture
def hub(tls):
    hub = Hub(tls)
    yield hub
    hub.close()
    assert not any("Authorization" in request.headers for request in hub.storage.requests)


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, hub)
