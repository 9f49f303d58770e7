"""The Prometheus metrics that `/metrics` shows."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from counterpoint.backends.base import Stats

SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 600)
ERROR_STATUSES = (400, 401, 403, 404, 405, 413, 429, 500, 503)
GAUGES = {
    "running": ("running_choices", "Choices being written."),
    "waiting": ("waiting_choices", "Choices in the queue."),
    "kv_bytes": ("kv_cache_bytes", "Cache held by running requests."),
    "prefix_bytes": ("prefix_cache_bytes", "Cache kept for reuse, which gives way to running requests."),
    "kv_limit": ("kv_cache_limit_bytes", "The budget for both."),
}
COUNTERS = {
    "preemptions": ("preemptions", "Times that a request lost its cache for want of memory."),
    "tokens_reused": ("reused_tokens", "Prompt tokens taken from a cache."),
    "tokens_drafted": ("drafted_tokens", "Tokens guessed ahead."),
    "drafts_accepted": ("accepted_draft_tokens", "Guesses that came true."),
}


class Metrics(Collector):
    """Counts of requests, which the service updates, and the engine's `stats`, read at each scrape."""

    def __init__(self, stats: Callable[[], Stats], healthy: Callable[[], bool], default_method: str) -> None:
        self._stats, self._healthy = stats, healthy
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"counterpoint_{name}", help, labels, registry=self.registry)

        def seconds(name: str, help: str) -> Histogram:
            return Histogram(
                f"counterpoint_{name}", help, ["method"], registry=self.registry, buckets=SECONDS
            )

        self.requests = counter(
            "requests", "Requests that reached the engine.", "method", "context", "outcome"
        )
        self.lacked_context = counter("plain_without_context", "Requests run as plain for want of context.")
        self.errors = counter("http_errors", "Error responses.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the main branch's prompts.", "method")
        self.completion_tokens = counter("completion_tokens", "Tokens written.", "method")
        self.first_token = seconds("time_to_first_token_seconds", "From arrival to the first token.")
        self.latency = seconds("request_latency_seconds", "From arrival to the end, for finished requests.")

        # An alert cannot see a series rise unless it was there before, at zero.
        for status in ERROR_STATUSES:
            self.errors.labels(status)
        for method, context in ((default_method, "documents"), ("plain", "none")):
            for outcome in ("finished", "cancelled", "failed"):
                self.requests.labels(method, context, outcome)
            for by_method in (self.prompt_tokens, self.completion_tokens, self.first_token, self.latency):
                by_method.labels(method)

    def collect(self) -> Iterator[Metric]:
        """Yields the engine's figures as they are now."""
        stats = self._stats()
        yield GaugeMetricFamily("counterpoint_engine_up", "Whether the engine runs.", self._healthy())
        for family, table in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for field, (name, help) in table.items():
                yield family(f"counterpoint_{name}", help, getattr(stats, field))
