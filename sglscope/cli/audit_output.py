"""Prints what `callers` and `scan` found: for people, as JSON, or as annotations of a pull request."""

import os
from collections import defaultdict
from collections.abc import Sequence
from datetime import tzinfo
from typing import TYPE_CHECKING, Any

from rich.text import Text

from sglscope.cli.printing import console, plain, print_callers, print_json, say
from sglscope.common import words
from sglscope.deprecations import verdict
from sglscope.deprecations.scan import ScanResult, Use
from sglscope.deprecations.table import Legacy
from sglscope.deprecations.verdict import FlagRow
from sglscope.sglang.releases import Release, format_release

if TYPE_CHECKING:  # `scan` would otherwise import all that reads logs.
    from sglscope.sources.callers import CallerAudit

_EXCUSES = {"fallback": "a guarded fallback", "waived": "waived"}
_MOST_UNCHECKED = 10


def print_audit(
    audit: "CallerAudit", flags: Sequence[FlagRow], release: Release, zone: tzinfo, as_json: bool
) -> None:
    listed, seen_s = verdict.callers_json(audit.rows), min(audit.seen_s.values(), default=0)
    if as_json:
        more = {"flags": list(map(_flag_record, flags)), "alive_s": seen_s, "unseen": audit.unseen}
        print_json(listed | {"remarks": audit.remarks} | more)
        return
    if found := verdict.judge(audit.rows, flags, release):
        say(plain(f"{found.headline}.", "bold red"), found.detail)
    elif not audit.unseen and not verdict.unknown_release(release):
        calm = f"{format_release(release)} breaks no caller" if listed["legacy"] else "No legacy call was"
        when = f"from {audit.span.in_words(zone)}" if audit.span else "in these logs"
        say(plain(f"{calm} seen {when}.", "green"))
    if found or not audit.unseen:
        _print_evidence(audit, seen_s)
    _print_flags(flags)
    print_callers(listed["legacy"], zone)
    if by_sglscope := sum(row["calls"] for row in listed["own_calls"]):
        print(f"\nSet apart: {by_sglscope:,} of sglscope's own calls.")


def _print_evidence(audit: "CallerAudit", seen_s: float) -> None:
    checked = [f"{words.duration(seen_s)} of calls"] if seen_s else []
    started = [launch.name for launch in audit.launches]
    checked += [f"the launch flags of {words.some_of(started)}"] if started else []
    unread = [server for server in audit.servers if server not in started]
    unchecked = [f"the launch flags of {words.some_of(unread)}, which were not seen"] if unread else []
    for head, items in (("Checked", checked), ("Not checked", [*unchecked, verdict.NOT_ON_THE_WIRE])):
        if items:
            say(plain(f"{head}: {'; '.join(items)}.", "dim"))


def _print_flags(rows: Sequence[FlagRow]) -> None:
    for row in rows:
        if row.is_sure:
            change = row.change
            print()
            fate = plain(change.legacy.fate, "bold red" if row.breaks else "yellow")
            say(plain(change.old, "bold"), f"on {words.some_of(row.targets)}:", fate)
            say(f"Write {change.new} instead." if change.new else change.legacy.migration, indent=2)
    if doubtful := [row for row in rows if not row.is_sure]:
        print()
        say(plain(f"{verdict.may_have(doubtful)} Run sglscope scan on the launch script.", "yellow"))


def _flag_record(row: FlagRow) -> dict[str, Any]:
    legacy = row.change.legacy
    return {
        "name": legacy.name,
        "targets": row.targets,
        "text": row.change.old,
        "corrected": row.change.new,
        "removed_in": legacy.removal,
        "breaks": row.breaks if row.is_sure else None,
    }


def print_scan(result: ScanResult, asked: Release, output_format: str) -> None:
    release = verdict.judged_as(asked)
    if output_format == "json":
        print_json(
            {
                "uses": [_use_record(use, release) for use in result.uses],
                "files": result.files,
                "skipped": [{"path": path, "reason": reason} for path, reason in result.skipped],
                "launches": result.launches,
                "unchecked": [
                    {"path": path, "line": line, "what": what} for path, line, what in result.unchecked
                ],
            }
        )
        return
    if output_format == "github":
        _print_annotations(result, release)
    else:
        _print_uses(result.uses, release)
        for path, line, what in result.unchecked[:_MOST_UNCHECKED]:
            say(plain(f"Not checked: {what}, at {path}:{line}.", "yellow"))
    _print_summary(result, asked, release)


def _print_summary(result: ScanResult, asked: Release, release: Release) -> None:
    breaking = sum(use.breaks_in(release) for use in result.uses)
    found = f"{words.counted(len(result.uses), 'legacy use')} in {words.counted(result.files, 'source file')}"
    unknown = verdict.unknown_release(asked)
    if not unknown:
        say(f"{found}; {format_release(asked)} breaks {breaking:,}.")
    else:
        say(
            f"{found}; {format_release(asked)} breaks at least {breaking:,}. {unknown}"
            if breaking
            else f"{found}."
        )
    if release != asked and not unknown:
        say(f"{format_release(asked)} was never published, so it counts as {format_release(release)}.")
    launches = words.counted(result.launches, "launch command")
    say(
        plain(
            f"Checked: {launches}; imports, variables, metric names, routes and reply fields.",
            "dim",
        )
    )
    gaps = (
        [f"{words.counted(len(result.skipped), 'file')} that could not be read or parsed"]
        if result.skipped
        else []
    )
    gaps += (
        [f"{words.counted(len(result.unchecked), 'place')} that only running would tell"]
        if result.unchecked
        else []
    )
    say(plain(f"Not checked: {'; '.join([*gaps, 'signatures, defaults and behaviour'])}.", "dim"))


def _use_record(use: Use, release: Release) -> dict[str, Any]:
    legacy = use.legacy
    return {
        "path": use.path,
        "line": use.line,
        "name": legacy.name,
        "removed_in": legacy.removal,
        "replacement": legacy.replacement,
        "cell": use.cell,
        "text": use.text,
        "breaks": use.breaks_in(release),
        "kind": legacy.kind,
        "cause": legacy.removed_in and legacy.cause,
        "migration": legacy.migration,
        "corrected": use.corrected,
        "excuse": use.excuse,
    }


def _fate(legacy: Legacy, release: Release) -> str:
    return legacy.fate + ": the server will not start" * (legacy.stops_launch and legacy.breaks_in(release))


def _print_uses(uses: Sequence[Use], release: Release) -> None:
    """Print each name once, with its migration and the places that use it. Those that break come last."""
    out, by_name = console(), defaultdict(list)
    for use in uses:
        by_name[use.legacy].append(use)
    for legacy, places in sorted(
        by_name.items(), key=lambda item: any(use.breaks_in(release) for use in item[1])
    ):
        style = "bold red" if any(use.breaks_in(release) for use in places) else "yellow"
        say(plain(legacy.name, "bold"), plain(_fate(legacy, release), style))
        if legacy.migration:
            say(plain(legacy.migration, "dim"), indent=2)
        lines = Text()
        for use in places:
            cell = f" (cell {use.cell})" if use.cell else ""
            lines.append(words.printable(f"  {use.path}:{use.line}{cell} "), "cyan")
            lines.append(words.printable(use.text + (f" → {use.corrected}" if use.corrected else "")))
            lines.append(f" ({_EXCUSES[use.excuse]})" if use.excuse else "", "green").append("\n")
        if out.is_terminal:
            out.print(lines, soft_wrap=True)
        else:  # Rich takes a second for 25,000 lines, even with no colours to write.
            print(lines.plain)


def _print_annotations(result: ScanResult, release: Release) -> None:

    for use in result.uses:
        legacy = use.legacy
        level = "error" if use.breaks_in(release) else "notice" if use.excuse else "warning"
        title = f"{legacy.name} {_fate(legacy, release)}" + (
            f" ({_EXCUSES[use.excuse]})" if use.excuse else ""
        )
        cure = f"Replace {use.text} with {use.corrected}." if use.corrected else legacy.migration
        _annotate(level, f"{title}. {cure}".strip(), use.path, line=use.line, title=title)
    for path, reason in result.skipped:
        _annotate("warning", f"Not checked: {reason}.", path)
    for path, line, what in result.unchecked:
        _annotate("notice", f"Not checked: {what}.", path, line=line)


def _annotate(level: str, text: str, path: str, **more: object) -> None:
    """One workflow command. Its escapes keep a file's name or text from ending it, or starting another."""

    def escaped(value: object, marks: str) -> str:
        return words.printable("".join(f"%{ord(each):02X}" if each in marks else each for each in str(value)))

    properties = {"file": os.path.relpath(path), **more}
    listed = ",".join(name + "=" + escaped(value, "%\r\n:,") for name, value in properties.items())
    print(f"::{level} {listed}::" + escaped(text, "%\r\n"))
