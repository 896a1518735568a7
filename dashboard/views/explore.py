"""Shows any series, and finds it by its name or its help text."""

import json
from functools import cached_property
from math import inf, nextafter
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

from sglscope.common.errors import InputError
from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.charts.series import chart_or_reason
from sglscope.dashboard.views.view import View
from sglscope.model.families import CustomChart, Query
from sglscope.storage.names import KnownSeries, kind_of, limits_of, search
from sglscope.storage.queries import labels_of

_NO_LABEL = "-"
_MOST_VALUES = 200


class LabelChoice(NamedTuple):
    """One label of the chosen series, and the changes to the URL that split or filter by it."""

    name: str
    is_split: bool
    toggle: str
    values: list[tuple[str, str, bool]]  # Each with its `where`, and whether it is the chosen one.
    unfiltered: str


class Explore(View):
    """The tab that plots any metric or family."""

    key, title = "explore", "Explore"

    def charts(self) -> list[Chart]:
        if not self.scope.selection.series:
            return []
        name = self.kind.family.name if self.kind else self.scope.selection.series
        custom = CustomChart(name, self.query, self.scope.selection.buckets)
        return [self.cached("explored", lambda: chart_or_reason(custom, self.scope, wide=True), seconds=3)]

    @cached_property
    def query(self) -> Query:
        selection = self.scope.selection
        by = [] if selection.by == _NO_LABEL else selection.by.split(",") if selection.by else None
        return Query.of(selection.series, by, dict(parse_qsl(selection.where, keep_blank_values=True)))

    @cached_property
    def kind(self) -> KnownSeries | None:
        try:
            return (
                kind_of(self.scope.history, self.scope.selection.series)
                if self.scope.selection.series
                else None
            )
        except InputError:
            return None

    @property
    def found(self) -> dict[str, KnownSeries]:
        return self.cached("found", lambda: search(self.scope.history, self.scope.selection.find))

    @property
    def limits(self) -> str:
        return limits_of(self.scope.history, self.query.series, self.scope.zone)

    @property
    def labels(self) -> list[LabelChoice]:
        """The labels whose values differ between the chosen family's series."""
        scope, where = self.scope, {label: values[0] for label, values in self.query.where}
        span = (scope.start, nextafter(scope.end, inf))
        labels = self.cached(
            "labels", lambda: labels_of(scope.history, self.query.series, scope.names, *span), 3
        )
        labels = {name: values for name, values in labels.items() if len(values) > 1 or name in where}
        is_gauge = self.kind and self.kind.family.kind == "gauge"
        split = (
            set(self.query.by)
            if self.query.by is not None
            else {name for name in labels if is_gauge or name == "dp_rank"}
        )
        return [
            LabelChoice(
                name,
                name in split,
                urlencode({"by": ",".join(sorted(split ^ {name})) or _NO_LABEL}),
                [
                    (each, urlencode(where | {name: each}), where.get(name) == each)
                    for each in values[:_MOST_VALUES]
                ],
                urlencode({label: value for label, value in where.items() if label != name}),
            )
            for name, values in labels.items()
        ]

    @property
    def python(self) -> str:
        """The call that gives the same plot in a notebook."""
        query, selection = self.query, self.scope.selection
        options = {"by": query.by, "where": {label: values[0] for label, values in query.where} or None}
        arguments = [
            json.dumps(query.series),
            *(f"{k}={json.dumps(v)}" for k, v in options.items() if v is not None),
        ]
        return f"fleet.plot({', '.join(arguments + ['heat=True'] * selection.buckets)})"
