"""Probes, start-up, keys, draining and stopping."""

import subprocess
import sys
import textwrap

import httpx
import pytest

from server.frontend.lifecycle import Admission
from server.http.routes import ROUTES, Access
from tests.support.process import wait_for
from tests.support.scripted import error_of, events, metrics, send_raw

ADMIN_PATHS = ["/release_memory_occupation", "/resume_memory_occupation"]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_heavy_modules_stay_off_the_start_up_path(tiny_folder):
    script = """
        import asyncio, contextlib, pathlib, socket, sys
        from server.frontend.engine_client import EngineClient
        from server.http.serving import HttpServer
        from server.frontend.lifecycle import ServedModel
        from server.http.options import HttpOptions
        from server.http.routes import ROUTES
        from server.core.protocol import EngineStats, Output, StepResult

        class Lifecycle:
            state, adapters = "ready", None
            models = property(lambda self: {"m": self})

            def use(self):
                return contextlib.nullcontext(self.current_model)

        def loaded(*names):
            return [name for name in names if name in sys.modules]

        async def status(request):
            reader, writer = await asyncio.open_connection(sock=socket.create_connection(address))
            writer.write(request)
            return (await reader.readline()).split()[1]

        async def main():
            lifecycle = Lifecycle()
            server = HttpServer(sock, lifecycle, HttpOptions(
                version="1", api_key=None, admin_api_key=None, max_running_requests=1,
                max_queued_requests=0, incremental_streaming_output=False, server_info={}))
            await server.start()
            assert await status(b"GET /livez HTTP/1.1\\r\\n\\r\\n") == b"200"
            assert not (early := loaded("fastapi", "pydantic", "starlette", "jinja2", "tokenizers",
                                        "prometheus_client", "websockets")), early

            await asyncio.to_thread(server.load_app)
            from server.frontend.text.tokenizer import load_tokenizer
            folder = pathlib.Path(sys.argv[1])
            engine = EngineClient(lambda submit: asyncio.get_running_loop().call_soon(
                engine.receive, StepResult([Output(submit.id, 1, "length")], EngineStats())))
            tokenizer = load_tokenizer(folder, folder, None)
            lifecycle.current_model = ServedModel("m", engine, tokenizer, 270, 64, {})
            post = b'POST %b HTTP/1.1\\r\\nContent-Length: 25\\r\\n\\r\\n{"text":"a","prompt":"a"}'
            assert await status(post % b"/v1/completions") == b"200"
            assert not (unused := loaded("server.http.protocols.chat",
                                         "server.http.protocols.generate")), unused
            await server.preload_handlers()
            before = set(sys.modules)
            assert await status(post % b"/generate") == b"200"
            assert not (late := set(sys.modules) - before), late
            assert not (never := loaded("torch", "numpy", "transformers", "launcher")), never
            lazy = {route.handler.rpartition(".")[0] for route in ROUTES.values() if route.lazy}
            assert {"protocols.responses", "protocols.messages"} <= lazy
            assert not (eager := loaded(*(f"server.http.{name}" for name in lazy))), eager
            await server.stop()

        sock = socket.create_server(("127.0.0.1", 0))
        address = sock.getsockname()
        asyncio.run(main())
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tiny_folder]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("state", "live", "ready"),
    [
        ("starting", 200, 503),
        ("ready", 200, 200),
        ("sleeping", 200, 503),
        ("draining", 200, 503),
        ("failed", 503, 503),
    ],
)
def test_probes_follow_the_state_with_no_key_and_no_app(start, state, live, ready):
    server = start(ready=False, load_app=False, api_key="secret")
    server.call(server.lifecycle.become, state)
    assert server.http.get("/livez").status_code == live
    for path in ("/readyz", "/ready", "/health", "/health_generate"):
        response = server.http.get(path)
        assert (response.status_code, response.json()["state"]) == (ready, state)
    assert server.http.head("/readyz").status_code == ready
    assert server.http.get("/startup").json() == server.lifecycle.report()
    assert metrics(server.http)["ready"] == (state == "ready")


def test_health_generate_fails_when_no_token_comes(server):
    server.engine.fail_at = 0
    assert "not finite" in error_of(server.http.get("/health_generate"), 503)["message"]


def test_a_request_waits_for_the_app_and_then_for_the_model(start):
    server = start(ready=False, load_app=False)
    server.say("ok")
    early = server.in_background(server.generate)
    wait_for(lambda: metrics(server.http)["requests_queued"] == 1)
    server.server.load_app()
    assert server.http.get("/server_info").status_code == 200
    assert metrics(server.http)["requests_queued"] == 1
    assert not early.done()
    server.call(server.lifecycle.become, "ready")
    assert early.result().json()["text"] == "ok"


@pytest.mark.parametrize("load_app", [False, True])
def test_a_held_request_gets_the_cause_of_a_failed_start(start, load_app):
    server = start(ready=False, load_app=load_app)
    held = server.in_background(server.generate)
    wait_for(lambda: metrics(server.http)["requests_queued"] == 1)
    server.call(server.lifecycle.become, "failed")
    server.run(server.server.stop())
    assert "scripted cause" in error_of(held.result(), 503)["message"]


@pytest.mark.parametrize("load_app", [False, True])
def test_a_held_request_is_freed_when_its_client_leaves(start, load_app):
    server = start(ready=False, load_app=load_app)
    with send_raw(server.port, "/generate", {"text": "Hi"}):
        wait_for(lambda: metrics(server.http)["requests_queued"] == 1)
    wait_for(lambda: metrics(server.http)["requests_queued"] == 0)
    assert metrics(server.http)["http_responses_total:499"] == 1


@pytest.mark.parametrize("ready", [False, True])
def test_a_full_queue_is_503_until_there_is_room(start, ready):
    server = start(ready=ready, max_running_requests=1, max_queued_requests=2)
    server.limit_steps(0)
    accepted = server.in_background(server.generate, {"n": 3})
    wait_for(lambda: sum(map(metrics(server.http).get, ["requests_queued", "requests_running"])))
    refused = server.generate()
    assert "full" in error_of(refused, 503)["message"]
    assert refused.headers["retry-after"] == "1"
    assert "at most 3" in error_of(server.generate({"n": 4}), 400)["message"]
    server.call(server.lifecycle.become, "ready")
    server.limit_steps(None)
    assert len(accepted.result().json()) == 3
    assert server.generate({"n": 3}).status_code == 200


def test_requests_held_by_a_pause_count_as_queued(server):
    server.call(server.engine.client.set_admission, Admission.HOLD, "")
    held = server.in_background(server.generate, {"n": 2})
    wait_for(lambda: metrics(server.http)["requests_queued"] == 2)
    server.call(server.engine.client.set_admission, Admission.ADMIT, "")
    assert [reply["text"] for reply in held.result().json()] == ["ok", "ok"]


def test_draining_refuses_new_requests_and_finishes_old_ones(start):
    server = start()
    server.say("ok")
    server.limit_steps(1)
    accepted = server.in_background(server.generate)
    wait_for(lambda: server.engine.running)
    server.call(server.drain)
    drained = server.spawn(server.server.drained())

    refused = server.generate()
    error_of(refused, 503)
    assert (refused.headers["retry-after"], refused.headers["connection"]) == ("1", "close")
    assert not drained.done()

    server.limit_steps(None)
    assert accepted.result().json()["text"] == "ok"
    assert accepted.result().headers["connection"] == "close"
    drained.result(60)


def test_refused_sequences_end_in_503_or_an_error_event(start):
    server = start()
    server.say("ok")
    server.limit_steps(1)
    whole = server.in_background(server.generate)
    stream = server.in_background(server.generate, stream=True)
    wait_for(lambda: metrics(server.http)["generation_tokens_total"] == 2)
    server.call(server.engine.client.set_admission, Admission.REFUSE, "Rank 0 died.")
    server.run(server.server.stop())
    assert error_of(whole.result(), 503)["message"] == "Rank 0 died."
    token, error = events(stream.result())
    assert (token["text"], error["error"]["code"]) == ("o", 503)


def test_stop_hangs_up_on_whatever_is_left(start):
    server = start()
    server.limit_steps(0)
    with send_raw(server.port, "/generate", {"text": "Hi"}) as stuck:
        wait_for(lambda: server.engine.running)
        server.run(server.server.stop())
        assert stuck.recv(1) == b""
    assert wait_for(lambda: not server.engine.running)
    with pytest.raises(httpx.ConnectError):
        server.http.get("/livez")


def test_keys(start):
    server = start(api_key="sécret", admin_api_key="admin")
    user = {"Authorization": "bearer sécret".encode()}
    for headers in ({}, bearer("wrong"), {"Authorization": "Basic sécret".encode()}):
        for path in ("/v1/models", "/server_info", "/nowhere"):
            response = server.http.get(path, headers=headers)
            error_of(response, 401)
            assert response.headers["www-authenticate"] == "Bearer"
    assert server.http.get("/v1/models", headers=user).status_code == 200
    for path in [*ADMIN_PATHS, "/update_weights_from_disk"]:
        error_of(server.http.post(path, headers=user), 401)
        error_of(server.http.post(path.replace("_", "%5F"), headers=user), 401)
        error_of(server.http.post(path + "/", headers=user), 404)
        error_of(server.http.post(path + "%0A", headers=user), 401)
    assert not server.lifecycle.operations
    for path in ADMIN_PATHS:
        assert server.http.post(path, headers=bearer("admin")).json()["success"]


def test_a_route_with_a_path_parameter_takes_the_api_key():
    """The key check looks a path up exactly, and asks for the API key if it finds no route."""
    assert {route.access for path, route in ROUTES.items() if "{" in path} == {Access.API}


def test_x_api_key_works_as_the_key(start):
    server = start(api_key="secret")
    both = bearer("a proxy's own") | {"x-api-key": "secret"}
    assert server.http.get("/v1/models", headers=both).status_code == 200
    error_of(server.http.get("/v1/models", headers={"x-api-key": "wrong"}), 401)


def test_a_key_from_a_file_works_and_the_manual_needs_none(start):
    server = start(api_key="secret\n")
    assert server.http.get("/v1/models", headers=bearer("secret")).status_code == 200
    assert server.http.get("/docs").status_code == 200
    assert server.http.get("/openapi.json").json()["components"]["securitySchemes"]


def test_admin_routes_are_off_without_an_admin_key(start):
    server = start(api_key="secret")
    adapters = [f"{v1}/{verb}_lora_adapter" for v1 in ("", "/v1") for verb in ("load", "unload")]
    for path in [*ADMIN_PATHS, "/update_weights_from_disk", *adapters]:
        error = error_of(server.http.post(path, headers=bearer("secret")), 403)
        assert "--admin-api-key" in error["message"]


def test_admin_routes_can_be_opened_with_no_key_but_not_to_web_pages(start):
    server = start(enable_admin_routes=True)
    for path in ADMIN_PATHS:
        error_of(server.http.post(path, headers={"origin": "https://page.example"}), 403)
    assert not server.lifecycle.operations
    for path in ADMIN_PATHS:
        assert server.http.post(path).json()["success"]
