"""Prometheus metrics: this gateway's own requests, and the cluster as the supervisor sees it."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from vlplat.backends.stages import Stage
from vlplat.cluster.supervisor.connection import SupervisorConnection
from vlplat.cluster.supervisor.service import Supervisor
from vlplat.gateway.routing.router import Router
from vlplat.protocol.chat import Delta, Event, Failed, Finished
from vlplat.protocol.errors import VlplatError

_FIRST_TOKEN = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
_NEXT_TOKEN = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 5)
_DURATIONS = (0.001, 0.005, *_FIRST_TOKEN, 300, 600)
_REPLICA_GAUGES = {  # by the statistic that each shows
    "open": ("requests", "Requests that it is preparing, queueing or running"),
    "waiting": ("waiting_requests", "Requests that wait for the encoder or for KV blocks"),
    "kv_blocks_used": ("kv_blocks_used", "KV blocks that running requests hold"),
    "kv_blocks": ("kv_blocks", "KV blocks in its pool"),
    "resident_bytes": ("memory_bytes", "Host memory that it and its helpers hold"),
    "planned_bytes": ("planned_memory_bytes", "Host memory in its plan"),
}
_REPLICA_COUNTERS = {
    "preemptions": ("preemptions", "Requests that gave way, and were computed again"),
    "draft_tokens": ("draft_tokens", "Tokens that were run as drafts"),
    "accepted_draft_tokens": ("accepted_draft_tokens", "Those of them that the model agreed with"),
    "images_encoded": ("images_encoded", "Images that were in no cache"),
}


class Metrics:
    def __init__(self, supervisor: SupervisorConnection, router: Router) -> None:
        self._supervisor, self._router, self._registry = supervisor, router, CollectorRegistry()
        ProcessCollector(registry=self._registry)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, ["model", *labels], "vlplat", registry=self._registry)

        def histogram(name: str, about: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(
                name, about, ["model", *labels], "vlplat", buckets=buckets, registry=self._registry
            )

        self.first_token = histogram("first_token_seconds", "From a request to its first text", _FIRST_TOKEN)
        self.next_token = histogram("token_seconds", "From one token to the next", _NEXT_TOKEN)
        self._whole = histogram("request_seconds", "From a request's headers to its reply's end", _DURATIONS)
        self._stages = histogram("request_stage_seconds", "That time, by stage", _DURATIONS, "stage")
        self.requests = counter("requests", "Requests, by how they ended", "outcome")
        self.failures = counter("server_errors", "Those that ended in an error with a status of 500 or more")
        self.tokens = counter(
            "tokens", "Tokens: prompt, image, cached (of the prompt's) and completion", "kind"
        )
        self.resumes = counter("lost_replicas", "Times that a request lost its replica")
        self.answers = Counter("vlplat_answers", "Answers begun, by any model", registry=self._registry)
        self._named: set[str] = set()
        router.table.on_change.append(self._forget_terminated)

    def label(self, model: str) -> str:
        """Any name can be asked for, so only a launched model's becomes a label."""
        names = self._router.table.names_for(model)
        self._named.add(label := names[0] if len(names) == 1 else "")
        return label

    def observe_stages(self, label: str, seconds: Mapping[Stage, float]) -> None:
        self._whole.labels(label).observe(sum(seconds.values()))
        for stage, own in seconds.items():
            self._stages.labels(label, stage).observe(own)

    async def render(self, models: Collection[str] | None = None) -> bytes:
        """With `models`, no other is named."""
        families = list(self._gateway_gauges())
        reachable = False
        with suppress(VlplatError):  # the gauge says so
            families += _cluster_families(*await self._supervisor.call(Supervisor.stats, seconds=2))
            reachable = True
        families.append(GaugeMetricFamily("vlplat_supervisor_up", "Whether it answered", reachable))
        families = [*self._registry.collect(), *families]
        if models is not None:
            shown = {None, "", *models}
            for family in families:
                family.samples = [own for own in family.samples if own.labels.get("model") in shown]
        return generate_latest(SimpleNamespace(collect=lambda: families))

    def _gateway_gauges(self) -> Iterator[Metric]:
        queue = GaugeMetricFamily("vlplat_open_requests", "Requests at this gateway", labels=["model"])
        ready = GaugeMetricFamily("vlplat_ready_replicas", "Replicas that take requests", labels=["model"])
        about = "Replicas asked for; 0 while the model is idle, or has never been ready"
        wanted = GaugeMetricFamily("vlplat_wanted_replicas", about, labels=["model"])
        for name, route in self._router.table.routes.items():
            queue.add_metric([name], sum(self._router.open.get(name, {}).values()))
            should_run = route.info.was_ready and route.info.status not in ("IDLE", "TERMINATING")
            wanted.add_metric([name], route.info.replicas if should_run else 0)
            ready.add_metric([name], len(route.replicas))
        yield from (queue, ready, wanted)

    def _forget_terminated(self) -> None:
        for name in self._named - self._router.table.routes.keys() - self._router.open.keys() - {""}:
            self._named.remove(name)
            histograms = self.first_token, self.next_token, self._whole, self._stages
            for metric in (*histograms, self.requests, self.failures, self.tokens, self.resumes):
                metric.remove_by_labels({"model": name})


class RequestMetrics:
    def __init__(self, metrics: Metrics, model: str, started: float) -> None:
        self._metrics, self._model = metrics, metrics.label(model)
        self._last, self._has_begun = started, False
        self._next_token = metrics.next_token.labels(self._model)
        self.outcome, self._is_server_error = "abandoned", False

    def observe(self, event: Event) -> None:
        now = time.monotonic()
        if not self._has_begun and isinstance(event, Delta | Finished):
            self._metrics.first_token.labels(self._model).observe(now - self._last)
            self._metrics.answers.inc()
        elif isinstance(event, Delta):
            for _ in event.generated:
                self._next_token.observe((now - self._last) / len(event.generated))
        self._last, self._has_begun = now, True
        if isinstance(event, Finished):
            self.outcome = event.reason
            for kind in ("prompt", "image", "cached", "completion"):
                self._metrics.tokens.labels(self._model, kind).inc(getattr(event, f"{kind}_tokens"))
        elif isinstance(event, Failed):
            self.fail(event.error)

    def fail(self, error: VlplatError) -> None:
        self.outcome, self._is_server_error = error.code, error.status >= 500

    def close(self, deaths: int) -> None:
        self._metrics.requests.labels(self._model, self.outcome).inc()
        self._metrics.failures.labels(self._model).inc(self._is_server_error)
        self._metrics.resumes.labels(self._model).inc(deaths)


def _cluster_families(
    workers: int, restarts: dict[str, int], replicas: list[tuple[str, str, str, dict[str, int]]]
) -> Iterator[Metric]:
    yield GaugeMetricFamily("vlplat_workers", "Workers that have joined", workers)
    restarted = CounterMetricFamily("vlplat_restarts", "Replicas that died or were lost", labels=["model"])
    for model, count in restarts.items():
        restarted.add_metric([model], count)
    yield restarted
    for kind, table in ((GaugeMetricFamily, _REPLICA_GAUGES), (CounterMetricFamily, _REPLICA_COUNTERS)):
        for stat, (name, about) in table.items():
            family = kind(f"vlplat_replica_{name}", about, labels=["model", "replica", "worker"])
            for *labels, stats in (replica for replica in replicas if stat in replica[-1]):
                family.add_metric(labels, stats[stat])
            yield family
