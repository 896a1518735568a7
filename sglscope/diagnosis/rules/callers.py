"""The rule on clients that call legacy routes."""

from sglscope.common.words import counted, listed
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Needs, Verdict
from sglscope.model.records import Caller, Severity, Visibility


def legacy_caller(server: Observation) -> Verdict:
    """A call is news for a while. One with no time, as a counter had it when we came, may be months old."""
    recent_s = server.thresholds.legacy_recent_s
    rows = [row for row in server.history.table(Caller, server.name) if not row.own]
    if recent := [row for row in rows if row.last_seen and server.now - row.last_seen <= recent_s]:
        broken = any(row.state == "broken" for row in recent)
        since = min(row.first_seen or server.now for row in recent)
        return _firing(server, recent, "critical" if broken else "warning", since)
    if server.watched_s <= recent_s and (undated := [row for row in rows if row.last_seen is None]):
        return _firing(server, undated, "info", server.now - max(server.watched_s, 0))
    for visibility in server.history.table(Visibility, server.name):
        if visibility.counted_since is not None or visibility.logged_since is not None:
            return None
    return Needs(f"{server.metrics_need}, or the server's access log with --log")


def _firing(server: Observation, rows: list[Caller], severity: Severity, since: float) -> Firing:
    worst = max(rows, key=lambda row: (row.state == "broken", row.caller is not None, row.calls))
    when = " before sglscope started" if severity == "info" else ""
    if worst.state == "broken":
        fate = "the route is gone, so they get 404"
    else:
        fate = (
            f"SGLang {worst.removed_in} removes the route" if worst.removed_in else "the route is deprecated"
        )
    what = f"{counted(worst.calls, 'call')} of {worst.route}{_from_whom([worst])}"
    message = f"{server.name} has had {what}{when}; {fate}."
    if others := [row for row in rows if row is not worst]:
        routes = listed(sorted({row.route for row in others}), "and")
        calls = counted(sum(row.calls for row in others), "more call")
        message += f" It has had {calls} of {routes}{_from_whom(others)}."
    remedy = f"Move the client to {worst.replacement}." if worst.replacement else "Stop the client's calls."
    if worst.caller is None:
        remedy += " To see who calls, give sglscope the server's access log with --log."
    return Firing(severity, (), since, message, remedy)


def _from_whom(rows: list[Caller]) -> str:
    if not (named := sorted({row.name or row.caller for row in rows if row.caller})):
        return ""
    known = named if len(named) <= 2 else [f"{len(named)} clients"]
    return " from " + listed([*known, None if all(row.caller for row in rows) else "unknown clients"], "and")
