"""Tells whether an upgrade would break a caller, and lists the callers as JSON or CSV."""

import csv
import io
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import asdict

from sglscope.collectors.protocol.releases import NEWEST, Release, format_release, parse_release
from sglscope.common import words
from sglscope.deprecations.table import ROUTES
from sglscope.model.records import Caller, Visibility
from sglscope.storage.history import History

_RECENT_S = 600
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_HOW_TO_SEE = (
    "Give the server's log with --log to name callers, or start it with --enable-metrics to count them."
)


@dataclass(frozen=True)
class Verdict:
    """Whether an upgrade would break a caller, with the words that say so."""

    outcome: Literal["broken", "breaks", "blind", "safe"]
    headline: str
    detail: str


def breaks_in(row: Caller, release: Release) -> bool:
    """Whether the calls fail on that release. Bridged calls and our own keep working."""
    removed_in = parse_release(row.removed_in)
    return not row.own and row.seen_in != "bridge" and removed_in is not None and release >= removed_in


def worst_first(rows: Iterable[Caller]) -> list[Caller]:
    def order(row: Caller) -> tuple[bool, bool, bool, int, str, str, str]:
        urgency = (row.own, row.state != "broken", row.removed_in is None)
        return (*urgency, -row.calls, row.target, row.route, row.caller or "")

    return sorted(rows, key=order)


def releases_to_offer(rows: Iterable[Caller]) -> list[Release]:
    """The newest release, and each at which the answer can change."""
    removals = [legacy.removed_in for legacy in ROUTES.values()] + [parse_release(r.removed_in) for r in rows]
    known = {NEWEST, *filter(None, removals)}
    last_before = {(major, minor, patch - 1) for major, minor, patch in known - {NEWEST} if patch}
    return sorted(known | last_before, reverse=True)


def count_callers(rows: Collection[Caller]) -> str:
    """Such as "2 callers". It says "at least" if some calls are in no log, as many clients may make them."""
    named = len({row.caller for row in rows if row.caller})
    if all(row.caller for row in rows):
        return words.counted(named, "caller")
    return f"at least {words.counted(max(1, named), 'caller')}"


def verdict(history: History, targets: Sequence[str], release: Release, at: float | None = None) -> Verdict:
    now = history.now() if at is None else at
    rows = [row for target in targets for row in history.table(Caller, target, at) if not row.own]
    visibilities = {
        target: next(iter(history.table(Visibility, target, at)), Visibility(target)) for target in targets
    }
    seen_since = {
        target: min(times)
        for target, visibility in visibilities.items()
        if (
            times := [
                time for time in (visibility.counted_since, visibility.logged_since) if time is not None
            ]
        )
    }
    blind = [target for target in targets if target not in seen_since]
    caveat = ""
    if blind:
        others = f" and {len(blind) - 3} more" if len(blind) > 3 else ""
        caveat = f"Calls to {', '.join(blind[:3])}{others} cannot be seen. {_HOW_TO_SEE}"
    if found := judge_calls(rows, release, now):
        return Verdict(found.outcome, found.headline, f"{found.detail} {caveat}".strip())
    if blind or not targets:
        return Verdict("blind", "Cannot see whether anything would break", caveat or _HOW_TO_SEE)
    watched = words.duration(max(1, round(now - max(seen_since.values()))))
    if not rows:
        detail = "A client that calls less often would not have shown yet."
        return Verdict("safe", f"Safe: no legacy call seen in the last {watched}", detail)
    return Verdict(
        "safe",
        f"Safe: {format_release(release)} breaks no caller seen in the last {watched}",
        "The legacy calls that were seen go on working, but should still move to their replacements.",
    )


def judge_calls(rows: Collection[Caller], release: Release, now: float | None = None) -> Verdict | None:
    """None if none of these calls fails, now or on that release."""
    name = format_release(release)
    broken = [row for row in rows if row.state == "broken" and not row.own]
    breaking = [row for row in rows if row.state != "broken" and breaks_in(row, release)]
    if broken:
        more = f" Upgrading to {name} breaks {count_callers(breaking)} besides." if breaking else ""
        headline = f"Already broken: 404s now for {count_callers(broken)}"
        times = [row.last_seen for row in broken if row.last_seen is not None]
        if now is not None and len(times) == len(broken) and now - max(times) > _RECENT_S:
            ago = words.duration(now - max(times))
            headline = f"Already broken: 404s for {count_callers(broken)}, the last {ago} ago"
        return Verdict("broken", headline, _routes(broken) + more)
    if breaking:
        return Verdict("breaks", f"Upgrading to {name} breaks {count_callers(breaking)}", _routes(breaking))
    return None


def _routes(rows: Iterable[Caller]) -> str:
    facts = {
        f"{row.route} "
        + (f"is gone from {row.removed_in}" if row.removed_in else "is not found")
        + (f"; use {row.replacement}." if row.replacement else ".")
        for row in rows
    }
    return " ".join(sorted(facts))


def caller_record(row: Caller) -> dict[str, Any]:
    return asdict(row) | {"first_seen": words.iso(row.first_seen), "last_seen": words.iso(row.last_seen)}


def callers_json(rows: Iterable[Caller]) -> dict[str, list[dict[str, Any]]]:
    rows = worst_first(rows)
    return {
        "legacy": [caller_record(row) for row in rows if not row.own],
        "own_calls": [caller_record(row) for row in rows if row.own],
    }


def callers_csv(rows: Iterable[Caller]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(Caller.__struct_fields__)
    writer.writerows(map(_escape_formula, caller_record(row).values()) for row in worst_first(rows))
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    """Quote text that a spreadsheet would run as a formula, since any client can set a User-Agent."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
