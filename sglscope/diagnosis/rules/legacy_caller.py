"""Finds clients that call legacy routes."""

from math import inf
from typing import Any

from sglscope.common.words import counted, listed
from sglscope.diagnosis.observation import Needs, Observation
from sglscope.diagnosis.rule import (
    Count,
    Firing,
    Rule,
    Seconds,
    Verdict,
)
from sglscope.model.records import OVERFLOW, Caller, Finding, Severity, Visibility

_MOST_NAMED = 2


class LegacyCaller(Rule, frozen=True):
    """A client other than sglscope called a legacy route in the last `legacy_recent_s` seconds. The finding
    is **info** until one client has made `legacy_calls` calls. It then becomes a **warning**, or **critical**
    if the route is gone and the calls get 404.

    It stays info for a client that calls the route only after its replacement gave 404, and for calls that
    were made before sglscope began to watch. Older calls remain in the list of callers. Needs
    `--enable-metrics`, or the access log (`--log`), which also shows who calls.

    Move the client to the replacement route that the remedy names.
    """

    id = "legacy-caller"
    category = "deprecation"
    shows_in_logs = False
    needs = "nothing"
    legacy_recent_s: Seconds = 600
    legacy_calls: Count = 3

    def detect(self, server: Observation) -> Verdict:
        rows = [row for row in server.history.table(Caller, server.name) if not row.own]
        if recent := [row for row in rows if server.now - (row.last_seen or -inf) <= self.legacy_recent_s]:
            repeated = [
                row
                for row in recent
                if not row.fallback
                and row.calls - row.calls_before * (row.seen_in == "counter") >= self.legacy_calls
            ]
            broken = any(row.state == "broken" for row in repeated)
            since = min(row.first_seen or server.now for row in recent)
            return _firing(recent, "critical" if broken else "warning" if repeated else "info", since)
        undated = [row for row in rows if row.last_seen is None]
        if undated and server.watched_s <= self.legacy_recent_s:
            return _firing(undated, "info", server.now - max(server.watched_s, 0))
        for visibility in server.history.table(Visibility, server.name):
            if visibility.counted_since is not None or visibility.logged_since is not None:
                return None
        return Needs(f"{server.needs_metrics.what}, or the server's access log with --log")

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        fate = (
            f"SGLang {facts['removed_in']} removes the route"
            if facts["removed_in"]
            else "the route is deprecated"
        )
        if facts["state"] == "broken":
            fate = "the route is gone, so they get 404"
        what = f"{counted(facts['calls'], 'call')} of {facts['route']}"
        what += f" from {facts['client']}" if facts["client"] else ""
        what += " before sglscope started" if facts["undated"] else ""
        words = f"{found.target} has had {what}; {fate}."
        if facts["routes"]:
            named = facts["clients"] or [facts["other_clients"] and f"{facts['other_clients']:.0f} clients"]
            whom = [*named, "unknown clients" if facts["some_unknown"] else None]
            calls = counted(facts["other_calls"], "more call")
            words += f" It has had {calls} of {listed(facts['routes'], 'and')}"
            words += f" from {listed(whom, 'and')}." if any(named) else "."
        remedy = (
            f"Move the client to {facts['replacement']}."
            if facts["replacement"]
            else "Stop the client's calls."
        )
        if facts.get("only_warned"):
            remedy += " To see who calls, let the route's access lines into the log."
        elif not facts["client"]:
            remedy += " To see who calls, give sglscope the server's access log with --log."
        return words, remedy


def _firing(rows: list[Caller], severity: Severity, since: float) -> Firing:
    worst = max(rows, key=lambda row: (row.state == "broken", row.caller not in (None, OVERFLOW), row.calls))
    others = [row for row in rows if row is not worst]
    named = sorted({row.name or row.caller for row in others if row.caller})
    facts = {name: getattr(worst, name) for name in ("route", "calls", "state", "removed_in", "replacement")}
    facts |= {
        "routes": sorted({row.route for row in others}),
        "other_calls": sum(row.calls for row in others),
    }
    facts |= {"clients": named if len(named) <= _MOST_NAMED else [], "other_clients": len(named)}
    facts["only_warned"] = worst.seen_in == "warning"
    facts["undated"] = worst.last_seen is None
    facts["some_unknown"] = not all(row.caller for row in others)
    return Firing(severity, (), since, client=worst.name or worst.caller, **facts)
