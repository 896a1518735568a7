"""Tells whether an upgrade would stop a server or break a caller, and lists the callers as JSON or CSV."""

import csv
import io
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from msgspec.structs import asdict

from sglscope.common import words
from sglscope.deprecations.flags import FlagChange, check_launch
from sglscope.model.records import OVERFLOW, Caller, TargetInfo, Visibility
from sglscope.sglang.releases import (
    NEWEST,
    RELEASES,
    Release,
    exact_release,
    format_release,
    known_release,
)
from sglscope.storage.history import History

_RECENT_S = 600
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
HOW_TO_SEE = (
    "Give the server's log with --log to name callers, or start it with --enable-metrics to count them."
)
_WHY_UNKNOWN = " Its caller is unknown: SGLang warned of the calls, but the log has no access line for them."
NOT_ON_THE_WIRE = "imports, environment variables, metric names and reply fields, which sglscope scan finds"


@dataclass(frozen=True)
class Verdict:
    """Whether an upgrade would break something, with the words that say so and what they rest on.

    `unsure` means that nothing was seen to break, but that a server may have been given a flag that would.
    """

    outcome: Literal["broken", "breaks", "blind", "unsure", "safe"]
    headline: str
    detail: str
    checked: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    reason: str | None = None  # Why calls cannot be seen, if `detail` gives that.

    @property
    def evidence(self) -> list[tuple[str, str]]:
        parts = {"Checked": self.checked, "Not checked": self.unchecked}
        return [(head, "; ".join(items)) for head, items in parts.items() if items]

    def __str__(self) -> str:
        return " ".join(
            filter(
                None,
                [f"{self.headline}.", self.detail, *(f"{head}: {text}." for head, text in self.evidence)],
            )
        )


class FlagRow(NamedTuple):
    """One change to the launch flags, with the servers that need it."""

    change: FlagChange
    targets: list[str]
    is_sure: bool  # Otherwise the servers may have chosen the value by themselves.
    breaks: bool


def judged_as(release: Release) -> Release:
    """The release to compare with. One that was never published counts as the next that was."""
    return known_release(release) or max(release, RELEASES[0])


def unknown_release(release: Release) -> Verdict | None:
    """The verdict on a release outside those that we know, if nothing is known to break."""
    if known_release(release):
        return None
    side, cure = ("newer", " Upgrade sglscope.") if release > NEWEST else ("older", "")
    headline = f"Cannot tell: {format_release(release)} is {side} than any release that sglscope knows"
    return Verdict(
        "blind", headline, f"It knows {format_release(RELEASES[0])} to {format_release(NEWEST)}.{cure}"
    )


def breaks_in(row: Caller, release: Release) -> bool:
    """Whether the calls fail on that release. Fallbacks, bridged calls and our own keep working."""
    removed_in = exact_release(row.removed_in)
    is_spared = row.own or row.fallback or row.seen_in == "bridge"
    return not is_spared and removed_in is not None and judged_as(release) >= removed_in


def worst_first(rows: Iterable[Caller]) -> list[Caller]:
    def order(row: Caller) -> tuple[bool, bool, bool, bool, int, str, str, str]:
        urgency = (
            row.own,
            row.state != "broken",
            row.removed_in is None or row.fallback,
            row.caller == OVERFLOW,
        )
        return (*urgency, -row.calls, row.target, row.route, row.caller or "")

    return sorted(rows, key=order)


def releases_to_offer(targets: Iterable[TargetInfo]) -> list[Release]:
    """Those newer than the fleet's oldest, newest first. A build from source may be of any age."""
    oldest = min((exact_release(target.version) or () for target in targets if target.version), default=())
    return [release for release in reversed(RELEASES) if release > oldest]


def count_callers(rows: Collection[Caller]) -> str:
    """Such as "2 callers". It says "at least" if some calls are in no log, as many clients may make them."""
    addresses = {row.caller for row in rows}
    named = len(addresses - {None, OVERFLOW})
    if OVERFLOW in addresses and named:
        return f"more than {words.counted(named, 'caller')}"
    if not addresses & {None, OVERFLOW}:
        return words.counted(named, "caller")
    return f"at least {words.counted(max(1, named), 'caller')}"


def flag_rows(targets: Iterable[TargetInfo], release: Release) -> list[FlagRow]:
    """The changes that the servers' launch flags need, those that stop a launch first."""
    rows: dict[tuple[str, bool], FlagRow] = {}
    release = judged_as(release)
    for target in targets:
        # A server that runs this release or a later one has started with its flags, whatever we know of them.
        has_started = (exact_release(target.version) or ()) >= release
        sure, doubtful = check_launch(target.flags or "", target.possible_flags or "", release)
        for change in [*sure, *doubtful]:
            breaks, is_sure = change.legacy.breaks_in(release), change in sure
            if not (has_started and breaks):
                rows.setdefault((change.old, is_sure), FlagRow(change, [], is_sure, breaks)).targets.append(
                    target.name
                )
    return sorted(rows.values(), key=lambda row: (not row.is_sure, not row.breaks))


def judge_flags(rows: Iterable[FlagRow], release: Release) -> Verdict | None:
    """None unless a server would not start."""
    failing = [row for row in rows if row.is_sure and row.breaks]
    if not failing:
        return None
    servers = list(dict.fromkeys(name for row in failing for name in row.targets))
    who = servers[0] if len(servers) == 1 else words.counted(len(servers), "server")
    cures = (
        f"Replace {row.change.old} with {row.change.new}."
        if row.change.new
        else f"{row.change.old} is {row.change.legacy.fate}."
        for row in failing[:3]
    )
    return Verdict("breaks", f"{who} would not start on {format_release(release)}", " ".join(cures))


def judge(
    callers: Collection[Caller], flags: Collection[FlagRow], release: Release, now: float | None = None
) -> Verdict | None:
    """None if nothing is known to fail, now or on that release."""
    calls = judge_calls(callers, release, now)
    found = [each for each in (judge_flags(flags, release), calls) if each]
    if not found:
        return None
    first, *others = sorted(found, key=lambda each: each.outcome != "broken")
    others += filter(None, [unknown_release(release)])
    return Verdict(first.outcome, first.headline, " ".join([first.detail, *map(str, others)]))


def verdict(history: History, targets: Sequence[str], release: Release, at: float | None = None) -> Verdict:
    now, name, wanted = history.now() if at is None else at, format_release(release), set(targets)
    infos = [info for info in history.targets(at) if info.name in wanted]
    rows = [row for target in targets for row in history.table(Caller, target, at) if not row.own]
    flags, seen_since, reasons = flag_rows(infos, release), {}, {}
    for target in targets:
        visibility = next(iter(history.table(Visibility, target, at)), Visibility(target))
        if times := [
            time for time in (visibility.counted_since, visibility.logged_since) if time is not None
        ]:
            seen_since[target] = min(times)
        else:
            reasons[target] = str(visibility.log_detail or HOW_TO_SEE)
    watched = words.duration(max(1, round(now - max(seen_since.values(), default=now))))
    launched = [info.name for info in infos if info.flags is not None]
    evidence = _evidence(
        list(seen_since), watched, list(reasons), launched, [each for each in targets if each not in launched]
    )
    has_log = any(reason != HOW_TO_SEE for reason in reasons.values())
    unseen = f"Calls to {words.some_of(list(reasons))} cannot {'all ' * has_log}be seen." if reasons else ""

    if found := judge(rows, flags, release, now) or unknown_release(release):
        cure = HOW_TO_SEE if reasons and not has_log else ""
        return Verdict(found.outcome, found.headline, f"{found.detail} {unseen} {cure}".strip(), *evidence)
    if reasons or not targets:
        reason = next(iter(reasons.values()), HOW_TO_SEE)
        headline = f"Cannot {'tell' if has_log else 'see'} whether anything would break"
        return Verdict("blind", headline, f"{unseen} {reason}".strip(), *evidence, reason=reason)
    calm = f"{name} breaks no caller seen" if rows else "no legacy call seen"
    if doubtful := [row for row in flags if not row.is_sure]:
        headline = f"Check {words.counted(len(doubtful), 'launch flag')}; {calm} in the last {watched}"
        return Verdict(
            "unsure", headline, f"{may_have(doubtful)} Run sglscope scan on the launch script.", *evidence
        )
    detail = (
        "The legacy calls that were seen go on working, but should still move to their replacements."
        if rows
        else "A client that calls less often would not have shown yet."
    )
    return Verdict("safe", f"Safe: {calm} in the last {watched}", detail, *evidence)


def may_have(rows: Collection[FlagRow]) -> str:
    names = words.some_of(list(dict.fromkeys(row.change.legacy.name for row in rows)))
    return f"The launch fails if it has any of {names}. The server may also have chosen those by itself."


def _evidence(
    seen: list[str], watched: str, unseen: list[str], launched: list[str], unread: list[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    checked = [f"calls to {words.some_of(seen)} over {watched}"] if seen else []
    checked += [f"the launch flags of {words.some_of(launched)}"] if launched else []
    unchecked = [f"calls to {words.some_of(unseen)}"] if unseen else []
    unchecked += [f"the launch flags of {words.some_of(unread)}"] if unread else []
    return tuple(checked), (*unchecked, NOT_ON_THE_WIRE)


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


def _routes(rows: Collection[Caller]) -> str:
    facts = {
        f"{row.route} "
        + (f"is gone from {row.removed_in}" if row.removed_in else "is not found")
        + (f"; use {row.replacement}." if row.replacement else ".")
        for row in rows
    }
    return " ".join(sorted(facts)) + _WHY_UNKNOWN * any(row.seen_in == "warning" for row in rows)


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
