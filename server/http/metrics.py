"""The Prometheus page, made at each scrape from counts that are kept anyway."""

import platform
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from server.frontend.frontend import Frontend
from server.frontend.frontends import Frontends
from server.frontend.lifecycle import Lifecycle, ModelReport, PhaseReport, StartupReport
from server.frontend.metrics import Histogram, RequestMetrics
from server.http.options import HttpOptions
from server.http.probes import HttpCounts

if TYPE_CHECKING:
    from server.frontend.adapters import Adapters

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "launch_server_"


def render(
    lifecycle: Lifecycle, options: HttpOptions, frontends: Frontends, counts: HttpCounts
) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector(lifecycle, options, frontends, counts))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _Collector(Collector):
    def __init__(
        self, lifecycle: Lifecycle, options: HttpOptions, frontends: Frontends, counts: HttpCounts
    ) -> None:
        self._lifecycle = lifecycle
        self._options = options
        self._frontends = frontends
        self._counts = counts

    def collect(self) -> Iterator[Metric]:
        report = self._lifecycle.report()
        yield from self._server(report)
        described = {model["name"]: model for model in report.get("models", ())}
        families: dict[str, Metric] = {}
        for name, frontend in self._frontends.by_name.items():
            model = described.get(name)
            phases = model["phases"] if model else report["phases"]
            own = [*_phases(phases), *self._engine(name, frontend), *_requests(frontend.metrics)]
            own += _adapters(adapters) if (adapters := frontend.lifecycle.adapters) else ()
            if self._frontends.has_several:  # With one, the series keep their released labels.
                own = [_with_name(metric, name) for metric in own]
            own += [_with_name(metric, name) for metric in _loads(model)] if model else []
            for metric in own:
                if (family := families.setdefault(metric.name, metric)) is not metric:
                    family.samples += metric.samples
        yield from families.values()

    def _server(self, report: StartupReport) -> Iterator[Metric]:
        build = {"version": self._options.version, "python_version": platform.python_version()}
        yield _labelled_gauge(_PREFIX + "build_info", "Always 1.", 1, build)
        yield _gauge("ready", "1 while verified and taking work.", report["state"] == "ready")
        yield _gauge("startup_seconds", "From process creation to ready.", report["elapsed_s"])
        responses = {str(status): count for status, count in self._counts.responses.items()}
        yield _counters("http_responses", "Responses, probes aside.", "status", responses)

    def _engine(self, name: str, frontend: Frontend) -> Iterator[Metric]:
        stats = frontend.lifecycle.engine.stats
        # The engine's own queue leaves out what the front holds during a start or a pause.
        queued = max(0, frontend.admission.sequences - stats.running)
        if frontend is self._frontends.first:  # No one has read which model these ask for.
            queued += self._counts.awaiting_app
        usage = stats.kv_tokens_used / max(1, stats.kv_tokens_total)
        # The Gateway API Inference Extension routes by these three, under SGLang's names.
        labels = {"model_name": name}
        for ours, sglangs, meaning, value in (
            ("requests_running", "num_running_reqs", "Sequences in the batch.", stats.running),
            ("requests_queued", "num_queue_reqs", "Sequences that wait for the batch.", queued),
            ("kv_usage_ratio", "token_usage", "The share of the KV pool in use.", usage),
        ):
            yield _gauge(ours, meaning, value)
            yield _labelled_gauge(f"sglang:{sglangs}", meaning, value, labels)
        yield _gauge("kv_tokens_used", "KV slots that sequences hold.", stats.kv_tokens_used)
        yield _gauge("kv_tokens_capacity", "KV slots in the pool.", stats.kv_tokens_total)
        yield _counter("prefix_hit_tokens", "Prompt tokens found cached.", stats.prefix_hit_tokens)
        yield _counter("preemptions", "Sequences set back for want of pages.", stats.preemptions)
        if drafts := stats.drafts:
            yield _counter("draft_tokens", "Drafted tokens that were checked.", drafts.drafted)
            yield _counter("draft_accepted_tokens", "Those that were right.", drafts.accepted)
            yield _gauge("draft_length", "Tokens drafted for a sequence a step.", drafts.length)
            yield _gauge("draft_acceptance_ratio", "The share that is right.", drafts.acceptance)


def _phases(phases: list[PhaseReport]) -> Iterator[Metric]:
    seconds = GaugeMetricFamily(
        _PREFIX + "startup_phase_seconds", "Length of each ended phase.", labels=["phase"]
    )
    moved = GaugeMetricFamily(
        _PREFIX + "startup_phase_bytes", "Bytes that each phase has read.", labels=["phase"]
    )
    for phase in phases:
        if phase["start_s"] is not None and phase["end_s"] is not None:
            seconds.add_metric([phase["name"]], phase["end_s"] - phase["start_s"])
        if phase["bytes_total"] or phase["bytes_done"]:
            moved.add_metric([phase["name"]], phase["bytes_done"])
    yield from (seconds, moved)


def _loads(model: ModelReport) -> Iterator[Metric]:
    yield _gauge("model_loaded", "1 while it is in memory and verified.", model["state"] == "ready")
    yield _counter("model_loads", "Loads that were verified.", model["loads"])
    yield _counter("model_load_failures", "Loads that failed.", model["failed_loads"])


def _adapters(adapters: "Adapters") -> Iterator[Metric]:
    yield _gauge("adapters_loaded", "Adapters that a request may name.", len(adapters.by_name))
    served = {name: adapters.served[each.id] for name, each in adapters.by_name.items()}
    yield _counters("adapter_requests", "Prompts that named it.", "adapter", served)
    active = GaugeMetricFamily(
        _PREFIX + "adapter_requests_active", "Its prompts that wait or run.", labels=["adapter"]
    )
    for name, adapter in adapters.by_name.items():
        active.add_metric([name], adapters.users[adapter.id])
    yield active


def _requests(metrics: RequestMetrics) -> Iterator[Metric]:
    yield _counters("requests_finished", "Sequences that ended.", "reason", metrics.finished)
    yield _counter("prompt_tokens", "Prompt tokens processed.", metrics.prompt_tokens)
    yield _counter("generation_tokens", "Tokens generated.", metrics.generation_tokens)
    yield _histogram("request_prompt_tokens", "Length of the prompt.", metrics.prompt_length)
    yield _histogram("request_generation_tokens", "Length of the output.", metrics.output_length)
    yield _histogram("queue_time_seconds", "Arrival to the first step.", metrics.queue_time)
    yield _histogram(
        "time_to_first_token_seconds", "Arrival to first token.", metrics.first_token_latency
    )
    yield _histogram(
        "inter_token_latency_seconds", "One token to the next.", metrics.inter_token_latency
    )
    yield _histogram(
        "e2e_request_latency_seconds", "Arrival to last token.", metrics.request_latency
    )


def _with_name(metric: Metric, name: str) -> Metric:
    metric.samples = [s._replace(labels={"model_name": name} | s.labels) for s in metric.samples]
    return metric


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, meaning, value=value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(_PREFIX + name, meaning, value=value)


def _labelled_gauge(name: str, meaning: str, value: float, labels: Mapping[str, str]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=list(labels))
    gauge.add_metric(list(labels.values()), value)
    return gauge


def _counters(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    counters = CounterMetricFamily(_PREFIX + name, meaning, labels=[label])
    for key, count in sorted(counts.items()):
        counters.add_metric([key], count)
    return counters


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    bounds = map(floatToGoString, histogram.bounds)
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(_PREFIX + name, meaning, buckets, sum_value=histogram.total)
