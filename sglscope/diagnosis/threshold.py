"""Defines the rule that needs no code: some series is above or below a limit for some time."""

import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from math import inf, isfinite, nextafter
from numbers import Real
from typing import Any, cast, get_args

import numpy as np
from msgspec import defstruct

from sglscope.common import words
from sglscope.common.errors import InputError
from sglscope.diagnosis.observation import Needs, Observation
from sglscope.diagnosis.rule import Firing, Rule, Verdict
from sglscope.model.catalog import SERVER
from sglscope.model.families import VALUE, Query
from sglscope.model.records import Category, Finding, Severity
from sglscope.storage.history import validity_s
from sglscope.storage.names import kind_of, unit_of
from sglscope.storage.queries import QUANTILES, answer


class Threshold(Rule, frozen=True):
    """Some line of a series has been past a limit for `lasting_s`."""

    needs = "nothing"
    query: Query = Query("")
    limit: float = 0
    is_upper: bool = True
    lasting_s: float = 0
    quantile: str = "p90"
    severity: Severity = "warning"
    remedy: str = ""

    def detect(self, server: Observation) -> Verdict:
        history, now = server.history, server.now
        family = kind_of(history, self.query.series).family
        valid_s = validity_s(history, history.catalog.group_of.get(family.name, SERVER))
        start, end = now - self.lasting_s - valid_s, nextafter(now, inf)
        found = answer(history, self.query, [server.name], start, end).get(server.name)
        if found is None or found.times[-1] < now - valid_s:
            # SGLang exports a series only from its first event on, so a scrape without it has seen none.
            is_absent = server.scraped and history.families.read(
                family.name, [server.name], now - valid_s, end
            )
            return None if is_absent and self.is_upper else Needs(f"recent values of {family.name}")
        values = found[self.quantile if family.kind == "histogram" else VALUE]
        if family.kind != "histogram" and np.isnan(values[-1]).all():
            return Needs(f"recent values of {family.name}")
        is_past = values > self.limit if self.is_upper else values < self.limit
        lengths = np.logical_and.accumulate(is_past[::-1]).sum(axis=0)
        onsets = np.append(found.times, inf)[len(found) - lengths]
        if not (lines := np.flatnonzero(found.times[-1] - onsets >= self.lasting_s).tolist()):
            return Needs.samples(self.lasting_s) if server.watched_s < self.lasting_s else None
        worst = (max if self.is_upper else min)(lines, key=lambda line: values[-1, line])
        ranks = {
            int(rank) for line in lines if (rank := dict(found.keys[line]).get("dp_rank", "")).isdecimal()
        }
        return Firing(
            self.severity,
            tuple(sorted(ranks)),
            float(onsets[lines].min()),
            value=values[-1, worst],
            threshold=self.limit,
            unit=unit_of(history, self.query),
            quantile=self.quantile if family.kind == "histogram" else None,
            labels=", ".join(f"{name}={value}" for name, value in found.keys[worst] if name != "dp_rank"),
        )

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        who = (
            words.subject(found.target, found.dp_ranks, "has", "have")
            if found.dp_ranks
            else f"{found.target} has"
        )
        series = " / ".join(filter(None, (self.query.series, self.query.per)))
        detail = ", ".join(filter(None, (facts["quantile"], facts["labels"])))
        value, limit = (words.quantity(facts[name], facts["unit"]) for name in ("value", "threshold"))
        side = "above" if self.is_upper else "below"
        return f"{who} {series}{detail and f' ({detail})'} at {value}, {side} {limit}.", self.remedy


def threshold(
    name: str,
    series: str,
    *,
    above: float | None = None,
    below: float | None = None,
    lasting: str | float | timedelta = 0,
    severity: Severity = "warning",
    remedy: str = "",
    category: Category = "risk",
    by: str | Sequence[str] | None = None,
    where: Mapping[str, object] | None = None,
    per: str | None = None,
    quantile: str = "p90",
) -> Rule:
    """A rule that fires while a series has been `above` or `below` a limit for `lasting`.

    The series is taken as `Fleet.series` gives it: a counter per second, and a histogram as a `quantile`.
    With the `category` "harm" or "outage", its findings decide the state of their server.
    """
    check_name(name)
    limit = below if above is None else above
    if (above is None) == (below is None) or not isinstance(limit, Real) or not isfinite(limit):
        raise InputError(f"The rule {name} needs one number: either above or below.")
    for option, value, choices in (
        ("severity", severity, get_args(Severity)),
        ("category", category, get_args(Category)),
        ("quantile", quantile, QUANTILES),
    ):
        if value not in choices:
            raise InputError(
                f"The {option} of the rule {name} is {words.listed(choices, 'or')}, not {value!r}."
            )
    lasting_s = 0 if not lasting or lasting in ("0", "0s") else words.parse_duration(lasting)
    traits = {"id": name, "category": category}  # These belong to a rule's class.
    named = cast("type[Threshold]", defstruct("Threshold", [], bases=(Threshold,), namespace=traits))
    return named(
        query=Query.of(series, by, where, per),
        limit=float(limit),
        is_upper=below is None,
        lasting_s=lasting_s,
        quantile=quantile,
        severity=severity,
        remedy=str(remedy),
    )


def check_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[a-zA-Z][\w-]{0,63}", name, re.ASCII)):
        raise InputError(
            f"{str(name)[:80]!r} cannot name a rule. Use letters, digits and hyphens, as in long-queue."
        )
