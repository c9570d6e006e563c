"""One client's abort does not reach another client's requests."""

import pytest

from server.frontend.errors import InvalidRequestError
from server.frontend.frontends import Frontends
from server.frontend.request import GenerationRequest, SamplingParams
from server.frontend.text.options import ImageOptions
from tests.support.process import wait_for
from tests.support.scripted import error_of


def abort(server, key=None, path="/abort_request", **body):
    return server.http.post(path, json=body, headers={"x-api-key": key} if key else {})


@pytest.mark.parametrize("api_key", [None, "user"])
def test_abort_all_needs_the_admin_key(start, api_key):
    server = start(api_key=api_key, admin_api_key="admin")
    server.http.headers["x-api-key"] = "user"
    server.limit_steps(0)
    running = server.in_background(server.generate)
    wait_for(lambda: server.engine.running)
    for path in ("/abort_request", "/abort_request?has_admin_key=true"):
        assert error_of(abort(server, path=path, abort_all=True), 401)["param"] == "abort_all"
    assert abort(server, rid="other").is_success
    assert abort(server, "wrong", rid="other").status_code == (401 if api_key else 200)
    assert server.engine.running
    assert abort(server, "admin", abort_all=True).is_success
    assert running.result().json()["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_rid_is_refused_while_it_is_in_use(server):
    server.limit_steps(0)
    running = server.in_background(server.generate, {"n": 2}, text=["a", "b"], rid="job_7")
    wait_for(lambda: len(server.engine.running) == 4)
    for refused in (
        *(server.generate(rid=rid, stream=True) for rid in ("job_7", "job_7_1", "job_7_1_0")),
        server.generate({"n": 8}, rid="job"),
        server.generate(text=["a"] * 8, rid="job"),
        server.generate(text=["a", "b"], rid=["free", "job_7"]),
        server.generate(text=["a", "b"], rid=["twice", "twice"]),
        server.http.post("/v1/completions", json={"prompt": "a", "rid": "job_7"}),
        server.http.post("/v1/embeddings", json={"input": "a", "rid": "job_7"}),
    ):
        assert error_of(refused, 400)["param"] == "rid"
    for prefix in ("j", "job", "job_"):
        abort(server, rid=prefix)
    assert len(server.engine.running) == 4
    server.limit_steps(None)
    assert [reply["text"] for reply in running.result().json()] == ["ok"] * 4
    assert server.generate(text=["a", "b"], rid=["free", "job_7"]).is_success


def test_models_share_their_rids(start):
    server = start()
    server.lifecycle.models["other"] = server.lifecycle
    frontends = Frontends(server.lifecycle, 8, ImageOptions())
    requests = [GenerationRequest(rid="a", prompt=[1], params=SamplingParams())]

    async def generate_twice():
        first, second = frontends.by_name.values()
        async with first.generate(requests), second.generate(requests):
            pass

    with pytest.raises(InvalidRequestError, match="using this rid"):
        server.run(generate_twice())
