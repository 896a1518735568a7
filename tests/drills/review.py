"""Scores the review of a recorded session against what its clients got, from each kind of source."""

import re
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from datetime import UTC
from pathlib import Path
from unittest.mock import patch

import numpy as np

from sglscope.common.times import Span
from sglscope.config.settings import Settings
from sglscope.diagnosis.harm import Objective
from sglscope.insights.review import Review, Terms
from sglscope.model.catalog import SERVER
from sglscope.server import exporter
from sglscope.sources.files import open_history
from sglscope.sources.prometheus import open_prometheus
from sglscope.storage.detail import Detail
from sglscope.storage.memory import Store
from sglscope.storage.prometheus.schema import exported
from sglscope.storage.recording.recorder import Recorder
from sglscope.watching.collector import Collector
from sglscope.watching.past_logs import open_logs
from tests.drills.recording import TARGET
from tests.support.prometheus import prometheus

SLO = {"errors": "1%", "ttft_p90": "400ms", "ttft_p99": "2s", "itl_p90": "100ms", "e2e_p90": "4s"}
TERMS = Terms(objectives=tuple(Objective.parse(*each) for each in SLO.items()))
MOST_POINTS, MOST_PERCENT = 2, 2
_SCRAPE_S = 10
_OF_SCRAPES = [series.name for series in exported(SERVER).values()]


def of_clients(requests):
    """Shares by the names of their objectives, and token totals. Each token gets its request's mean time."""
    answered = [each for each in requests if each.outcome == "ok"]
    begun = [each for each in requests if each.first_token]
    streams = [each for each in begun if each.tokens > 1]
    latencies = {
        "ttft": [(each.first_token - each.sent, 1) for each in begun],
        "e2e": [(each.ended - each.sent, 1) for each in answered],
        "itl": [
            ((each.last_token - each.first_token) / (each.tokens - 1), each.tokens - 1) for each in streams
        ],
    }
    shares = {"errors": len(answered) / len(requests)}
    for name, (subject, _, limit_s) in list(zip(SLO, TERMS.objectives, strict=True))[1:]:
        seconds, weights = np.array(latencies[subject]).T
        shares[name] = np.average(seconds <= limit_s, weights=weights)
    tokens = {"output_tokens": sum(each.tokens for each in requests)}
    if all(each.prompt_tokens for each in requests):
        tokens["prompt_tokens"] = sum(each.prompt_tokens for each in answered)
    return shares, tokens


def errors(history, requests):
    """How far the review is off: in points for each share, and in percent for each total of tokens."""
    total = Review(history, Span(history.start(), history.now()), TERMS).total
    shares, tokens = of_clients(requests)
    points = {each.goal.name: 100 * (each.met_share - shares[each.goal.name]) for each in total.objectives}
    return points | {name: 100 * (getattr(total, name) / count - 1) for name, count in tokens.items()}


def misses(off):
    return {
        name: round(error, 1)
        for name, error in off.items()
        if not abs(error) <= (MOST_PERCENT if name.endswith("tokens") else MOST_POINTS)
    }


@contextmanager
def recorded(store):
    with tempfile.TemporaryDirectory() as folder:
        Recorder(store, Path(folder), 1 << 30, 1e9).close()
        yield open_history(folder)


@contextmanager
def thinned(store):
    """A drill is all incidents, which keep their samples. Here they do not, as in a quiet time."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Detail, "holds", lambda _, times, __=None: np.zeros(len(times), bool)),
        patch("sglscope.storage.recording.writer._THINNING_S", float("inf")),
    ):
        Recorder(store, Path(folder), 1 << 30, 1e9).close()
        Recorder(Store(clock=lambda: store.now() + 7200), Path(folder), 1 << 30, 1e9, 900).close()
        recording = open_history(folder)
        assert recording.thinned_before > store.now() - 60
        yield recording


@contextmanager
def logged(recording):
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "a.log")).write_text(recording.log, encoding="utf-8")
        yield open_logs([str(log)], Settings(log_zone=UTC))


@contextmanager
def in_prometheus(recording):
    """A real Prometheus that holds the server's own scrapes, and a failed one for each that it missed."""
    pages, due = [], 0
    for at, kind, body in sorted(recording.replies, key=lambda reply: reply[0]):
        if kind == "metrics" or (kind in ("loads", "timeout") and body is None and at >= due):
            pages.append((at, f"up{{}} {int(bool(body))}\n{body or ''}"))
            due = at + _SCRAPE_S
    with _loaded(pages, 'instance="a",job="sglang",') as history:
        yield history


@contextmanager
def through_collector(recording):
    """A real Prometheus that holds scrapes of a collector that watched the server."""
    pages, evaluate = [], Collector.evaluate

    def evaluate_and_scrape(collector, now):
        evaluate(collector, now)
        if not pages or now >= pages[-1][0] + _SCRAPE_S - 0.5:
            pages.append((now, exporter.render(collector.store).decode()))

    with patch.object(Collector, "evaluate", evaluate_and_scrape):
        store = recording.play()
    if (last := store.latest(TARGET, SERVER)) and last.time > pages[-1][0]:
        pages.append((pages[-1][0] + _SCRAPE_S, exporter.render(store).decode()))
    with _loaded(pages, "") as history:
        yield history


@contextmanager
def _loaded(pages, labels):
    """A backfill cannot mark a series as stale, as a scrape does, so NaN stands for that."""
    series, before = defaultdict(list), {}
    for at, page in pages:
        lines = re.findall(r"(?m)^([\w:]+)(?:\{(.*)\})? (\S+)$", page)
        values = {f"{name}{{{(labels + own).rstrip(',')}}}": value for name, own, value in lines}
        stale = {key: "NaN" for key in before if key.startswith(("sglang", *_OF_SCRAPES))}
        for key, value in (stale | values).items():
            series[key].append(f"{key} {value} {at:.3f}\n")
        before = values
    end = pages[-1][0] + _SCRAPE_S
    past = "".join(line for key in sorted(series) for line in series[key]) + "# EOF\n"
    with (
        prometheus(past=past) as url,
        patch("sglscope.storage.prometheus.follower.Follower.now", lambda _: end),
        open_prometheus(url, start=pages[0][0] - 1, end=end) as history,
    ):
        yield history
