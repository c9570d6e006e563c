"""An S3 service on loopback, and fixtures that point the product at it."""

import logging
import os
import uuid

import httpx
import pytest

from launcher.checkpoint.sources import retry
from tests.support.proxy import Proxy

KEY_ID, SECRET = "AKIAEXAMPLEKEYID", "example-secret-key"


class Bucket:
    """A new bucket. The product reaches it through `proxy`."""

    def __init__(self, endpoint, proxy):
        from obstore.store import S3Store  # `make gpu-check` loads this module without obstore

        self.name, self.proxy = f"b{uuid.uuid4().hex}", proxy
        url = f"{endpoint}/{self.name}"  # moto loads its S3 backend at the first request
        httpx.put(url, trust_env=False, verify=False, timeout=60).raise_for_status()
        self.store = S3Store(self.name, endpoint=endpoint, client_options={"allow_http": True})

    def upload(self, folder, prefix="model"):
        for path in folder.rglob("*"):
            if path.is_file():
                self.store.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://{self.name}/{prefix}"


@pytest.fixture(scope="session")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def no_cloud(monkeypatch, tmp_path):
    """Keys of our own, so that no client looks for a metadata service."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-credentials"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.01)


@pytest.fixture
def bucket(s3_endpoint, no_cloud, monkeypatch):
    with Proxy(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", proxy.url)
        bucket = Bucket(s3_endpoint, proxy)
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield bucket
