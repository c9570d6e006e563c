"""The traces, JSON log and metrics of one real server's life, over TLS and behind a prefix."""

import json
import signal
import time
from types import SimpleNamespace

import httpx
import pytest

from tests.support.certificates import Authority
from tests.support.collector import Collector, attributes
from tests.support.process import ServerProcess, run_command
from tests.support.scripted import metrics
from tests.support.serving import ADMIN_FLAGS, admin

TRACE_ID, PARENT_ID, UNSAMPLED_ID = "4b" * 16, "0f" * 8, "77" * 16
SECRET = "dear-diary"
ERROR = 2  # OTLP's status code


def send_requests(server, folder):
    body = {"text": SECRET, "sampling_params": {"max_new_tokens": 5, "ignore_eos": True}}
    headers = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "x-request-id": "first"}
    assert server.http.post("/llm/generate", json=body, headers=headers).is_success
    for parent in (f"00-{UNSAMPLED_ID}-{PARENT_ID}-00", SECRET):
        assert server.http.post("/generate", json=body, headers={"traceparent": parent}).is_success
    assert (
        SECRET in server.http.post("/generate", json={**body, "sampling_params": {SECRET: 1}}).text
    )
    assert server.http.get(f"/{SECRET}?{SECRET}").status_code == 404
    assert server.http.get(f"/v1/models/{SECRET}").status_code in (200, 404)
    update = "/update_weights_from_disk"
    assert not admin(server, update, model_path=f"/{SECRET}").is_success
    assert admin(server, update, model_path=str(folder), weight_version="step-7").is_success


@pytest.fixture(scope="module")
def life(tiny_folder, tmp_path_factory):
    ca = Authority(tmp_path_factory.mktemp("certificates"))
    certfile, keyfile = ca.issue("server")
    flags = ("--ssl-certfile", certfile, "--ssl-keyfile", keyfile, "--root-path", "/llm")
    flags += ("--log-format", "json", "--served-model-name", "tiny", *ADMIN_FLAGS)
    began = time.time_ns()
    with Collector() as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_SERVICE_NAME": "chat"}
        env["OTEL_EXPORTER_OTLP_HEADERS"] = "x-tenant=blue"
        with ServerProcess(tiny_folder, *flags, env=env) as server:
            url = server.url.replace("http", "https")
            server.http = httpx.Client(
                base_url=url, verify=ca.client_context(), trust_env=False, timeout=60
            )
            startup = server.wait_settled().startup()
            before = metrics(server.http)
            send_requests(server, tiny_folder)
            after, (rank,) = metrics(server.http), server.ranks()
            resident = rank.memory_info().rss
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
            log = [json.loads(line) for line in server.log.splitlines()]
    return SimpleNamespace(
        collector=collector,
        began=began,
        url=url,
        startup=startup,
        log=log,
        metrics=(before, after),
        resident=resident,
    )


def seconds(span):
    return (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9


def test_the_start_has_a_span_for_each_phase(life):
    (start,) = life.collector.spans("start")
    spans = life.collector.children(start)
    assert spans.keys() >= {"import", "probes", "api", "resolve", "commit", "verify"}
    assert life.began - 1e9 < start.start_time_unix_nano < start.end_time_unix_nano < time.time_ns()
    for phase in life.startup["phases"]:
        if phase["name"] != "detach" and phase["state"] == "done":
            span = spans[phase["name"]]
            offset = (span.start_time_unix_nano - start.start_time_unix_nano) / 1e9
            expected = phase["start_s"], phase["end_s"]
            assert (offset, offset + seconds(span)) == pytest.approx(expected, abs=1e-3)


def test_a_request_continues_its_callers_trace(life):
    (request,) = [s for s in life.collector.spans() if s.parent_span_id.hex() == PARENT_ID]
    assert (request.name, request.trace_id.hex()) == ("POST /generate", TRACE_ID)
    expected = {"gen_ai.request.id": "first", "gen_ai.usage.output_tokens": 5}
    assert attributes(request).items() >= (expected | {"http.response.status_code": 200}).items()
    stages = life.collector.children(request)
    assert list(stages) == ["queue", "prefill", "decode"]
    times = [t for s in stages.values() for t in (s.start_time_unix_nano, s.end_time_unix_nano)]
    times = [request.start_time_unix_nano, *times, request.end_time_unix_nano]
    assert times == sorted(times)
    assert UNSAMPLED_ID not in {span.trace_id.hex() for span in life.collector.spans()}
    assert len(life.collector.spans("decode")) == 2  # A malformed parent starts a new trace.


def test_updates_are_traced_and_a_failed_one_is_marked(life):
    assert [span.status.code for span in life.collector.spans("check_update")] == [ERROR, 0]
    assert life.collector.spans("update.commit")


def test_no_span_holds_the_users_text(life):
    assert life.collector.spans("GET") and life.collector.spans("GET /v1/models/{name:path}")
    assert not any(SECRET.encode() in body for *_, body in life.collector.posts)


def test_the_standard_variables_apply(life):
    path, headers, _ = life.collector.posts[0]
    assert (path, headers["x-tenant"]) == ("/v1/traces", "blue")
    assert attributes(life.collector.resources()[0].resource)["service.name"] == "chat"


def test_the_json_log_has_fields(life):
    (ready,) = [line for line in life.log if line.get("event") == "ready"]
    assert (ready["url"], ready["elapsed_s"]) == (life.url, life.startup["elapsed_s"])
    assert "commit" in {phase["name"] for phase in ready["phases"]}
    (line,) = [line for line in life.log if line.get("request_id") == "first"]
    expected = {"status": 200, "path": "/llm/generate", "model": "tiny", "weight_version": "0"}
    expected |= {"prompt_tokens": len(SECRET), "cached_tokens": 0, "completion_tokens": 5}
    assert line.items() >= expected.items()
    assert 0 < line["queue_s"] + line["prefill_s"] + line["decode_s"] <= line["latency_s"] + 1e-3


def test_metrics_give_the_weight_version_and_the_ranks_memory(life):
    before, after = life.metrics
    assert before["weight_version_info:0"] == after["weight_version_info:step-7"] == 1
    assert "weight_version_info:0" not in after
    assert after["rank_memory_resident_bytes:0"] == pytest.approx(life.resident, rel=0.2)
    assert not [name for name in after if "rank_memory_device" in name]


def test_a_failed_start_is_traced(tmp_path):
    with Collector() as collector:
        result = run_command(tmp_path, "--port", 0, "--otlp-traces-endpoint", collector.url)
    assert result.returncode == 1
    (start,) = collector.spans("start")
    assert start.status.code == collector.children(start)["resolve"].status.code == ERROR
