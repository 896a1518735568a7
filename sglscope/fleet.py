"""Defines Fleet, the Python API to a History. pandas, HoloViews and Panel are imported on demand."""

from __future__ import annotations

import html
from collections.abc import Mapping
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sglscope.collectors.protocol.releases import named_release
from sglscope.common import words
from sglscope.common.errors import InputError
from sglscope.common.times import Span, When, time_within
from sglscope.deprecations.verdict import verdict, worst_first
from sglscope.diagnosis.harm import Objective
from sglscope.diagnosis.rule import Rule
from sglscope.model.records import TABLES, Caller, Event, Finding
from sglscope.plotting import Plotting
from sglscope.server.report import Report
from sglscope.server.status import status_of
from sglscope.source import Duration
from sglscope.storage.findings import findings_between
from sglscope.storage.notes import add_note

if TYPE_CHECKING:
    import pandas as pd


class Prose(str):
    """Text that a notebook shows as a paragraph, and not as one long line in quotes."""

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self)}</p>"


class Fleet(Plotting):
    """Servers over time, live or from a file. `sglscope.watch`, `read` and `demo` make one.

    Wherever a method takes `last`, it is a duration such as "5m" or a number of seconds, counted back from
    now or from the end of a file. `start` and `end` are text such as "02:10", "yesterday 23:00", "-2h" or an
    ISO time, or a datetime, or Unix seconds. Without any of them, everything that is kept is used. Times are
    in the zone that was given as `tz`, and otherwise UTC.
    """

    def findings(
        self, last: Duration | None = None, *, start: When | None = None, end: When | None = None
    ) -> pd.DataFrame:
        """What the rules found, by onset. `until` is NaT while a finding lasts."""
        return self._records(Finding, findings_between(self._history, *self._bounds(last, start, end)))

    def try_rule(
        self,
        rule: Rule | type[Rule],
        last: Duration | None = None,
        *,
        start: When | None = None,
        end: When | None = None,
    ) -> pd.DataFrame:
        """When a rule of your own would have fired, as `findings` would list it. Nothing is changed.

        A rule that raises, or that could never tell, raises InputError.
        """
        from sglscope.config.own import Own
        from sglscope.watching.trial import Trial

        trial = Trial(self._history, Own().adding([rule]).rules, self._span(last, start, end))
        for name, needs in trial.needs.items():
            trial.problems = trial.problems or {f"The rule {name} could never tell. It needs {min(needs)}."}
        if trial.problems:
            raise InputError(" ".join(sorted(trial.problems)))
        return self._records(Finding, findings_between(trial))

    def events(
        self, last: Duration | None = None, *, start: When | None = None, end: When | None = None
    ) -> pd.DataFrame:
        """Restarts, gaps and recoveries, cache clears, retractions, notes, and findings' onsets and ends."""
        return self._records(Event, self._history.events(*self._bounds(last, start, end)))

    def note(self, text: str, time: When | None = None, target: str | None = None) -> None:
        """Put a line of up to 500 characters on the timeline, now or at `time`, for one server or for all.

        It is recorded along with other events. On an opened file it lasts in memory, and goes into a
        snapshot.
        """
        at = self._span().end if time is None else time_within(time, self._history, self._zone)
        add_note(self._history, text, at, target)

    def changes(self, start: When, end: When | None = None, target: str | None = None) -> pd.DataFrame:
        """The few series that moved most in a range, against the time before it. The largest move comes
        first.

        `before` and `during` are the `measure` of each time. `others` counts the further ranks or servers
        on which the series moved the same way. With no time before the range, it raises InputError.
        """
        from sglscope.insights.changes import Change, changes

        names = None if target is None else [self._named(target)]
        span = self._span(None, start, end)
        found = changes(self._history, *span, names)
        if found.before is None:
            covered = Span(self._history.start(), self._history.now()).in_words(self._zone)
            raise InputError(
                f"There is too little data before {words.clock(span.start, None, self._zone)} to compare "
                f"with. The data covers {covered}."
            )
        return self._records(Change, found.rows).drop(columns="values")

    def callers(self) -> pd.DataFrame:
        """Who calls legacy routes. `caller` is NA for calls that only a counter shows; ours are left out."""
        rows = worst_first(row for row in self._history.table(Caller) if not row.own)
        return self._records(Caller, rows).drop(columns="own")

    def upgrade_verdict(self, release: str) -> str:
        """What upgrading to that release would break, in words, or why that cannot be seen."""
        names = [target.name for target in self._history.targets() if target.state != "departed"]
        return Prose(verdict(self._history, names, named_release(release)))

    def cache_sizing(
        self,
        last: Duration | None = None,
        target: str | None = None,
        *,
        start: When | None = None,
        end: When | None = None,
    ) -> pd.DataFrame:
        """The prefill that 1.5, 2 and 4 times the KV capacity would have saved; empty without stores."""
        from sglscope import frames

        names = self._names() if target is None else [self._named(target)]
        first, final = (None if abs(each) == inf else each for each in self._bounds(last, start, end))
        return frames.sizing_frame(self._history, names, first, final)

    def requests(
        self, last: Duration | None = None, *, start: When | None = None, end: When | None = None
    ) -> pd.DataFrame:
        """A row per request that a log tells of. `queue_s`, `ttft_s` and `e2e_s` count from `received`.

        Past 100,000 it has the slow, the failed, and a fair sample. `weight` is how many requests a row of
        the sample stands for, and `clients` still has exact totals.
        """
        from sglscope import frames

        return frames.in_zone(frames.request_frame(self._requests(last, start, end).single()), self._zone)

    def clients(
        self, last: Duration | None = None, *, start: When | None = None, end: When | None = None
    ) -> pd.DataFrame:
        """Who sent those requests, and what each got. The largest comes first."""
        from sglscope import frames

        return frames.client_frame(self._requests(last, start, end))

    def capacity(
        self,
        last: Duration | None = None,
        *,
        start: When | None = None,
        end: When | None = None,
        rate: float | None = None,
        slo: Mapping[str, str | float] | None = None,
    ) -> pd.DataFrame:
        """A row per server: its present rate, the rate that it could sustain, and what would limit it first.

        `rate` adds how many `replicas` so many requests a second need. Where the prediction is withheld,
        `needs` says why, and `seen_requests_per_s` is the most that was seen to be sustained.
        """
        from sglscope.insights.capacity import Capacity, capacity, check_rate

        check_rate(rate)
        if not isinstance(slo, Mapping | None):
            raise InputError('slo takes objectives with their values, as in {"ttft_p90": "2s"}.')
        objectives = [Objective.parse(name, value) for name, value in (slo or {}).items()]
        found = [
            capacity(self._history, name, self._span(last, start, end), objectives) for name in self._names()
        ]
        frame = self._records(Capacity, found)
        if rate is not None:
            frame["replicas"] = [each.replica_fields(rate)["replicas"] for each in found]
            frame["replicas"] = frame["replicas"].astype("Int64")
        return frame

    def table(self, name: str) -> pd.DataFrame:
        """The present state of kv_streams, kv_sharing, kv_overlap, cannot_tell or sight."""
        if name not in TABLES:
            raise InputError(f"There is no table {name!r}. The tables are {', '.join(TABLES)}.")
        return self._records(TABLES[name], self._history.table(TABLES[name], at=self._at))

    def status(self) -> dict[str, Any]:
        """The present state, as `sglscope status --json` prints it."""
        return status_of(self._history, self._at)

    def report(
        self,
        last: Duration | None = None,
        redact: bool = False,
        *,
        start: When | None = None,
        end: When | None = None,
    ) -> Report:
        """A post-mortem. It shows as Markdown, `str` gives its text, and `.as_dict()` its data."""
        history, span = self._history, self._span(last, start, end)
        if redact:
            from sglscope.diagnosis.rules import describe
            from sglscope.storage.snapshot.archive import pack
            from sglscope.storage.snapshot.redaction import Redactor
            from sglscope.storage.snapshot.unpacking import unpack

            history = unpack(pack(history, *span, redactor=Redactor(history, describe)), "")
        return Report(history, *span, self._zone)

    def snapshot(
        self,
        path: Path | str,
        last: Duration | None = None,
        note: str | None = None,
        redact: bool = False,
        *,
        start: When | None = None,
        end: When | None = None,
    ) -> Path:
        """Write one HTML file that opens offline and that `sglscope.read` reads back.

        `redact` replaces hosts and callers' addresses by aliases.
        """
        from sglscope.common.files import write_atomically
        from sglscope.dashboard.selection import Selection
        from sglscope.dashboard.snapshot import snapshot_html

        path, span, look = (
            Path(path).expanduser(),
            self._span(last, start, end),
            Selection().in_zone(self._zone),
        )
        write_atomically(path, snapshot_html(self._history, *span, None, note, redact, look))
        return path
