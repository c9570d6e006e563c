"""What browsers and proxies need."""

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import pytest

from launcher.settings.parse import parse
from launcher.wiring import http_options
from server.errors import UsageError
from tests.support.scripted import error_of

ORIGIN = "https://app.example"
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,content-type,x-stainless-os",
}


def test_every_answer_has_a_date(server):
    too_large = server.http.get("/livez", headers={"cookie": "a" * 2**16})
    for response in (server.http.get("/livez"), server.generate(stream=True), too_large):
        age = datetime.now(UTC) - parsedate_to_datetime(response.headers["date"])
        assert 0 <= age.total_seconds() < 60


@pytest.mark.parametrize("path", ["/livez", "/v1/models", "/nowhere"])
def test_a_request_id_is_echoed(server, path):
    given = "Root=1-5759e988/bd86:2e3f_x"
    assert server.http.get(path, headers={"X-Request-Id": given}).headers["x-request-id"] == given


def test_a_missing_or_unsafe_request_id_is_replaced(server):
    unsafe = [b"", b'a" 200 id=b', b"<b>", "é".encode(), b"a" * 129]
    replies = [server.http.get("/livez", headers={"X-Request-Id": each}) for each in unsafe]
    made = {each.headers["x-request-id"] for each in replies}
    assert len(made) == len(unsafe)
    assert all(re.fullmatch("[0-9a-f]{32}", each) for each in made)


def test_a_stream_tells_proxies_not_to_buffer_it(server):
    headers = server.generate(stream=True).headers
    assert headers["x-accel-buffering"] == "no"
    assert headers["cache-control"] == "no-cache, no-transform"


def test_a_404_or_405_names_the_route(server):
    message = error_of(server.http.post("/v1/v1/chat%0A?key=secret"), 404)["message"]
    assert "POST /v1/v1/chat%0A." in message
    assert "GET /generate." in error_of(server.http.get("/generate"), 405)["message"]


@pytest.mark.parametrize(
    "words",
    [
        [f'["{ORIGIN}", "http://[::1]:3000"]'],
        [ORIGIN, "http://[::1]:3000/"],
        [f"{ORIGIN.upper()},http://[::1]:3000"],
    ],
    ids=["vllm", "words", "commas"],
)
def test_the_spellings_of_allowed_origins(words):
    settings = parse(["--allowed-origins", *words], {})
    assert http_options(settings).allowed_origins == (ORIGIN, "http://[::1]:3000")


@pytest.mark.parametrize("word", ["app.example", "https://*.example", f"{ORIGIN}/page"])
def test_an_origin_that_no_browser_would_send_is_refused(word):
    with pytest.raises(UsageError, match="origins such as"):
        parse(["--allowed-origins", word], {})


def test_cors_is_off_by_default(server):
    preflight = server.http.options("/generate", headers=PREFLIGHT | {"origin": ORIGIN})
    for response in (preflight, server.http.get("/v1/models", headers={"origin": ORIGIN})):
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("allowed", [ORIGIN, "*"])
def test_an_allowed_origin_passes_its_preflight_with_no_key_and_no_app(start, allowed):
    server = start(load_app=False, api_key="secret", allowed_origins=(allowed,))
    response = server.http.options("/generate", headers=PREFLIGHT | {"origin": ORIGIN})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, allowed)
    assert "x-stainless-os" in response.headers["access-control-allow-headers"]
    assert "POST" in response.headers["access-control-allow-methods"]


def test_only_an_allowed_origin_may_read_streams_and_errors(start):
    server = start(api_key="secret", allowed_origins=("https://other.example", ORIGIN))
    for key, status in (("secret", 200), ("wrong", 401)):
        body, headers = {"text": "a", "stream": True}, {"x-api-key": key, "origin": ORIGIN}
        response = server.http.post("/generate", json=body, headers=headers)
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == ORIGIN
        assert "x-request-id" in response.headers["access-control-expose-headers"]
    stranger = {"origin": f"{ORIGIN}.example"}
    assert server.http.options("/generate", headers=PREFLIGHT | stranger).status_code == 400
    assert "access-control-allow-origin" not in server.http.get("/livez", headers=stranger).headers
