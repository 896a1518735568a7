"""Works out the review at the top of a long window. It can take seconds, so a page does not wait for it."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import tzinfo
from functools import cache
from math import isnan
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sglscope.common import words
from sglscope.common.times import Span
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.views.view import Session
from sglscope.insights.review import LONG_S, Figures, Outcome, Review
from sglscope.server import review as wording
from sglscope.server.review import Table
from sglscope.storage.history import History

log = logging.getLogger(__name__)

_MOST_SERVERS, _MOST_KEPT, _MOST_INCIDENTS = 256, 8, 3
_WAIT_S, _QUICK_SPAN_S = 0.3, 2 * 86400  # The page waits only for a review that can be ready so soon.
_FRESH_S, _REST_FACTOR = 300, 50  # A live review is made again after this long, or this many times its cost.


class Tile(NamedTuple):
    """One figure of the review."""

    label: str
    value: str
    note: str
    tone: str = ""


class Part(NamedTuple):
    """The tables of one deployment, and what they cannot show."""

    name: str
    tables: list[Table]
    limits: list[str]


class ReviewCard(NamedTuple):
    """A review as the page shows it. Until there is one, it has only a sentence."""

    text: str
    span: Span | None = None
    more: str = ""
    by: str = ""
    unwatched_s: float = 0
    deploy: str = ""  # The verdict on the last one.
    tiles: tuple[Tile, ...] = ()
    tables: tuple[Table, ...] = ()  # These are always in sight.
    parts: tuple[Part, ...] = ()
    cost_s: float = 0


class _Job(NamedTuple):
    end: float
    card: "Future[ReviewCard | None]"
    earlier: ReviewCard | None  # It is shown meanwhile.


_jobs: WeakKeyDictionary[History, dict[object, _Job]] = WeakKeyDictionary()  # All viewers share them.


def review_card(scope: Scope, session: Session) -> ReviewCard | None:
    """None for a short window. `session.awaited` is set while the review is being made."""
    history = scope.history
    if scope.selection.window < LONG_S or scope.selection.rank or scope.selection.baseline:
        return None
    if (span := Span(max(scope.start, history.start()), scope.end)).end - span.start < LONG_S:
        return None
    if len(scope.names) > _MOST_SERVERS:
        return ReviewCard(f"For a review, choose at most {_MOST_SERVERS} servers, or run sglscope report.")
    only = scope.names if scope.selection.only else None
    if session.medium == "snapshot":
        return _card(history, span, scope.zone, only)
    jobs, key = (
        _jobs.setdefault(history, {}),
        (scope.at, scope.selection.window, scope.selection.only, scope.zone),
    )
    job = jobs.get(key)
    shown = job and (job.card.result() if job.card.done() else job.earlier)
    fresh_s = max(_FRESH_S, _REST_FACTOR * shown.cost_s) if shown else _FRESH_S
    if job is None or (job.card.done() and span.end - job.end > fresh_s):
        jobs.pop(key, None)
        job = jobs[key] = _Job(
            span.end, _worker().submit(_card_or_apology, history, span, scope.zone, only), shown
        )
        for old in list(jobs)[:-_MOST_KEPT]:
            jobs.pop(old).card.cancel()
        if session.medium != "server" and not history.origin.live:
            wait([job.card])  # In a notebook, nothing updates the page of a file.
        elif not shown and span.end - span.start <= _QUICK_SPAN_S:
            wait([job.card], _WAIT_S)
    if job.card.done():
        return job.card.result()
    session.awaited = job.card
    return job.earlier or ReviewCard("Adding up this range…")


@cache
def _worker() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "sglscope review")


def _card_or_apology(history: History, span: Span, zone: tzinfo, only: list[str] | None) -> ReviewCard | None:
    try:
        return _card(history, span, zone, only)
    except Exception:
        log.exception("The review failed")
        return ReviewCard("The review could not be made. See the log.")


def _card(history: History, span: Span, zone: tzinfo, only: list[str] | None) -> ReviewCard | None:
    began = time.thread_time()
    review = Review(history, span, zone=zone, only=only)
    if not (deployments := wording.largest_first(review)):
        return None
    first, is_alone = deployments[0], len(deployments) == 1
    ranked = sorted(
        (each for part in deployments for each in part.incidents if each.hurt > 0),
        key=lambda each: -each.hurt,
    )
    tables = [] if is_alone else [wording.deployments_table(review)]
    tables += [wording.incidents_table(review, ranked[:_MOST_INCIDENTS])] * bool(ranked)
    last = max(
        (each for part in deployments for each in part.deploys), key=lambda each: each.time, default=None
    )
    parts = (
        Part(part.name, list(wording.tables(review, part)), list(wording.limits(review, part)))
        for part in deployments[: wording.MOST_IN_FULL]
    )
    return ReviewCard(
        wording.headline(first.name if is_alone else "The fleet", review.total),
        span,
        wording.capacity_sentence(review, first) if is_alone else "",
        review.by,
        span.end - span.start - review.total.watched_s,
        f"{words.some_of(last.targets)}, {words.clock(last.time, span.end, zone)}: {last.message}"
        if last
        else "",
        _tiles(review.total),
        tuple(tables),
        tuple(parts),
        time.thread_time() - began,
    )


def _tiles(total: Figures) -> tuple[Tile, ...]:
    errors = next((each for each in total.objectives if each.goal.subject == "errors"), None)
    tiles = [_share_tile("Availability", total.availability, errors)]
    tiles += (
        _share_tile(wording.goal_in_words(each.goal), each.met_share, each)
        for each in total.objectives
        if each.goal.subject != "errors"
    )
    lost = f", about {words.whole(total.lost)} lost" * (total.lost >= 0.5)
    failed = (
        "failures are not counted" if isnan(total.failed) else f"{words.whole(total.failed)} failed{lost}"
    )
    tokens = f"{words.number(total.prompt_tokens)} in, {words.number(total.cached_tokens)} of them cached"
    has_size = not isnan(total.accelerator_hours)
    return (
        *tiles,
        Tile("Requests", words.number(total.requests), failed),
        Tile("Tokens out", words.number(total.output_tokens), tokens),
        Tile(
            "Accelerator-hours" if has_size else "Replica-hours",
            wording.hours_in_words(total.accelerator_hours if has_size else total.replica_hours),
            f"{words.percent(total.idle_share)} idle",
        ),
    )


def _share_tile(label: str, share: float, outcome: Outcome | None) -> Tile:
    if outcome is None or outcome.is_kept is None:
        return Tile(label, words.fine_percent(share), "not known" if isnan(share) else "of the requests")
    budget = wording.budget_in_words(outcome)
    note = f"{budget} of the budget left" if outcome.is_kept else f"budget {budget}"
    return Tile(label, words.fine_percent(share), note, "doubt" * (not outcome.is_kept))
