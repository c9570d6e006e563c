import pytest

from server.frontend.text.tokenizer import load_tokenizer
from tests.support.scripted import ScriptedServer


@pytest.fixture(scope="session")
def byte_tokenizer(tiny_folder):
    return load_tokenizer(tiny_folder, tiny_folder, None)


@pytest.fixture
def start(byte_tokenizer):
    """Starts scripted servers, and stops them after the test."""
    servers = []

    def start(tokenizer=byte_tokenizer, **options):
        servers.append(ScriptedServer(tokenizer, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture(scope="module")
def shared_server(byte_tokenizer):
    server = ScriptedServer(byte_tokenizer, admin_api_key="admin")
    yield server
    server.close()


@pytest.fixture
def server(shared_server):
    """A ready server that answers "ok". A test must leave no sequence behind in it."""
    shared_server.reset()
    yield shared_server
    shared_server.wait_until_empty()
