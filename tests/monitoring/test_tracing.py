"""When traces are sent, and what a collector that fails costs."""

import asyncio
import logging

import httpx
import pytest

from launcher import Engine, Settings, launch
from launcher.lifecycle import otlp
from launcher.lifecycle.spans import TraceSpan
from launcher.settings.serving import wants_traces
from launcher.tasks.orchestrator import in_thread
from server.errors import LaunchError
from tests.support.certificates import Authority
from tests.support.collector import Collector, attributes
from tests.support.process import wait_for

URL = "http://127.0.0.1:4318"
SPAN = TraceSpan("start", 1, 2, {})


@pytest.mark.parametrize(
    ("endpoint", "environment", "expected"),
    [
        (None, {"OTEL_SERVICE_NAME": "chat"}, False),
        (None, {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": URL}, True),
        (None, {"OTEL_TRACES_EXPORTER": "otlp"}, True),
        (None, {"OTEL_EXPORTER_OTLP_ENDPOINT": URL, "OTEL_TRACES_EXPORTER": "none"}, False),
        (URL, {"OTEL_TRACES_EXPORTER": "none"}, True),
        (URL, {"OTEL_SDK_DISABLED": "true"}, False),
    ],
)
def test_what_turns_traces_on(endpoint, environment, expected):
    assert wants_traces(Settings(otlp_traces_endpoint=endpoint), environment) is expected


def test_grpc_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(LaunchError, match="OTEL_EXPORTER_OTLP_PROTOCOL is grpc"):
        otlp.OtlpSender(None)


@pytest.mark.parametrize("fault", ["overloaded", "hung"])
def test_the_exit_does_not_wait_for_a_failing_collector(fault, monkeypatch, caplog):
    async def check(collector):
        sender = otlp.OtlpSender(collector.url)
        sender.send(SPAN)
        flushing = asyncio.create_task(in_thread(sender.flush))
        await in_thread(sender.wait_for_flush)
        await in_thread(wait_for, lambda: collector.posts)
        assert not flushing.done()
        collector.status = 200
        collector.answering.set()
        await flushing

    with Collector() as collector, caplog.at_level(logging.WARNING, "launcher"):
        if fault == "hung":
            collector.answering.clear()
        else:
            collector.status = 503
            monkeypatch.setattr(otlp, "_FLUSH_SECONDS", 3600)  # The failure must end the wait.
        asyncio.run(check(collector))
    assert caplog.text.count("Traces may be lost") == (fault == "overloaded")


@pytest.mark.slow
def test_an_engine_traces_its_calls_and_later_loads(tiny_folder):
    with Collector() as collector:
        options = {"otlp_traces_endpoint": collector.url, "idle_timeout": 0.2}
        with Engine(model_path=tiny_folder, **options) as engine:
            wait_for(lambda: collector.spans("unload"))
            engine.generate("Hi", {"max_new_tokens": 3, "ignore_eos": True})
    (call,), (load,) = collector.spans("generate"), collector.spans("load")
    assert attributes(collector.children(call)["decode"])["launch_server.completion_tokens"] == 3
    assert "load.commit" in collector.children(load)


def test_launch_gives_an_https_url(tiny_folder, tmp_path):
    ca = Authority(tmp_path)
    certfile, keyfile = ca.issue("server")
    settings = Settings(model_path=tiny_folder, port=0, ssl_certfile=certfile, ssl_keyfile=keyfile)

    async def check():
        async with launch(settings) as server:
            return httpx.get(f"{server.url}/readyz", verify=ca.client_context(), trust_env=False)

    assert asyncio.run(check()).status_code == 200
