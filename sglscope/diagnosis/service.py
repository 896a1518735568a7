"""Judges what one server's users get: whether their requests fail, hang or are slow."""

from collections.abc import Iterator, Sequence
from math import isnan, nan

from sglscope.diagnosis import scrapes
from sglscope.diagnosis.baseline import Baseline
from sglscope.diagnosis.harm import KINDS, Harm, Objective
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.paces import PaceJudge
from sglscope.diagnosis.rule import SharedThresholds
from sglscope.diagnosis.scrapes import FEWEST, RECENT_S, Scrapes
from sglscope.diagnosis.waits import WaitJudge
from sglscope.measurement.recent import last_minute
from sglscope.model.messages import code_of, message
from sglscope.model.records import LOG_SOURCE, METRICS_SOURCE, Service, ServiceState
from sglscope.model.samples import Sample


class ServiceJudge:
    """Follows one server from second to second. Objectives replace the comparison with its own past."""

    def __init__(self, limits: SharedThresholds, objectives: Sequence[Objective]) -> None:
        self._limits, self._objectives = limits, objectives
        self._subjects = {goal.subject for goal in objectives}
        self._model: str | None = None
        self._usual = Baseline()
        self._paces = PaceJudge(limits)
        self.waits = WaitJudge(
            limits, min((goal.limit_s for goal in objectives if goal.subject == "ttft"), default=None)
        )
        self._ignored_before = 0.0
        self._scraped: Sample | None = None
        self._scrapes: Scrapes | None = None
        self._scraped_harms: list[Harm] = []
        self._figures: dict[str, float] = {}
        self._stuck: tuple[float, float] | None = None  # When requests were first missed, and how many.
        self._stuck_on_frozen_rank = False

    @property
    def reports_every_s(self) -> float:
        return self._paces.reports_every_s

    def observe(self, server: Observation) -> None:
        """Tell the rules what users get, what is usual, and how the ranks are doing."""
        if server.info.model != self._model:
            self._model, self._usual = server.info.model, Baseline()
        harms: list[Harm] = []
        if server.answers:
            self._paces.measure(server, self._usual)
            if server.scraped is not self._scraped:
                self._read_scrape(server)
            if self._stuck_on_frozen_rank and not server.has_frozen_rank:
                self._scraped_harms = [harm for harm in self._scraped_harms if harm.kind != "stuck"]
            is_estimate = not self._figures.get("first_tokens", nan) >= 0
            waiting = self.waits.harm(server, self._usual["ttft_mean_s"], is_estimate)
            harms = [*self._scraped_harms, *filter(None, [waiting]), *self._slow_steps(server)]
        server.harms = sorted(harms, key=lambda harm: (not harm.critical, KINDS.index(harm.kind)))
        server.is_badly_harmed = any(harm.critical for harm in harms)
        server.usual, server.paces = self._usual, self._paces.paces
        server.scrapes = self._scrapes
        self._usual.settle(server.now, bool(harms) or not server.is_live)

    def ignore_harm_before(self, now: float, may_recur: bool = False) -> None:
        """What users got until now has its cause in a pause, or in a finding that has ended."""
        self._ignored_before, self._scraped_harms, self._stuck = now, [], None
        if not may_recur:
            self.waits.forget()

    def service(self, server: Observation, state: ServiceState | None) -> Service:
        """`state` is what the findings and the harms say, if they say anything."""
        if not server.answers:
            return Service(server.name, state or "unknown", message("no-figures"))
        figures, detail = self._figures, None
        is_logged = server.info.source == LOG_SOURCE
        if is_logged:
            detail = message("judged-from-log")
        elif not figures:
            is_scraped = (
                server.info.metrics_detail is None or code_of(server.info.metrics_detail) == "not-scraped"
            )
            detail = message(
                "too-early" if is_scraped and not server.info.lacks_metrics else "wait-estimated"
            )
        elif isnan(figures["failed"]):
            detail = message("failures-unseen")
        wait_s = max(server.waits.values(), default=0.0)
        if state is None:
            state = (
                "ok"
                if server.held or figures.get("in_flight", 0) > 0 or figures.get("requests", 0) > 0
                else "idle"
            )
            if server.info.state == "starting":
                state = "starting"
            elif not server.is_live and not server.is_idle_by_design:
                state, detail = "unknown", message("log-quiet" if is_logged else "no-figures")
            elif server.longest_queue and self._is_undecided(server):
                state, detail = (
                    "unknown",
                    message("queue-unjudged" if server.waits_are_known else "wait-unknown"),
                )
            elif detail == message("too-early"):
                state = "unknown"
            elif state == "ok" and not figures.get("requests") and _may_hang_unseen(server):
                state, detail = "unknown", message("no-heartbeat")
        return Service.of(server.name, state, detail, figures | {"wait_s": wait_s})

    def _is_undecided(self, server: Observation) -> bool:
        """Whether a queue is too new to judge because we have only just come, or its wait cannot be known."""
        if not server.waits_are_known:
            return server.longest_queue >= FEWEST
        return server.watched_s < 2 * self._limits.harm_s and server.queued_s >= server.watched_s - 2

    def _read_scrape(self, server: Observation) -> None:
        self._scraped = sample = server.scraped
        self._scraped_harms, self._figures, self._scrapes = [], {}, None
        if sample is None or isnan(sample["scrape_span_s"][0]):
            self._scraped_harms += self._stuck_requests(server)
            return
        self._scrapes = recent = Scrapes(server, sample.time, self._ignored_before)
        self._figures = {
            **last_minute(server.history, server.name, sample.time),
            "in_flight": sample["in_flight_reqs"].item(),
            "ttft_p90_s": sample["ttft_p90"].item(),
        }
        errors = next((goal for goal in self._objectives if goal.subject == "errors"), None)
        latencies = [goal for goal in self._objectives if goal.subject != "errors"]
        is_logged = server.info.source == LOG_SOURCE  # Its latencies are estimates, and swing with the load.
        unusual = () if is_logged else scrapes.unusual_latencies(recent, self._usual, self._limits)
        self._scraped_harms = [
            *scrapes.failures(recent, self._usual, self._limits, errors),
            *self._stuck_requests(server),
            *scrapes.missed_objectives(server, sample.time, self._ignored_before, latencies),
            *(scrapes.estimates_over_objective(recent, latencies) if is_logged else ()),
            *(harm for harm in unusual if {"late-start": "ttft"}.get(harm.kind, "itl") not in self._subjects),
        ]
        if (requests := recent.total("new_requests", RECENT_S)) > 0:
            for name, value in {
                "ttft_mean_s": recent.mean("ttft_mean_s", "new_first_tokens"),
                "itl_mean_s": recent.mean("itl_mean_s", "new_later_tokens"),
                "failed_share": recent.total("new_failures", RECENT_S) / requests,
                "requests_per_s": recent.requests_per_s,
                "prompt_tokens": recent.prompt_tokens,
            }.items():
                self._usual.note(server.now, name, value)

    def _stuck_requests(self, server: Observation) -> Iterator[Harm]:
        """Requests that are open over HTTP, but that no live scheduler has."""
        in_flight = server.scraped["in_flight_reqs"].item() if server.scraped else nan
        ended = self._scrapes.requests_per_s if self._scrapes else nan
        missed = in_flight - server.held
        self._stuck_on_frozen_rank = has_frozen_rank = server.has_frozen_rank
        if not (missed >= FEWEST and missed >= (0.25 if has_frozen_rank else 0.5) * in_flight):
            self._stuck = None
            return
        since, first_missed = self._stuck = self._stuck or (server.now, missed)
        # A stream stays open for a moment after its end, so a busy server always has some unheld.
        is_growing = missed >= 2 * first_missed + 5 * ended
        # The /metrics of a server's first node count all of its open requests, but only that node's ranks.
        is_whole = server.info.source != METRICS_SOURCE
        has_lasted = server.now - since >= RECENT_S and (not ended > 0 or (is_growing and is_whole))
        if has_frozen_rank or has_lasted:
            yield Harm("stuck", since, True, missed, {"stuck_requests": missed})

    def _slow_steps(self, server: Observation) -> Iterator[Harm]:
        """One slow rank among many would hardly move the latency of the whole server."""
        server.slow_ranks = self._paces.slow
        if server.slow_ranks and "itl" not in self._subjects:
            worst = max(server.slow_ranks.values(), key=lambda pace: pace.step_s)
            token_s, usual_s = (
                step_s / max(1, worst.accept_length) for step_s in (worst.step_s, worst.usual_s)
            )
            critical = token_s >= max(0.5, 2 * self._limits.slow_step_factor * usual_s)
            yield Harm(
                "slow-tokens", worst.slow_since, critical, token_s, {"latency_s": token_s, "usual_s": usual_s}
            )


def _may_hang_unseen(server: Observation) -> bool:
    """The gauges of /metrics keep their last value on a hung rank."""
    return server.info.source == METRICS_SOURCE and not server.reports(server.sample["heartbeat_age_s"])
