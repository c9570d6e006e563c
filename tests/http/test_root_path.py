"""--root-path, behind a proxy that removes the prefix and behind one that keeps it."""

import pytest

from launcher.settings.parse import parse
from launcher.wiring import http_options
from server.errors import UsageError
from tests.support.scripted import error_of, metrics


@pytest.mark.parametrize("root", ["/llm/qwen", "/v1", "/v1/models/tiny"])
def test_routes_and_keys_are_the_same_with_and_without_the_prefix(start, root):
    options = http_options(parse(["--root-path", f"{root}/"], {}))
    server = start(root_path=options.root_path, api_key="key", admin_api_key="admin")
    key = {"x-api-key": "key"}
    for prefix in ("", root):
        assert server.http.get(f"{prefix}/readyz").status_code == 200
        assert server.http.get(f"{prefix}/v1/models/tiny", headers=key).json()["id"] == "tiny"
        reply = server.http.post(f"{prefix}/generate", json={"text": "Hi"}, headers=key)
        assert reply.status_code == 200
        error_of(server.http.post(f"{prefix}/release_memory_occupation", headers=key), 401)
        assert server.http.post(f"{prefix}/v1/messages").json()["type"] == "error"
    repeated = server.http.post(f"{root}{root}/release_memory_occupation", headers=key)
    assert repeated.status_code in (404, 405)
    assert server.lifecycle.operations == []
    assert metrics(server.http)["http_responses_total:200"] == 4


def test_the_openapi_pages_link_through_the_proxy(start, server):
    proxied = start(root_path="/llm")
    assert "url: '/llm/openapi.json'" in proxied.http.get("/docs").text
    assert proxied.http.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]
    assert "servers" not in server.http.get("/openapi.json").json()


@pytest.mark.parametrize(
    "flags",
    [
        *(["--root-path", path] for path in ("llm", "//host", "/a/../b", "/a'b", "/é", "/a?b")),
        ["--ssl-keyfile", "key.pem"],
        ["--ssl-ca-certs", "ca.pem"],
        ["--otlp-traces-endpoint", "grpc://collector:4317"],
        ["--otlp-traces-endpoint", "collector:4317"],
        ["--otlp-traces-endpoint", "https://user:hunter2@collector"],
    ],
)
def test_bad_values_are_refused(flags):
    with pytest.raises(UsageError, match=flags[0]) as refusal:
        parse(flags, {})
    assert "hunter2" not in str(refusal.value)
