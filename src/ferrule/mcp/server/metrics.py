"""Count calls for `/metrics`. prometheus-client is imported only to format the counts."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from ferrule.core.errors import require_extra
from ferrule.core.result import Result

BUCKET_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)
CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"


class ToolCounts(Struct):
    """ToolCounts are the figures of one tool in one process."""

    outcomes: dict[str, int]
    buckets: list[int]
    """This counts the calls in each interval of `BUCKET_SECONDS`. The last item counts the slower calls."""
    seconds: float = 0


class Counts(Struct):
    """Counts are one process's figures, as plain data that the workers can add up."""

    tools: dict[str, ToolCounts] = {}
    failed_logins: int = 0
    running_requests: int = 0
    legacy_sessions: int = 0
    sources_up: dict[str, bool] = {}

    def add_call(self, tool: str, result: Result, seconds: float) -> None:
        counts = self.tools.get(tool)
        if counts is None:
            outcomes = {"ok": 0, "error": 0, "refused": 0}
            counts = self.tools[tool] = ToolCounts(outcomes, [0] * (len(BUCKET_SECONDS) + 1))
        if result.is_error:
            counts.outcomes["refused" if result.refused else "error"] += 1
        else:
            counts.outcomes["ok"] += 1
        counts.buckets[bisect_left(BUCKET_SECONDS, seconds)] += 1
        counts.seconds += seconds


def exposition(processes: list[Counts]) -> bytes:
    """Return the sum of some processes' figures in Prometheus's text format. Raises `SetupError`."""
    require_extra("metrics", "prometheus_client")
    from prometheus_client import generate_latest

    return generate_latest(_Collector(processes))


class _Collector:
    def __init__(self, processes: list[Counts]) -> None:
        self._processes = processes

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        processes = self._processes
        yield from self._tool_families()
        failed_logins = sum(counts.failed_logins for counts in processes)
        yield CounterMetricFamily("ferrule_failed_logins", "Tokens that were rejected.", failed_logins)
        running = sum(counts.running_requests for counts in processes)
        yield GaugeMetricFamily("ferrule_running_requests", "Requests that have no answer yet.", running)
        sessions = sum(counts.legacy_sessions for counts in processes)
        yield GaugeMetricFamily("ferrule_legacy_sessions", "Open legacy sessions.", sessions)
        sources = GaugeMetricFamily("ferrule_source_up", "0 if a source has failed.", labels=["source"])
        for name in processes[0].sources_up:
            sources.add_metric([name], all(counts.sources_up.get(name, True) for counts in processes))
        yield sources

    def _tool_families(self) -> Iterable[Any]:
        from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

        by_tool = defaultdict(list)
        for process in self._processes:
            for tool, counts in process.tools.items():
                by_tool[tool].append(counts)
        calls = CounterMetricFamily(
            "ferrule_tool_calls", "Calls that have ended.", labels=["tool", "outcome"]
        )
        durations = HistogramMetricFamily(
            "ferrule_tool_call_seconds", "How long calls took.", labels=["tool"]
        )
        for tool, tool_counts in by_tool.items():
            for outcome in tool_counts[0].outcomes:
                calls.add_metric([tool, outcome], sum(counts.outcomes[outcome] for counts in tool_counts))
            buckets = []
            calls_so_far = 0  # Prometheus's buckets are cumulative.
            for index, upper_bound in enumerate([*BUCKET_SECONDS, "+Inf"]):
                calls_so_far += sum(counts.buckets[index] for counts in tool_counts)
                buckets.append((str(upper_bound), calls_so_far))
            durations.add_metric([tool], buckets, sum(counts.seconds for counts in tool_counts))
        return calls, durations
