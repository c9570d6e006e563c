"""Metrics and the access log."""

import dataclasses
import logging
import re
import time

import pytest

from launcher.settings.parse import parse
from launcher.wiring import http_options
from server.core.protocol import EngineStats, StepResult
from server.frontend.lifecycle import Admission
from server.frontend.text.chat_template import ChatTemplate
from tests.support.process import wait_for
from tests.support.scripted import metrics


@pytest.fixture
def log_line(caplog):
    """Gives the line of the request that got this response."""

    def find(response):
        mark = f"id={response.headers['x-request-id']}"
        (line,) = wait_for(lambda: [line for line in caplog.messages if mark in line])
        return line

    with caplog.at_level(logging.INFO, "server.http"):
        yield find


def test_the_log_has_one_clean_line_for_each_request_but_probes(server, log_line, caplog):
    server.http.get("/livez")
    line = log_line(server.http.get("/%0Aforged%1B?key=secret"))
    assert line.startswith('127.0.0.1 "GET /%0Aforged%1B" 404 ')
    assert "secret" not in line
    assert not [r for r in caplog.records if "server" in r.name and "livez" in r.getMessage()]


def test_the_access_log_can_be_turned_off(start, server, log_line, caplog):
    options = http_options(parse(["--disable-uvicorn-access-log"], {}))
    quiet = start(access_log=options.access_log)
    unlogged = quiet.generate()
    assert (unlogged.status_code, quiet.http.get("/livez").status_code) == (200, 200)
    assert " 200 " in log_line(server.generate())
    assert unlogged.headers["x-request-id"] not in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_the_log_counts_tokens(server, log_line, stream):
    response = server.generate({"n": 2}, text=["abc", "d"], stream=stream)
    assert log_line(response).endswith(" prompt_tokens=4 completion_tokens=12")


def test_the_log_has_the_cause_of_an_error(server, log_line):
    assert 'cause="sampling_params.top_k: Input should' in log_line(server.generate({"top_k": -2}))
    assert 'cause="The admin key is missing or wrong"' in log_line(
        server.http.post("/release_memory_occupation")
    )
    assert log_line(server.generate({"\n\x1b": 1})).isprintable()
    server.engine.fail_at = 1
    assert 'cause="The logits are not finite."' in log_line(server.generate(stream=True))


def test_the_log_leaves_out_what_an_error_quotes(start, byte_tokenizer, log_line):
    source = "{{ raise_exception(messages[0].content) if 'diary' in messages[0].content }}text"
    template = ChatTemplate(source, "test", {})
    server = start(dataclasses.replace(byte_tokenizer, chat_template=template))
    body = {"messages": [{"role": "user", "content": "Dear diary"}]}
    response = server.http.post("/v1/chat/completions", json=body)
    assert "diary" in response.text
    assert log_line(response).endswith('cause="messages: The chat template refused these messages"')


def test_metrics_count_tokens_and_phases(start):
    server = start()
    server.say("four")
    server.generate(text="abc")
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 5,
        "request_prompt_tokens_sum": 3,
        "request_generation_tokens_bucket:4.0": 0,
        "request_generation_tokens_bucket:16.0": 1,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_bucket:+Inf": 4,
        "e2e_request_latency_seconds_count": 1,
        "http_responses_total:200": 1,
        "startup_phase_seconds:commit": 0.5,
        "startup_phase_bytes:commit": 64,
        "kv_tokens_capacity": 8192,
        "requests_running": 0,
    }
    found = metrics(server.http)
    assert found.items() >= expected.items()
    assert found["process_resident_memory_bytes"] > 0
    assert [name for name in found if name.startswith("build_info:") and "1.2.3" in name]


def test_every_metric_of_a_model_names_it(server):
    page = server.http.get("/metrics").text
    unnamed = re.findall(r'(?m)^launch_server_(\w+)(?!.*model_name="tiny")[ {]', page)
    of_the_server = {"build_info", "ready", "startup_seconds", "download_retries_total"}
    assert {*unnamed} - {"http_responses_total"} == of_the_server


def test_sequences_are_counted_by_how_they_finish(start):
    server = start()
    server.say("ok")
    server.generate({"n": 3})
    server.generate({"n": 2, "max_new_tokens": 1})
    server.engine.fail_at = 0
    server.generate({"n": 2})
    server.engine.fail_at = None
    server.limit_steps(0)
    aborted = server.in_background(server.generate)
    wait_for(lambda: server.engine.running)
    server.http.post("/abort_request", json={"abort_all": True})
    aborted.result()
    found = metrics(server.http)
    reasons = ("stop", "length", "error", "abort")
    assert [found[f"requests_finished_total:{each}"] for each in reasons] == [3, 2, 2, 1]


def test_time_in_the_queue_includes_a_pause(start):
    server = start()
    server.call(server.engine.client.set_admission, Admission.HOLD, "")
    held = server.in_background(server.generate)
    wait_for(lambda: metrics(server.http)["requests_queued"])
    time.sleep(0.05)
    server.call(server.engine.client.set_admission, Admission.ADMIT, "")
    held.result()
    found = metrics(server.http)
    assert 0.05 <= found["queue_time_seconds_sum"] <= found["time_to_first_token_seconds_sum"]


def test_gateways_find_sglangs_gauges_from_the_start(start):
    server = start(ready=False, name='a "b"')
    assert metrics(server.http)['sglang:token_usage:a "b"'] == 0
    server.call(server.lifecycle.become, "ready")
    server.limit_steps(0)
    server.in_background(server.generate, {"n": 3})
    wait_for(lambda: metrics(server.http)["requests_running"] == 3)
    stats = EngineStats(running=2, kv_tokens_used=16, kv_tokens_total=64)
    server.call(server.engine.client.receive, StepResult([], stats))
    lines = server.http.get("/metrics").text.splitlines()
    for name, value in (("num_queue_reqs", 1.0), ("num_running_reqs", 2.0), ("token_usage", 0.25)):
        assert f"# TYPE sglang:{name} gauge" in lines  # It reads an untyped series as zero.
        assert f'sglang:{name}{{model_name="a \\"b\\""}} {value}' in lines
