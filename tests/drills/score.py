"""Scores sglscope against what the clients got, and against nothing else."""

from dataclasses import dataclass
from math import inf

import numpy as np

from sglscope.model.records import Finding, Service
from tests.drills.recording import TARGET

DEADLINE_S = 30
TOLERANCE = 0.02
_SLOW_START, _SLOW_TOKENS = 5, 3  # Times the usual.
_WINDOW_S, _HURT_SHARE, _FEWEST = 5, 0.25, 3
_COUNTS = {"requests": "new_requests", "failures": "new_failures", "tokens": "new_output_tokens"}


@dataclass
class Score:
    name: str
    causes: list[str]
    hurt_share: float  # Of the requests that were sent after the drill was staged.
    delay_s: float | None  # From the start of the harm to the first warning.
    findings: list[Finding]  # Those of a warning or worse that began in the drill, at their first warning.
    states: set[str]
    counts: dict[str, tuple[float, int]]  # What sglscope counted, and what the client did.

    @property
    def misses(self):
        rules = [found.rule for found in self.findings]
        if not self.causes:
            alarms = [*rules, *sorted(self.states & {"degraded", "failing"})]
            return [f"false alarm: {', '.join(alarms)}"] if alarms else []
        if self.delay_s is None:
            return ["not found" if self.hurt_share else "staged no harm"]
        late = [f"found after {self.delay_s:.0f} s"] if self.delay_s > DEADLINE_S else []
        return late + [f"wrong cause: {rule}" for rule in rules if rule not in self.causes]

    @property
    def miscounts(self):
        return [
            f"{name}: {'unknown' if np.isnan(ours) else round(ours)} for {theirs}"
            for name, (ours, theirs) in self.counts.items()
            if not abs(ours - theirs) <= TOLERANCE * theirs
        ]


def scores(recording, history):
    usual = usual_of(recording)
    return [_score(span, recording, history, usual) for span in recording.spans]


def usual_of(recording):
    """The median first-token time and time per token, before the first incident was staged."""
    staged = min((span.staged for span in recording.spans if span.causes), default=inf)
    served = [each for each in recording.requests if each.sent < staged and each.tokens > 1][:100]
    if not served:
        return inf, inf
    return np.median([each.first_token - each.sent for each in served]), np.median(
        list(map(_token_s, served))
    )


def hurt_at(request, usual):
    """When a user would have noticed: at a failure, or once a wait had become several times the usual."""
    first_s, token_s = usual
    times = [request.ended if request.outcome != "ok" else inf]
    if (request.first_token or request.ended) - request.sent > _SLOW_START * first_s:
        times.append(request.sent + _SLOW_START * first_s)
    if request.tokens > 1 and _token_s(request) > _SLOW_TOKENS * token_s:
        times.append(request.first_token + _SLOW_TOKENS * token_s)
    return min(times)


def _score(span, recording, history, usual):
    sent = [each for each in recording.requests if span.start <= each.sent < span.end]
    staged = [each for each in sent if each.sent >= span.staged]
    hurt = np.array([hurt_at(each, usual) for each in staged])
    warned = {}
    for event in history.events(span.start, span.end):
        if event.kind == "finding" and event.finding.severity != "info":
            warned.setdefault(event.finding.identity, event)
    began = _harm_start(np.array([each.sent for each in staged]), hurt)
    first = min((event.time for event in warned.values()), default=None)
    ours = history.series(TARGET, list(_COUNTS.values()), span.start, span.end).values.reshape(3, -1)
    theirs = (len(sent), sum(each.outcome != "ok" for each in sent), sum(each.tokens for each in sent))
    counts = {name: (_total(row, n), n) for name, row, n in zip(_COUNTS, ours, theirs, strict=True)}
    return Score(
        span.name,
        span.causes,
        float(np.isfinite(hurt).mean()) if staged else 0,
        None if first is None or began is None else first - began,
        [event.finding for event in warned.values()],
        {row.state for at in np.arange(span.start, span.end) for row in history.table(Service, at=at)},
        {} if span.name == "start-up" else counts,  # SGLang warms up with a request of its own.
    )


def _harm_start(sent, hurt):
    """The first time at which a quarter of the requests of five seconds, and three or more, had been hurt."""
    for time in np.sort(hurt[np.isfinite(hurt)]):
        hurt_lately = ((hurt > time - _WINDOW_S) & (hurt <= time)).sum()
        if hurt_lately >= max(_FEWEST, _HURT_SHARE * ((sent > time - _WINDOW_S) & (sent <= time)).sum()):
            return float(time)
    return None


def _total(counts, expected):
    return np.nan if expected and np.isnan(counts).all() else float(np.nansum(counts))


def _token_s(request):
    return (request.last_token - request.first_token) / (request.tokens - 1)
