"""Puts a review into words, tables, Markdown and JSON. The report and the page show the same tables."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from math import isfinite, isnan
from typing import Any, NamedTuple

from sglscope.common import words
from sglscope.insights.hours import Goal
from sglscope.insights.requests import Totals
from sglscope.insights.review import DeploymentReview, Figures, Outcome, RankedIncident, Review
from sglscope.model.deploys import IN_WORDS, Deploy
from sglscope.model.pairs import answering
from sglscope.server.markdown import markdown_table, markdown_text

MOST_IN_FULL = 8  # Deployments.
_MOST_PERIODS, _MOST_INCIDENTS, _MOST_CLIENTS, _MOST_DEPLOYS, _MOST_DEPLOYMENTS = 200, 10, 10, 20, 100
_SUBJECTS = {"ttft": "First token", "itl": "Each token", "e2e": "Whole answer"}
_COUNTS = ("requests", "failed", "lost", "prompt_tokens", "cached_tokens", "output_tokens", "replicas_needed")
_CLIENT_COUNTS = ("requests", "failed", "unfinished", "prompt_tokens", "cached_tokens", "output_tokens")
_WIDE_BUCKET = 0.01


class Table(NamedTuple):
    """Some rows, all as text. The columns at the places `prose` hold words, and the others figures."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    prose: Sequence[int] = (0,)
    foot: str = ""


def review_record(review: Review) -> dict[str, Any]:
    """The `review` of `sglscope report --json`."""
    deployments = [
        {
            "name": part.name,
            "servers": part.servers,
            "basis": part.basis,
            "total": figures_record(part.total),
            "busiest_hour": words.iso(float(review.edges[part.busiest_hour])),
            "replicas_in_busiest_hour": _known(part.replicas_then),
            "periods": list(map(figures_record, part.periods)),
            "incidents": list(map(_incident_record, part.incidents)),
            "deploys": list(map(_deploy_record, part.deploys)),
            "clients": [client_record(*each) for each in part.clients()[0].items()],
            "limits": list(limits(review, part)),
        }
        for part in review.deployments
    ]
    total = figures_record(review.total) if deployments else None
    return {"by": review.by, "gpu_price": review.terms.price, "total": total, "deployments": deployments}


def figures_record(figures: Figures) -> dict[str, Any]:
    start, end = figures.span
    fields = {name: value for name, value in figures._asdict().items() if name not in ("span", "objectives")}
    numbers = {
        name: round(value) if name in _COUNTS and isfinite(value) else _known(value)
        for name, value in fields.items()
    }
    return {
        "from": words.iso(start),
        "to": words.iso(end),
        "unwatched_s": round(max(0, end - start - figures.watched_s), 3),
        **numbers,
        "objectives": list(map(objective_record, figures.objectives)),
    }


def objective_record(outcome: Outcome) -> dict[str, Any]:
    return {
        "name": outcome.goal.name,
        "limit_s": outcome.goal.limit_s or None,
        "target_share": round(1 - outcome.goal.share, 6),
        "met_share": _known(outcome.met_share),
        "budget_left": _known(outcome.budget_left),
        "estimated": outcome.is_estimate,
    }


def client_record(name: str, totals: Totals) -> dict[str, Any]:
    return {"client": name or None} | {count: getattr(totals, count) for count in _CLIENT_COUNTS}


def _incident_record(ranked: RankedIncident) -> dict[str, Any]:
    worst = ranked.incident.worst
    return {
        "incident": worst.incident,
        "rule": worst.rule,
        "severity": worst.severity,
        "targets": ranked.incident.targets,
        "from": words.iso(ranked.span.start),
        "to": words.iso(ranked.span.end),
        "hurt_requests": None if isnan(ranked.hurt) else round(ranked.hurt),
        "failed_requests": None if isnan(ranked.failed) else round(ranked.failed),
        "text": ranked.incident.summary,
    }


def _deploy_record(deploy: Deploy) -> dict[str, Any]:
    place = {"time": words.iso(deploy.time), "targets": deploy.targets}
    return place | {"verdict": deploy.outcome, "changes": deploy.changes or None, "text": str(deploy.message)}


def _known(value: float) -> float | None:
    return round(float(value), 6) if isfinite(value) else None


def review_markdown(review: Review, is_titled: bool = False) -> Iterator[str]:
    """`is_titled` says that it stands right under a title of its own."""
    has_several = len(review.deployments) > 1
    if has_several:
        yield from ["## Review\n"] * (not is_titled)
        yield f"**{markdown_text(headline('The fleet', review.total))}**\n"
        yield from table_markdown(deployments_table(review))
    for part in largest_first(review)[:MOST_IN_FULL]:
        is_section = has_several or not is_titled
        yield from [f"## Review of {markdown_text(part.name)}\n"] * is_section
        yield (
            f"**{markdown_text(headline(part.name, part.total))}** {capacity_sentence(review, part)}".strip()
            + "\n"
        )
        for table in tables(review, part):
            yield f"{'###' if is_section else '##'} {table.title}\n"
            yield from table_markdown(table)
        if said := list(limits(review, part)):
            yield from (*(f"- {markdown_text(each)}" for each in said), "")
    if foot := _left_out(review.deployments, MOST_IN_FULL):
        yield f"Of the deployments, {foot}\n"


def table_markdown(table: Table) -> Iterator[str]:
    yield from markdown_table(table.columns, table.rows)
    yield from [f"{table.foot}\n"] * bool(table.foot)


def largest_first(review: Review) -> list[DeploymentReview]:
    return sorted(review.deployments, key=lambda part: -part.total.requests if part.total.requests > 0 else 0)


def headline(name: str, figures: Figures) -> str:
    if isnan(figures.availability):
        said = (
            f"{name} had no requests."
            if figures.requests == 0
            else f"The availability of {name} is not known."
        )
    else:
        about = "about " * (figures.lost >= 0.5)
        requests = words.counted(figures.requests + figures.lost, "request")
        said = f"{name} answered {about}{words.fine_percent(figures.availability)} of {requests}."
    if broken := [each.goal.name for each in figures.objectives if each.is_kept is False]:
        return f"{said} It missed the {_objectives(broken)}."
    if kept := [each.goal.name for each in figures.objectives if each.is_kept]:
        return f"{said} It met the {_objectives(kept)}."
    return said


def _objectives(names: list[str]) -> str:
    return f"objective{'s' * (len(names) > 1)} for {words.listed(names, 'and')}"


def capacity_sentence(review: Review, part: DeploymentReview) -> str:
    total = part.total
    if not total.peak_requests_per_s > 0:
        return ""
    hour = _label(review, float(review.edges[part.busiest_hour]), "hour")
    said = f"The busiest hour, from {hour}, had {words.number(total.peak_requests_per_s)} requests a second"
    said += f" on {words.counted(part.replicas_then, 'replica')}."
    if isnan(total.replicas_needed):
        return said
    is_bound = bool(part.capacity.needs)
    within = " to meet the objectives" * any(goal.subject != "errors" for goal in review.goals)
    return f"{said} It needed {'at most ' * is_bound}{words.whole(total.replicas_needed)}{within}."


def goal_in_words(goal: Goal) -> str:
    if goal.subject == "errors":
        return "Answered"
    return f"{_SUBJECTS[goal.subject]} within {words.duration(goal.limit_s)}"


def budget_in_words(outcome: Outcome) -> str:
    if outcome.is_kept is not False:
        return words.percent(outcome.budget_left)
    if not outcome.goal.share:
        return "overspent"
    times = 1 - outcome.budget_left
    return (
        f"overspent by {words.percent(max(times - 1, 0.01))}"
        if times < 2
        else f"overspent {words.number(times)}×"
    )


def hours_in_words(hours: float) -> str:
    return words.whole(hours) if hours >= 100 else words.number(hours)


def money(amount: float) -> str:
    """It has no currency, since the price had none."""
    return words.UNKNOWN if isnan(amount) else f"{amount:,.2f}" if amount >= 0.1 else f"{amount:.2g}"


def deployments_table(review: Review) -> Table:
    parts = largest_first(review)
    named = [*((part.name, part.total) for part in parts[:_MOST_DEPLOYMENTS]), ("All", review.total)]
    columns = {
        name: show for name, show in _service_columns(review).items() if name not in ("Failed", "Lost")
    }
    columns |= {
        name: show for name, show in _usage_columns(review).items() if name not in ("Tokens in", "Cached")
    }
    return _figure_table("Deployments", "Deployment", named, columns, _left_out(parts, _MOST_DEPLOYMENTS))


def objectives_table(outcomes: Sequence[Outcome]) -> Table:
    rows = [
        (
            f"{each.goal.name}: {goal_in_words(each.goal).lower()}",
            words.fine_percent(1 - each.goal.share),
            "about " * each.is_estimate + words.fine_percent(each.met_share),
            budget_in_words(each),
        )
        for each in outcomes
    ]
    return Table("Objectives", ("Objective", "Target", "Met", "Error budget left"), rows)


def tables(review: Review, part: DeploymentReview) -> Iterator[Table]:
    if part.total.objectives:
        yield objectives_table(part.total.objectives)
    shown = part.periods[-_MOST_PERIODS:]
    named = [(_label(review, each.span.start, review.by), each) for each in shown]
    named += [("All", part.total)] * (len(part.periods) > 1)
    first, foot = review.by.capitalize(), _left_out(part.periods, _MOST_PERIODS)
    yield _figure_table(f"Service by {review.by}", first, named, _service_columns(review), foot)
    yield _figure_table(f"Tokens and accelerators by {review.by}", first, named, _usage_columns(review), foot)
    if part.incidents:
        yield incidents_table(review, part.incidents)
    if deploys := part.deploys[-_MOST_DEPLOYS:]:
        rows = [
            (
                _clock(review, each.time),
                words.some_of(each.targets),
                IN_WORDS[each.outcome],
                str(each.message.then),
            )
            for each in deploys
        ]
        foot = _left_out(part.deploys, _MOST_DEPLOYS)
        yield Table("Deploys", ("Time", "Servers", "Verdict", "Evidence"), rows, range(4), foot)
    clients, count = part.clients()
    if clients:
        yield _clients_table(clients, count)


def incidents_table(
    review: Review, incidents: Sequence[RankedIncident], most: int = _MOST_INCIDENTS
) -> Table:
    rows = [
        (
            _clock(review, each.span.start),
            f"{each.incident.worst.rule}: {each.incident.summary}",
            words.duration(round(each.span.end - each.span.start)),
            words.whole(each.hurt),
            words.whole(each.failed),
        )
        for each in incidents[:most]
    ]
    columns = ("From", "Incident", "Lasted", "Requests hurt", "Of those, failed")
    return Table(
        "Incidents, by the requests that they hurt", columns, rows, (0, 1), _left_out(incidents, most)
    )


def _clients_table(clients: dict[str, Totals], count: int) -> Table:
    rows = [
        (
            name or "(not named)",
            words.whole(totals.requests),
            words.whole(totals.failed + totals.unfinished),
            *map(words.number, (totals.prompt_tokens, totals.cached_tokens, totals.output_tokens)),
        )
        for name, totals in list(clients.items())[:_MOST_CLIENTS]
    ]
    foot = f"These are the largest of {count:,} clients." * (count > len(rows))
    return Table(
        "Clients", ("Client", "Requests", "Failed", "Tokens in", "Cached", "Tokens out"), rows, foot=foot
    )


_Columns = dict[str, Callable[[Figures], str]]


def _service_columns(review: Review) -> _Columns:
    def met(place: int) -> Callable[[Figures], str]:
        return lambda each: words.fine_percent(each.objectives[place].met_share)

    has_losses = review.total.lost >= 0.5
    return {
        "Watched": _watched,
        "Availability": lambda each: words.fine_percent(each.availability),
        **{goal.name: met(place) for place, goal in enumerate(review.goals) if goal.subject != "errors"},
        "Requests": lambda each: words.whole(each.requests),
        "Failed": lambda each: words.whole(each.failed),
        **({"Lost": lambda each: words.whole(each.lost)} if has_losses else {}),
    }


def _usage_columns(review: Review) -> _Columns:
    columns: _Columns = {
        "Tokens in": lambda each: words.number(each.prompt_tokens),
        "Cached": lambda each: words.number(each.cached_tokens),
        "Tokens out": lambda each: words.number(each.output_tokens),
    }
    if any(part.total.accelerator_hours >= 0 for part in review.deployments):
        columns["Accelerator-hours"] = lambda each: hours_in_words(each.accelerator_hours)
    else:
        columns["Replica-hours"] = lambda each: hours_in_words(each.replica_hours)
    columns["Idle"] = lambda each: words.percent(each.idle_share)
    columns["Replicas needed"] = lambda each: words.whole(each.replicas_needed)
    if review.terms.price is not None:
        columns["Cost"] = lambda each: money(each.cost)
        columns["Per 1M tokens"] = lambda each: money(each.cost_per_million_tokens)
        columns["Per 1M out"] = lambda each: money(each.cost_per_million_output_tokens)
    return columns


def _figure_table(
    title: str, first: str, named: Sequence[tuple[str, Figures]], columns: _Columns, foot: str
) -> Table:
    rows = [
        (
            name,
            *(
                show(each) if each.watched_s or title == "Watched" else words.UNKNOWN
                for title, show in columns.items()
            ),
        )
        for name, each in named
    ]
    return Table(title, (first, *columns), rows, foot=foot)


def _watched(figures: Figures) -> str:
    share = figures.watched_s / (figures.span.end - figures.span.start)
    return "no" if not share else "all" if share > 0.9995 else words.percent(min(max(share, 0.01), 0.99))


def limits(review: Review, part: DeploymentReview) -> Iterator[str]:
    """What is estimated, and what could not be seen."""
    total, hours = part.total, part.hours
    if (unwatched_s := total.span.end - total.span.start - total.watched_s) >= 60:
        yield f"It was not watched for {words.duration(unwatched_s)}. That time counts neither way."
    if total.down_s >= 1 or total.lost >= 0.5:
        down = f"No replica was up for {words.duration(round(total.down_s))}. " * (total.down_s >= 1)
        lost = f"Nothing could count about {words.counted(total.lost, 'request')} to a server that was down. "
        how = "That is an estimate from the traffic just before, and it counts against availability."
        yield (down + (lost + how) * (total.lost >= 0.5)).strip()
    if part.basis != "router" and (hours.deployment.routers or len(answering(hours.deployment.present)) > 1):
        yield "No router's counts were seen for some or all of the time, so its refusals are missing."
    if hours.deployment.routers and any(goal.subject in ("ttft", "e2e") for goal in review.goals):
        yield "Latencies are measured at the servers, and leave out any wait in the router's queue."
    if isnan(total.failed):
        yield "Failures were not counted. That takes --enable-metrics, or a log with access lines."
    if part.has_expired:
        yield "Older counts are estimates from each minute, without cached tokens. --record keeps them exact."
    if not review.goals:
        yield "No objective is set. Give some, as in --slo ttft_p90=2s,errors=1%, to see their error budgets."
    yield from filter(None, map(_doubt, total.objectives))
    if hours.unsized:
        yield (
            f"The settings of {words.some_of(sorted(hours.unsized))} were not seen, so accelerators and "
            "cost are unknown. --gpus gives the number of accelerators of such a server."
        )
    if total.peak_requests_per_s > 0 and part.capacity.needs:
        yield f"A prediction of the replicas that are needed takes {part.capacity.needs}."


def _doubt(outcome: Outcome) -> str | None:
    name = outcome.goal.name
    if outcome.goal.subject == "errors":
        return None
    if isnan(outcome.met_share):
        return f"No latency was seen for {name}."
    if outcome.is_estimate:
        return f"The share that met {name} is an estimate, for want of histograms or request records."
    if outcome.most - outcome.least > _WIDE_BUCKET:
        return (
            f"The limit of {name} lies inside a bucket of SGLang's histogram. The share that met it is "
            f"interpolated, and lies between {words.fine_percent(outcome.least)} and "
            f"{words.fine_percent(outcome.most)}."
        )
    return None


def _left_out(rows: Sequence[object], most: int) -> str:
    return f"{len(rows) - most:,} more are in the JSON of sglscope report." * (len(rows) > most)


def _label(review: Review, time: float, period: str) -> str:
    return datetime.fromtimestamp(time, review.zone).strftime("%a %Y-%m-%d" + " %H:%M" * (period == "hour"))


def _clock(review: Review, time: float) -> str:
    return words.clock(time, None, review.zone)
