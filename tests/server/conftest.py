import pytest
from harness import REFERENCE, TINY, Server


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """SmolLM2, whose template knows nothing of tools."""
    flags = ["--ctx-size", 1024, "--temp", 0, "--disk", 0, "--no-packing"]
    server = Server(tmp_path_factory.mktemp("real"), REFERENCE["model"], *flags, key="sesame")
    yield server
    server.close()


@pytest.fixture
def serve(tmp_path):
    """Starts servers of tiny random models, which end with the test."""
    servers = []

    def start(*flags, model="qwen3", **options):
        servers.append(Server(tmp_path, model if model == REFERENCE["model"] else TINY / model, *flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()
