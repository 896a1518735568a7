"""Finds harm in a server's recent scrapes of /metrics: failures, late first tokens and slow ones."""

from collections.abc import Iterator, Sequence
from math import isnan, nan

import numpy as np

from sglscope.diagnosis.baseline import Baseline
from sglscope.diagnosis.harm import Harm, Kind, Objective
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import SharedThresholds
from sglscope.model.catalog import HISTOGRAM_OF
from sglscope.model.rates import histogram_quantile
from sglscope.model.records import METRICS_SOURCE

WINDOW_S = 60
RECENT_S = 9.5  # It covers the last scrape at the default interval, and several at a shorter one.
FEWEST = 3  # Fewer requests than this prove nothing.
_ENOUGH = 20
_COUNTS = ("new_requests", "new_failures", "new_server_errors", "new_refusals", "new_abandoned")
_NAMES: tuple[str, ...] = (
    *_COUNTS,
    "new_output_tokens",
    "new_first_tokens",
    "new_later_tokens",
    "scrape_span_s",
)
_NAMES += ("ttft_mean_s", "itl_mean_s", "error_status", "prompt_tokens_per_s")
_BY_SUBJECT: dict[str, Kind] = {"ttft": "late-start", "itl": "slow-tokens", "e2e": "late-end"}


class Scrapes:
    """The scrapes of the last minute, newest first, without those of requests from before `after`."""

    def __init__(self, server: Observation, time: float, after: float = 0) -> None:
        # Two scrapes are always read, however seldom a Prometheus makes them.
        apart_s = server.history.origin.interval_s if server.info.source == METRICS_SOURCE else 0
        series = server.recent(_NAMES, server.now - time + max(WINDOW_S - 0.5, 1.5 * apart_s))
        rows = [
            dict(zip(_NAMES, row, strict=True))
            for row in series.values[:, ::-1].reshape(len(_NAMES), -1).T.tolist()
        ]
        ages = (time - series.times[::-1]).tolist()
        self.time = time
        self._rows = [
            (age, row)
            for age, row in zip(ages, rows, strict=True)
            if time - age - row["scrape_span_s"] - max(0, row["ttft_mean_s"]) >= after
        ]

    def total(self, name: str, seconds: float = WINDOW_S, skip_s: float = 0) -> float:
        """The sum over so many seconds, before the last `skip_s`. It is NaN if no scrape has the figure."""
        known = [row[name] for row in self._within(seconds, skip_s) if not isnan(row[name])]
        return sum(known) if known else nan

    def mean(self, name: str, weight: str, seconds: float = RECENT_S, skip_s: float = 0) -> float:
        pairs = [
            (row[name], row[weight]) for row in self._within(seconds, skip_s) if row[name] * row[weight] >= 0
        ]
        total = sum(count for _, count in pairs)
        return sum(value * count for value, count in pairs) / total if total else nan

    @property
    def prompt_tokens(self) -> float:
        """The mean length of the latest prompts."""
        tokens = self.mean("prompt_tokens_per_s", "scrape_span_s") * self.total("scrape_span_s", RECENT_S)
        return tokens / max(1, self.total("new_requests", RECENT_S))

    @property
    def typical_prompt_tokens(self) -> float:
        """The mean length of the latest prompts, over enough of them to stand for those that come next."""
        seconds = self.seconds_for_enough
        tokens_per_s = self.mean("prompt_tokens_per_s", "scrape_span_s", seconds)
        requests = self.total("new_requests", seconds)
        return tokens_per_s * self.total("scrape_span_s", seconds) / requests if requests > 0 else nan

    @property
    def requests_per_s(self) -> float:
        return self.total("new_requests", RECENT_S) / self.total("scrape_span_s", RECENT_S)

    @property
    def seconds_for_enough(self) -> float:
        """The shortest recent time that holds enough requests to judge a share by."""
        spans = (RECENT_S * count for count in range(1, 7))
        return next((span for span in spans if self.total("new_requests", span) >= _ENOUGH), WINDOW_S)

    @property
    def status(self) -> float:
        return next((row["error_status"] for _, row in self._rows if row["error_status"] > 0), nan)

    def _within(self, seconds: float, skip_s: float) -> Iterator[dict[str, float]]:
        return (row for age, row in self._rows if skip_s <= age < skip_s + seconds)


def failures(
    scrapes: Scrapes, usual: Baseline, limits: SharedThresholds, goal: Objective | None
) -> Iterator[Harm]:
    """The server is to blame for errors and refusals. Some clients always leave or send bad requests."""
    if not scrapes.total("new_failures", RECENT_S) > 0:
        return
    seconds = WINDOW_S if goal else scrapes.seconds_for_enough
    requests, failed, errors, refused, abandoned = (scrapes.total(name, seconds) for name in _COUNTS)
    requests, span_s = max(requests, failed), scrapes.total("scrape_span_s", seconds)
    if goal and failed <= goal.share * requests:
        return
    by_server = 0 if goal else limits.failing_share
    by_clients = (
        0
        if goal
        else max(
            limits.abandoned_share,
            min(0.9, limits.slow_factor * usual["failed_share"]) * (usual["failed_share"] > 0),
        )
    )
    bad_requests = failed - errors - refused - abandoned
    causes: tuple[tuple[Kind, float, float], ...] = (
        ("errors", errors + bad_requests, by_server if errors >= bad_requests else by_clients),
        ("refused", refused, by_server),
        ("gave-up", abandoned, by_clients),
    )
    for kind, count, least in causes:
        if count >= FEWEST and (share := count / requests) >= least:
            is_its_status = kind == "errors" or (kind == "refused" and scrapes.status in (408, 429, 503))
            status = scrapes.status if is_its_status else nan
            facts = {"failed": count, "requests": requests, "failed_share": share, "status": status}
            critical = share >= limits.abandoned_share and (least == by_server or share >= 0.5)
            yield Harm(kind, scrapes.time - span_s, critical, share, facts | {"span_s": span_s})


def unusual_latencies(scrapes: Scrapes, usual: Baseline, limits: SharedThresholds) -> Iterator[Harm]:
    """Two scrapes in a row must agree, since one burst can fill one of them."""
    longer_prompts = (
        max(1, scrapes.prompt_tokens / max(1, usual["prompt_tokens"])) if usual["prompt_tokens"] > 0 else 1
    )
    checks: tuple[tuple[Kind, str, str, float, float, float], ...] = (
        (
            "late-start",
            "ttft_mean_s",
            "new_first_tokens",
            limits.slow_factor * longer_prompts,
            limits.first_look_wait_s,
            30,
        ),
        ("slow-tokens", "itl_mean_s", "new_later_tokens", limits.slow_step_factor, limits.least_token_s, 1),
    )
    apart_s = max(RECENT_S, scrapes.total("scrape_span_s", 1) - 1)
    for kind, name, count, factor, least_s, never_usual_s in checks:
        limit_s = max(least_s, factor * usual[name]) if usual[name] > 0 else never_usual_s
        now, before = (scrapes.mean(name, count, RECENT_S, skip_s) for skip_s in (0, apart_s))
        if now >= limit_s and before >= limit_s and scrapes.total(count, apart_s + RECENT_S) >= FEWEST:
            critical = now >= max(2 * limit_s, limits.critical_wait_s if kind == "late-start" else 0.5)
            yield Harm(
                kind, scrapes.time - 2 * apart_s, critical, now, {"latency_s": now, "usual_s": usual[name]}
            )


def missed_objectives(
    server: Observation, time: float, after: float, goals: Sequence[Objective]
) -> Iterator[Harm]:
    """A request counts as late only if its whole bucket is over the limit."""
    for goal in goals:
        series = server.recent(
            (HISTOGRAM_OF[goal.subject],),
            min(WINDOW_S - 0.5 + server.now - time, server.now - after - RECENT_S),
        )
        if not len(series) or not series.keys:
            continue
        bounds, counts = np.array(series.keys), series.values[0]
        exists = ~np.isnan(counts).all(axis=0)
        bounds, counts = bounds[exists], np.nan_to_num(counts[:, exists])
        if not len(bounds):
            continue
        late = counts[:, -1] - counts[:, bounds.searchsorted(goal.limit_s).clip(max=len(bounds) - 1)]
        share = late.sum() / max(1, counts[:, -1].sum())
        if late.sum() >= FEWEST and share > goal.share and late[series.times > time - RECENT_S].any():
            latency_s = histogram_quantile(1 - goal.share, bounds, counts.sum(axis=0))
            facts = {
                "latency_s": latency_s,
                "objective_s": goal.limit_s,
                "percentile": 100 - 100 * goal.share,
            }
            since = float(series.times[late > 0][0]) - RECENT_S
            yield Harm(
                _BY_SUBJECT[goal.subject],
                since,
                share >= 0.5 and latency_s >= 2 * goal.limit_s,
                latency_s,
                facts,
            )


def estimates_over_objective(scrapes: Scrapes, goals: Sequence[Objective]) -> Iterator[Harm]:
    """A log gives only the mean time per token. If that is over the limit, so is any usual percentile."""
    token_s = scrapes.mean("itl_mean_s", "new_later_tokens", 2 * RECENT_S)
    for goal in goals:
        if goal.subject == "itl" and token_s > goal.limit_s:
            facts = {"latency_s": token_s, "objective_s": goal.limit_s}
            yield Harm(
                "slow-tokens", scrapes.time - 2 * RECENT_S, token_s >= 2 * goal.limit_s, token_s, facts
            )
