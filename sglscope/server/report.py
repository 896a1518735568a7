"""Sums up a range of time as a post-mortem: as data, and as Markdown to paste into a ticket."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, tzinfo
from functools import cached_property
from math import inf, isnan, nan
from typing import Any, NamedTuple

from msgspec.structs import replace

from sglscope.common import words
from sglscope.common.times import Span
from sglscope.diagnosis.assessment import assess_range, moments_in
from sglscope.insights.review import LONG_S, DeploymentReview, Review, Terms
from sglscope.insights.rollouts import rollouts_in, verdict_in_words, without_steps
from sglscope.measurement.measurement import Measurement
from sglscope.model.catalog import LOADS, SERVER
from sglscope.model.deployments import Deployment
from sglscope.model.deploys import DEPLOY, deploys_in
from sglscope.model.incidents import Incident, urgency
from sglscope.model.messages import Message, code_of
from sglscope.model.records import CannotTell, Event, Run, Service, TargetInfo
from sglscope.model.runs import STAGE_NAMES, START_STAGES, ErrorCount, stage_seconds
from sglscope.notify.silences import in_zone
from sglscope.server.markdown import markdown_table, markdown_text
from sglscope.server.review import (
    objective_record,
    objectives_table,
    review_markdown,
    review_record,
    table_markdown,
)
from sglscope.server.status import finding_record, verdict_record
from sglscope.storage.history import History

_TITLES = {
    "requests": "Requests",
    "failed": "Failed",
    "prompt_tokens": "Prompt tokens",
    "cached_tokens": "From the cache",
    "output_tokens": "Output tokens",
    "retractions": "Retractions",
    "peak_waiting": "Most waiting on a server",
}
_MOST_ROWS, _MOST_STARTS = 40, 10


class _Start(NamedTuple):
    time: float
    target: str
    is_ready: bool
    stages: dict[str, float]  # Their seconds. Unless it became ready, it stopped in the last one.


class Report:
    """What happened to some servers from `start` to `end`, both included."""

    def __init__(
        self, history: History, start: float, end: float, zone: tzinfo = UTC, terms: Terms | None = None
    ) -> None:
        self._history, self._start, self._end, self._zone = history, start, end, zone
        self._terms = terms = terms or Terms()
        if terms.asks_for_review:
            self._review.check_has_data()
        self._is_reviewed = terms.asks_for_review or end - start >= LONG_S
        self._after_end = end + 1e-6  # Stored times are rounded to microseconds.
        self._targets = history.targets(end)
        self._assessment = assess_range(history, Span(start, end))

    @cached_property
    def _measurement(self) -> Measurement:
        return self._measured([info.name for info in self._history.subjects(self._end)])

    def _measured(self, targets: list[str]) -> Measurement:
        if self._is_reviewed:
            return self._review.measurement(targets)
        return Measurement(self._history, Span(self._start, self._end), targets)

    @cached_property
    def _totals(self) -> dict[str, int | None]:
        return self._measurement.totals._asdict()

    @cached_property
    def _review(self) -> Review:
        return Review(self._history, Span(self._start, self._end), self._terms, self._zone)

    def __repr__(self) -> str:
        return "\n".join(self._markdown())

    def _repr_markdown_(self) -> str:
        return repr(self)

    def as_dict(self) -> dict[str, Any]:
        """What `sglscope report --json` prints."""
        return {
            "from": words.iso(self._start),
            "to": words.iso(self._end),
            "verdict": verdict_record(self._assessment),
            "deployments": [self._deployment_record(*each) for each in self._assessment.deployments],
            "targets": [_target_record(info) for info in self._targets],
            "findings": [
                finding_record(found) | {"until": words.iso(found.until), "ending": found.ending}
                for found in self._assessment.findings
            ],
            "starts": [_start_record(start) for start in self._starts],
            "errors": [_error_record(*each) for each in self._errors],
            "events": [_event_record(event) for event in self._events],
            "service": self._service_record(self._measurement, self._review.deployments),
            "totals": self._totals,
            "objectives": list(map(objective_record, self._review.outcomes)),
            "review": review_record(self._review) if self._is_reviewed else None,
            "cannot_tell": [
                {"rule": r.rule, "target": r.target, "needs": r.needs} for r in self._never_judged
            ],
        }

    def _deployment_record(self, deployment: Deployment, verdict: Service) -> dict[str, Any]:
        measured = self._measurement
        if set(deployment.measured) != {*measured.targets, *measured.routers}:
            measured = self._measured(deployment.measured)
        parts = [part for part in self._review.deployments if part.name == deployment.name]
        return {
            "name": deployment.name,
            "router": next((info.name for info in deployment.routers), None),
            "targets": deployment.server_names,
            "state": verdict.state,
            "service": self._service_record(measured, parts),
            "totals": measured.totals._asdict(),
        }

    def _service_record(self, measured: Measurement, parts: list[DeploymentReview]) -> dict[str, Any]:
        """Only the review knows of the requests that were lost while nothing could count them."""
        availability = self._review.together(parts).availability if parts else nan
        known = {} if isnan(availability) else {"availability": round(availability, 6)}
        return measured.service._asdict() | known

    @cached_property
    def _events(self) -> list[Event]:
        # A log's first lines come up to one step before its first sample.
        start = -inf if self._start <= self._history.start() else self._start
        return [event for event in self._history.events(start, self._after_end) if not event.finding]

    @cached_property
    def _starts(self) -> list[_Start]:
        """An event tells of each start that has ended, and a server's run of one that has not."""
        starts = []
        for event in self._events:
            values = event.message.values if isinstance(event.message, Message) else {}
            if "launched" in values:
                stages: dict[str, float] = {
                    name: float(values[name]) for name in START_STAGES if name in values
                }
                starts.append(_Start(float(values["launched"]), event.target, event.kind == "ready", stages))
        known = {(start.target, start.time) for start in starts}
        for run in self._history.table(Run, at=self._end):
            if run.stage in START_STAGES and run.began and (run.target, min(run.began.values())) not in known:
                stages = stage_seconds(run.began, run.failure.time if run.failure else self._end)
                starts.append(_Start(min(run.began.values()), run.target, False, stages))
        return sorted(starts, key=lambda start: start.time)

    @cached_property
    def _errors(self) -> list[tuple[str, ErrorCount]]:
        """The errors that the servers survived in the range, the most frequent first."""
        is_whole = self._start <= self._history.start()
        runs = () if is_whole else self._history.table(Run, at=self._start)
        before = {(run.target, each.log): each.count for run in runs for each in run.errors}
        errors = [
            (run.target, replace(each, count=each.count - before.get((run.target, each.log), 0)))
            for run in self._history.table(Run, at=self._end)
            for each in run.errors
            if is_whole or each.last >= self._start
        ]
        return sorted((each for each in errors if each[1].count > 0), key=lambda each: -each[1].count)

    @cached_property
    def _serious(self) -> list[Incident]:
        """The causes in the incidents. The worst comes first, and of equally bad ones the longest."""
        causes = (part for each in self._assessment.incidents for part in each.parts if part.worst.is_serious)
        return sorted(causes, key=lambda each: (*urgency(each.worst)[:3], -self._lasted_s(each)))

    @cached_property
    def _services(self) -> list[tuple[float, list[Service]]]:
        moments = moments_in(Span(self._start, self._end))
        return [(at, rows) for at in moments if (rows := self._history.table(Service, at=at))]

    @cached_property
    def _never_judged(self) -> list[CannotTell]:
        """For each server, the rules that could not tell even when the most was known."""
        rows: list[CannotTell] = []
        for info in self._targets:
            times = [
                at for at, all_rows in self._services if any(row.target == info.name for row in all_rows)
            ]
            rows += sorted(
                (self._history.table(CannotTell, info.name, at) for at in times or [self._end]), key=len
            )[0]
        return rows

    def _markdown(self) -> Iterator[str]:
        state, verdict = self._assessment.state, self._assessment.text
        names = [row.target for row in self._assessment.verdicts] or [info.name for info in self._targets]
        named, is_asked = markdown_text(words.some_of(names)), self._terms.asks_for_review
        yield f"# Review of {named}\n" if is_asked else f"# {named}: {state}\n"
        yield f"{Span(self._start, self._end).in_words(self._zone)}\n"
        if is_asked:
            yield from review_markdown(self._review, is_titled=True)
        else:
            yield f"**{markdown_text(verdict)}**\n"
        if impact := [] if is_asked else list(self._impact()):
            yield "## Impact\n"
            yield from impact
        if self._serious:
            yield "## Cause and remedy\n"
            yield from self._causes()
        if self._is_reviewed and not is_asked and not self._has_never_served:
            yield from review_markdown(self._review)
        if self._starts:
            yield "## Starts\n"
            yield from self._start_table()
        if self._errors:
            yield "## Errors that it survived\n"
            yield from self._error_table()
        if rows := self._timeline():
            yield "## Timeline\n"
            yield from markdown_table(("Time", "What", "Lasted"), rows)
        if self._targets:
            yield "## Release and settings\n"
            yield from self._setups()
        if limits := list(self._limits()):
            yield "## What could not be seen\n"
            yield from (f"- {markdown_text(limit)}" for limit in limits)

    def _impact(self) -> Iterator[str]:
        if self._has_never_served:
            return
        troubles = [self._span(each) for each in self._serious if each.worst.is_trouble]
        if troubles and self._end > self._start:
            trouble_s = words.duration(_covered_s(troubles))
            yield f"There was trouble for {trouble_s} of {words.duration(self._end - self._start)}.\n"
        yield from markdown_table(_TITLES.values(), [[words.whole(self._totals[name]) for name in _TITLES]])
        yield from self._service()
        if not self._is_reviewed and (self._terms.objectives or self._history.origin.objectives):
            yield from table_markdown(objectives_table(self._review.outcomes))

    @cached_property
    def _has_never_served(self) -> bool:
        """Then there is no use in figures, or in a list of the rules that lacked them."""
        failed = {found.target for found in self._assessment.findings if found.log and found.is_trouble}
        if not failed or any(info.name not in failed for info in self._targets):
            return False
        is_ready = any(start.is_ready for start in self._starts)
        return not (is_ready or self._totals["requests"] or self._totals["prompt_tokens"])

    def _start_table(self) -> Iterator[str]:
        shown = self._starts[-_MOST_STARTS:]
        names = [name for name in START_STAGES if any(name in start.stages for start in shown)]
        rows = (
            [
                f"{start.target}, {self._clock(start.time)}",
                *(words.duration(start.stages.get(name)) for name in names),
                f"after {words.duration(sum(start.stages.values()))}" if start.is_ready else "no",
            ]
            for start in shown
        )
        titles = (STAGE_NAMES[name][0].upper() + STAGE_NAMES[name][1:] for name in names)
        yield from markdown_table(("Launch", *titles, "Ready"), rows)
        if len(shown) < len(self._starts):
            yield f"{len(self._starts) - len(shown):,} earlier starts are in --json.\n"

    def _error_table(self) -> Iterator[str]:
        rows = (
            [
                words.whole(error.count),
                f"{target}: {_error_in_words(error)}",
                f"{error.log.file}:{error.log.line}",
            ]
            for target, error in self._errors[:_MOST_STARTS]
        )
        yield from markdown_table(("Times", "What", "First at"), rows)

    def _service(self) -> Iterator[str]:
        service = self._measurement.service
        cells = {
            "Answered": words.quantity(service.requests_per_s, "/s"),
            "Output tokens": words.quantity(service.output_tokens_per_s, "tokens/s"),
            "First token, mean": words.duration(service.ttft_mean_s),
            "First token, p99": words.duration(service.ttft_p99_s),
            "Time per token": words.duration(service.tpot_mean_s),
        }
        if service.requests_per_s:
            yield from markdown_table(cells, [list(cells.values())])
            yield from ["These are estimates, from the queues and batches of the server.\n"] * (
                service.basis == "queues"
            )

    def _causes(self) -> Iterator[str]:
        by_rule = defaultdict(list)
        for incident in self._serious:
            by_rule[incident.worst.rule].append(incident)
        for rule, (first, *others) in by_rule.items():
            worst, again = first.worst, f"; {words.counted(len(others), 'more time')}" if others else ""
            where = f", on {words.some_of(first.targets)}" if len(first.targets) > 1 else ""
            when = f"from {self._clock(first.since)}, for {words.duration(self._lasted_s(first))}"
            yield f"### {markdown_text(f'{rule}: {worst.severity}, {when}{where}{again}')}\n"
            yield f"{markdown_text(' '.join(filter(None, [worst.impact, worst.message])))}\n"
            yield f"**Remedy.** {markdown_text(worst.remedy)}\n"

    def _timeline(self) -> list[list[str]]:
        """Past the limit, findings with harm, crashes and notes are the last to be left out."""
        rollouts = rollouts_in(self._history, self._events, self._end)
        deploys = [each for each in deploys_in(self._events) if each.is_notable]
        rows = [
            (
                not each.worst.is_serious,
                each.since,
                f"{each.worst.rule}: {each.summary}",
                self._lasted(each),
            )
            for each in self._assessment.incidents
            if not all(any(one.explains(found) for one in rollouts) for found in each.findings)
        ]
        rows += (
            (
                False,
                each.since,
                f"rollout: {each.summary} {verdict_in_words(each.verdict_among(deploys))}",
                words.duration(round(each.last - each.since))
                + ", and not over at the end" * (not each.is_over),
            )
            for each in rollouts
        )
        rows += dict.fromkeys(
            (
                event.kind not in ("crash", "note"),
                event.time,
                f"{event.target or 'Note'}: {in_zone(event.message, self._zone)}",
                "",
            )
            for event in without_steps(self._events, rollouts)
            if event.kind not in ("retraction", "ready", DEPLOY) and not self._is_in_finding(event)
        )
        rows += (
            (each.outcome != "worse", each.time + 0.001, f"{words.some_of(each.targets)}: {each.message}", "")
            for each in deploys
            if not any(one.has_deploy(each) for one in rollouts)
        )
        shown = sorted(sorted(rows)[:_MOST_ROWS], key=lambda row: row[1])
        more = [["", f"{len(rows) - len(shown):,} more are in --json.", ""]] * (len(rows) > len(shown))
        return [[self._clock(time), what, lasted] for _, time, what, lasted in shown] + more

    def _is_in_finding(self, event: Event) -> bool:
        return code_of(event.message) == "failure" and any(
            found.log
            and found.target == event.target
            and found.since - 1 <= event.time <= (found.until or inf)
            for found in self._assessment.findings
        )

    def _setups(self) -> Iterator[str]:
        names = defaultdict(list)
        for info in self._targets:
            chosen = ", ".join(
                f"{k}={v}" for k, v in info.settings.items() if v is not None and v is not False
            )
            release = f"SGLang {info.version}" if info.version else "An unknown release of SGLang"
            names[f"{release}, serving {info.model or 'an unknown model'}.", chosen].append(info.name)
        for (release, chosen), servers in list(names.items())[:_MOST_ROWS]:
            yield (
                f"**{markdown_text(words.some_of(servers))}.** {markdown_text(release)} "
                f"{markdown_text(chosen) or 'Its settings were not seen.'}\n"
            )

    def _limits(self) -> Iterator[str]:
        history = self._history
        details = [
            info.detail for at, _ in self._services for info in history.targets(at) if _is_remark(info)
        ]
        details += [row.detail for _, rows in self._services for row in rows if row.state == "ok"]
        details += [row.detail for _, row in self._assessment.deployments]
        details += [row.detail for row in self._assessment.services if code_of(row.detail) == "mostly-failed"]
        yield from dict.fromkeys(str(detail) for detail in details if detail)
        if self._has_never_served:
            remarks = (info.detail.then for info in self._targets if isinstance(info.detail, Message))
            yield from dict.fromkeys(str(each) for each in remarks if each and each not in details)
            yield from history.origin.problems
            return
        rules = defaultdict(set)
        for row in self._never_judged:
            rules[row.needs].add(row.rule)
        for needs, ids in rules.items():
            yield f"Cannot tell {words.listed(sorted(ids), 'or')} without {needs}."
        totals = {} if self._terms.asks_for_review else self._totals  # A review says what it lacks.
        if unknown := [_TITLES[name].lower() for name, total in totals.items() if total is None]:
            yield f"Not counted: {words.listed(unknown, 'and')}."
        kept_from = min((history.detail_start(info.name, LOADS) for info in self._targets), default=inf)
        counted_from = min((history.raw_start(info.name, SERVER) for info in self._targets), default=inf)
        if counted_from <= self._start + 120 < kept_from < inf:
            yield f"Before {self._clock(kept_from)}, the longest queue is known only around incidents."
        if self._start + 120 < (first := min(kept_from, counted_from)) < inf:
            yield (
                f"The totals begin at {self._clock(first)}, since only summaries are kept of the time before."
            )
        yield from history.origin.problems

    def _span(self, incident: Incident) -> tuple[float, float]:
        return max(incident.since, self._start), min(incident.until or inf, self._end)

    def _lasted_s(self, incident: Incident) -> float:
        return max(0, round(min(incident.until or inf, self._end) - incident.since))

    def _lasted(self, incident: Incident) -> str:
        is_open = incident.until is None or incident.until > self._end
        return words.duration(self._lasted_s(incident)) + ", and not over at the end" * is_open

    def _clock(self, time: float) -> str:
        return words.clock(time, self._start, self._zone)


def _is_remark(info: TargetInfo) -> bool:
    return info.state == "up" and code_of(info.detail) is not None


def _target_record(info: TargetInfo) -> dict[str, Any]:
    fields = {
        name: getattr(info, name) for name in ("name", "source", "version", "model", "state", "settings")
    }
    return fields | {"url": info.url or None, "detail": info.detail and str(info.detail)}


def _start_record(start: _Start) -> dict[str, Any]:
    stages = [{"name": name, "seconds": seconds} for name, seconds in start.stages.items()]
    return {"target": start.target, "time": words.iso(start.time), "ready": start.is_ready, "stages": stages}


def _error_in_words(error: ErrorCount) -> str:
    if error.limit:
        return f"refused a request of more than {error.limit} tokens"
    return " in ".join(filter(None, [error.raised, error.where])) or "an error line"


def _error_record(target: str, error: ErrorCount) -> dict[str, Any]:
    place = {"where": error.where or None, "log": {"file": error.log.file, "line": error.log.line}}
    return {"target": target, "count": error.count, "raised": error.raised or None} | place


def _event_record(event: Event) -> dict[str, Any]:
    place = {"time": words.iso(event.time), "target": event.target, "dp_ranks": list(event.dp_ranks)}
    return place | {"kind": event.kind, "code": code_of(event.message), "message": str(event.message)}


def _covered_s(spans: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, -inf
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return round(total)
