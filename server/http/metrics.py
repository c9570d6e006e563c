"""The handler of /metrics. Each scrape builds the page from counts that the server keeps anyway."""

import platform
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from server.frontend.frontend import Frontend
from server.frontend.lifecycle import ModelReport, PhaseReport, RankMemory, StartupReport
from server.frontend.metrics import RequestMetrics
from server.http.asgi import TextReply
from server.http.context import ServerContext

if TYPE_CHECKING:
    from server.frontend.adapters import Adapters

_PREFIX = "launch_server_"


async def metrics(context: ServerContext) -> TextReply:
    """Report the metrics in Prometheus's text format."""
    page = generate_latest(_ServerCollector(context))
    return TextReply(page, "text/plain; version=0.0.4; charset=utf-8")


class _ServerCollector(Collector):
    def __init__(self, context: ServerContext) -> None:
        self._context = context

    def collect(self) -> Iterator[Metric]:
        report = self._context.lifecycle.report()
        yield from _server(self._context, report)
        # Prometheus wants each family once, so the samples of all models are merged.
        families: dict[str, Metric] = {}
        for name in self._context.frontends.by_name:
            for metric in _model(self._context, name, report):
                samples, metric.samples = metric.samples, []
                families.setdefault(metric.name, metric).samples += [
                    sample._replace(labels={"model_name": name} | sample.labels)
                    for sample in samples
                ]
        yield from families.values()
        yield from ProcessCollector(registry=None).collect()


def _server(context: ServerContext, report: StartupReport) -> Iterator[Metric]:
    build = GaugeMetricFamily(
        _PREFIX + "build_info", "Always 1.", labels=["version", "python_version"]
    )
    build.add_metric([context.options.version, platform.python_version()], 1)
    yield build
    yield _gauge("ready", "1 while the server accepts requests.", report["state"] == "ready")
    yield _gauge("startup_seconds", "Time from process creation to ready.", report["elapsed_s"])
    yield _counter("download_retries", "Downloads tried again.", report["download_retries"])
    yield from _rank_memory(context.lifecycle.rank_memory())
    # Start the server's own errors at zero, or Prometheus' rate() would miss the first of each.
    by_status = {200: 0, 500: 0, 503: 0, **context.responses_by_status}
    responses = {str(status): count for status, count in by_status.items()}
    yield _counters("http_responses", "Responses, except those to probes.", "status", responses)


def _rank_memory(ranks: list[RankMemory]) -> Iterator[Metric]:
    for field, meaning in (
        ("resident", "Host memory of the rank's process, with its mapped weights."),
        ("device_reserved", "Device memory that the rank's allocator holds."),
        ("device_capacity", "Memory that the rank's device has."),
    ):
        sizes = {str(rank.rank): getattr(rank, field) for rank in ranks}
        if known := {rank: size for rank, size in sizes.items() if size is not None}:
            yield _gauges(f"rank_memory_{field}_bytes", meaning, "rank", known)


def _model(context: ServerContext, name: str, report: StartupReport) -> Iterator[Metric]:
    frontend = context.frontends.by_name[name]
    on_demand = next((model for model in report.get("models", ()) if model["name"] == name), None)
    yield from _phases((on_demand or report)["phases"])
    # Requests that wait for the app are not parsed yet, so count them under the default model.
    is_default = frontend is context.frontends.first
    yield from _engine(frontend, context.requests_awaiting_app if is_default else 0)
    yield from _requests(frontend.metrics)
    if not context.options.node_rank:  # Only node 0 names the versions.
        version = {frontend.lifecycle.engine.weight_version: 1}
        yield _gauges("weight_version_info", "Always 1.", "weight_version", version)
    if (adapters := frontend.lifecycle.adapters) is not None:
        yield from _adapters(adapters)
    if on_demand:
        yield from _loads(on_demand)


def _engine(frontend: Frontend, awaiting_app: int) -> Iterator[Metric]:
    stats = frontend.lifecycle.engine.stats
    # The engine's own queue lacks the requests that the front holds during a start or a pause.
    queued = max(0, frontend.admission.sequences - stats.running) + awaiting_app
    usage = stats.kv_tokens_used / max(1, stats.kv_tokens_total)
    # The Gateway API Inference Extension balances load by these three, under SGLang's names.
    for name, sglang_name, meaning, value in (
        ("requests_running", "num_running_reqs", "Sequences in the batch.", stats.running),
        ("requests_queued", "num_queue_reqs", "Sequences that wait for the batch.", queued),
        ("kv_usage_ratio", "token_usage", "The share of the KV pool in use.", usage),
    ):
        yield _gauge(name, meaning, value)
        yield GaugeMetricFamily(f"sglang:{sglang_name}", meaning, value=value)
    yield _gauge("kv_tokens_used", "Tokens of the KV pool in use.", stats.kv_tokens_used)
    yield _gauge("kv_tokens_capacity", "Tokens that the KV pool can hold.", stats.kv_tokens_total)
    yield _counter("prefix_hit_tokens", "Prompt tokens found cached.", stats.prefix_hit_tokens)
    yield _counter("preemptions", "Sequences preempted to free KV pages.", stats.preemptions)
    if saved := stats.saved_prefixes:
        yield _counter("saved_prefix_written_tokens", "Tokens saved.", saved.written_tokens)
        yield _counter("saved_prefix_restored_tokens", "Tokens restored.", saved.restored_tokens)
        yield _counter("saved_prefix_errors", "Failed reads and writes of the store.", saved.errors)
        yield _gauge("saved_prefix_bytes", "The size of --prefix-cache-dir.", saved.stored_bytes)
    if drafts := stats.drafts:
        yield _counter("draft_tokens", "Draft tokens that were checked.", drafts.drafted)
        yield _counter("draft_accepted_tokens", "Draft tokens accepted.", drafts.accepted)
        yield _gauge("draft_length", "Draft tokens per sequence and step.", drafts.length)
        yield _gauge("draft_acceptance_ratio", "Share of draft tokens accepted.", drafts.acceptance)


def _phases(phases: list[PhaseReport]) -> Iterator[Metric]:
    seconds, bytes_read = {}, {}
    for phase in phases:
        if phase["start_s"] is not None and phase["end_s"] is not None:
            seconds[phase["name"]] = phase["end_s"] - phase["start_s"]
        if phase["bytes_total"] or phase["bytes_done"]:
            bytes_read[phase["name"]] = phase["bytes_done"]
    yield _gauges("startup_phase_seconds", "Duration of each finished phase.", "phase", seconds)
    yield _gauges("startup_phase_bytes", "Bytes that each phase has read.", "phase", bytes_read)


def _loads(model: ModelReport) -> Iterator[Metric]:
    yield _gauge("model_loaded", "1 while the model is loaded.", model["state"] == "ready")
    yield _counter("model_loads", "Loads that passed verification.", model["loads"])
    yield _counter("model_load_failures", "Loads that failed.", model["failed_loads"])


def _adapters(adapters: "Adapters") -> Iterator[Metric]:
    served = {name: adapters.served[adapter.id] for name, adapter in adapters.by_name.items()}
    active = {name: adapters.users[adapter.id] for name, adapter in adapters.by_name.items()}
    yield _gauge("adapters_loaded", "Adapters that a request may name.", len(adapters.by_name))
    yield _counters("adapter_requests", "Prompts that used the adapter.", "adapter", served)
    yield _gauges("adapter_requests_active", "Prompts queued or running.", "adapter", active)


def _requests(counts: RequestMetrics) -> Iterator[Metric]:
    yield _counters("requests_finished", "Sequences that finished.", "reason", counts.finished)
    yield _counter("prompt_tokens", "Prompt tokens processed.", counts.prompt_tokens)
    yield _counter("generation_tokens", "Tokens generated.", counts.generation_tokens)
    for name, meaning, histogram in (
        ("request_prompt_tokens", "Length of the prompt.", counts.prompt_length),
        ("request_generation_tokens", "Length of the output.", counts.output_length),
        ("queue_time_seconds", "From arrival to the first step.", counts.queue_time),
        ("time_to_first_token_seconds", "From arrival to first token.", counts.first_token_latency),
        ("inter_token_latency_seconds", "From one token to the next.", counts.inter_token_latency),
        ("e2e_request_latency_seconds", "From arrival to last token.", counts.request_latency),
    ):
        bounds = map(floatToGoString, histogram.bounds)
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        yield HistogramMetricFamily(_PREFIX + name, meaning, buckets, sum_value=histogram.total)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, meaning, value=value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(_PREFIX + name, meaning, value=value)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    gauges = GaugeMetricFamily(_PREFIX + name, meaning, labels=[label])
    for key, value in values.items():
        gauges.add_metric([key], value)
    return gauges


def _counters(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    counters = CounterMetricFamily(_PREFIX + name, meaning, labels=[label])
    for key, count in sorted(counts.items()):
        counters.add_metric([key], count)
    return counters
