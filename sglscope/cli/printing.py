"""Prints reports for people. Text from servers and logs is printed as text, never as control codes."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, tzinfo
from itertools import chain, islice
from math import ceil
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sglscope.common import words
from sglscope.common.times import Span
from sglscope.diagnosis.assessment import Assessment, assess
from sglscope.model.records import WORST_FIRST, CannotTell
from sglscope.server.status import status_of
from sglscope.storage.findings import worst_moment
from sglscope.storage.history import History

_STYLES = {
    **dict.fromkeys(("critical", "broken", "failing", "failed"), "bold red"),
    **dict.fromkeys(("warning", "degraded", "silent", "missing", "deprecated", "unfinished"), "yellow"),
    **dict.fromkeys(("up", "ok"), "green"),
}
_WIDTH_IN_A_PIPE = 1000  # Piped output is not wrapped, so that grep finds whole sentences.
_MOST_SERVERS = 8

_RANK_HEADS = (
    *(">Rank", "State", ">Run", ">Wait", ">Usage", ">Used", ">Total", ">Capacity"),
    *(">Tok/s", ">Beat", ">Cached"),
)


def console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, highlight=False, width=None if is_terminal else _WIDTH_IN_A_PIPE)


def plain(value: object, style: str = "") -> Text:
    return Text(words.printable(words.UNKNOWN if value is None else str(value)), style)


def state(name: str, otherwise: str = "") -> Text:
    return plain(name, _STYLES.get(name, otherwise))


def say(*parts: Text | str, indent: int = 0, stderr: bool = False) -> None:
    """Print one paragraph, wrapped to the terminal."""
    out = console(stderr)
    paragraph = Text(" ").join(part if isinstance(part, Text) else plain(part) for part in parts)
    for line in paragraph.wrap(out, max(20, out.width - indent)):
        line.rstrip()
        out.print(Text(" " * indent) + line, soft_wrap=True)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def _tables(heads: Sequence[str], groups: Sequence[Sequence[Iterable[object]]]) -> Iterator[Text]:
    """A table for each group of rows, all with the same column widths. A head with ">" is aligned right."""
    columns = (
        Column(Text(head.removeprefix(">")), justify="right" if head[:1] == ">" else "left") for head in heads
    )
    table = Table(*columns, box=None, padding=(0, 0, 0, 2), header_style="dim")
    for row in chain(*groups):
        table.add_row(*(plain(cell, _STYLES.get(str(cell), "")) for cell in row))
    # With unlimited width no cell is folded or cut, so each can be copied whole.
    rendered = Console(width=sys.maxsize).render_lines(table, pad=False)
    lines = (Text.assemble(*((part.text, part.style or "") for part in line)) for line in rendered)
    head = next(lines)
    for rows in groups:
        yield Text("\n").join(line[: len(line.plain.rstrip())] for line in (head, *islice(lines, len(rows))))


def print_table(heads: Sequence[str], rows: Sequence[Iterable[object]]) -> None:
    console().print(next(_tables(heads, [rows])), soft_wrap=True)


def print_moment(history: History, span: Span, zone: tzinfo) -> None:
    """Say which time of a file is shown, and point to a worse one, since a calm end would mislead."""
    said = f"{history.origin.title or 'The fleet'} at {words.clock(span.end, None, zone)} {zone}."
    if (worst := worst_moment(history, *span)) and worst.time < span.end:
        said += (
            f" It was worse before ({worst.finding.rule}): see --to "
            f"'{words.clock(ceil(worst.time), None, zone)}'."
        )
    say(plain(said, "dim"))


def print_status(history: History, at: float | None, zone: tzinfo, can_watch_longer: bool) -> None:
    report, assessment = status_of(history, at), assess(history, at)
    for problem in report["problems"]:
        say(plain(problem, "red"))
    for deployment in report["deployments"]:
        _print_deployment(deployment)
    _print_findings(assessment)
    _print_verdict(assessment, can_watch_longer)
    told = {finding["remedy"] for finding in report["findings"]}
    targets = report["targets"]
    if len(targets) > _MOST_SERVERS:
        targets = sorted(targets, key=lambda target: WORST_FIRST.index(target["service"]["state"]))[
            : _MOST_SERVERS // 2
        ]
    tables = _tables(_RANK_HEADS, [list(map(_rank_row, target["ranks"])) for target in targets])
    for target, table in zip(targets, tables, strict=True):
        facts = (target["version"] and f"SGLang {target['version']}", target["model"], target["role"])
        print()
        about = plain(" · ".join(filter(None, facts)), "dim")
        say(plain(target["name"], "bold"), state(target["state"], "bold red"), about)
        if target["detail"] and target["detail"] not in told:
            say(target["detail"], indent=2)
        if target["ranks"]:
            say("Service:", state(target["service"]["state"]), _service_figures(target["service"]), indent=2)
            console().print(table, soft_wrap=True)
    if len(targets) < len(report["targets"]):
        states = Counter(target["service"]["state"] for target in report["targets"])
        summary = ", ".join(f"{states[name]:,} {name}" for name in WORST_FIRST if states[name])
        print()
        say(f"Those are the worst of {len(report['targets']):,} servers: {summary}. --json has them all.")
    print_callers(report["legacy"], zone)
    _print_undecided(
        history.table(CannotTell, at=at),
        "watching for longer (--for)" if can_watch_longer else "a longer past",
    )


def _print_deployment(deployment: dict[str, Any]) -> None:
    service, (serving, total) = deployment["service"], deployment["replicas"].values()
    facts = [f"{serving:,} of {words.counted(total, 'replica')} serving"] if total is not None else []
    facts += [f"behind {words.some_of(deployment['routers'])}"] * (
        deployment["routers"] not in ([], [deployment["name"]])
    )
    say(
        plain(deployment["name"], "bold"),
        state(service["state"]),
        plain(" · ".join(["deployment", *facts]), "dim"),
    )
    if service["requests"] is not None:
        say("Service:", _service_figures(service), indent=2)
    if service["detail"] and service["state"] != "unknown":
        say(plain(service["detail"], "dim"), indent=2)
    print()


def _print_findings(assessment: Assessment) -> None:
    for part in (part for incident in assessment.incidents for part in incident.parts):
        found, others = part.worst, part.targets[1:]
        say(state(found.severity), plain(part.summary, "bold"))
        if found.impact:
            say(found.message, indent=2)
        likewise = f" Likewise {words.some_of(others)}." if others else ""
        say(found.remedy + likewise, plain(f"({found.rule})", "dim"), indent=2)


def _print_verdict(assessment: Assessment, can_watch_longer: bool) -> None:
    for statement in assessment.unexplained:
        if statement.state == "unknown":
            say(plain(statement.text, "bold"), str(statement.detail or ""))
        else:
            say(
                state(statement.state),
                statement.text + " For the cause, watch for longer with --for." * can_watch_longer,
            )
    if (headline := assessment.headline) and not assessment.unexplained:
        say(headline.text + " No findings." * bool(assessment.verdicts and not assessment.findings))


def _service_figures(service: dict[str, Any]) -> Text:
    if service["requests"] is None:
        return plain(service["detail"] or "", "dim")
    parts = [f"{words.counted(service['requests'], 'request')} in {words.duration(service['window_s'])}"]
    parts += [f"{service['failed']:,} failed"] if service["failed"] is not None else []
    if service["ttft_p90_s"] is not None:
        parts.append(
            f"first token p90 {words.duration(service['ttft_p90_s'])} "
            f"({words.counted(service['first_tokens'], 'request')})"
        )
    if service["output_tokens_per_s"] is not None:
        parts.append(f"{words.number(service['output_tokens_per_s'])} tokens/s")
    return plain(", ".join(parts), "dim")


def _print_undecided(rows: Sequence[CannotTell], more_time: str) -> None:
    rules_by_need = defaultdict(set)
    for row in rows:
        need = more_time if row.wait_s else row.needs
        rules_by_need[need].add(row.rule)
    if rules_by_need:
        print()
    for need, rules in rules_by_need.items():
        say(plain(f"Cannot tell without {need}: {', '.join(sorted(rules))}.", "dim"))


def print_callers(callers: Sequence[dict[str, Any]], zone: tzinfo) -> None:
    groups = defaultdict(list)
    for row in callers:
        groups[row["route"], row["target"], row["state"], row["replacement"]].append(_caller_row(row, zone))
    tables = _tables(("Caller", ">Calls", ">Every", f"Last seen ({zone})", ""), list(groups.values()))
    for (route, target, condition, replacement), table in zip(groups, tables, strict=True):
        print()
        cure = plain(f"(use {replacement})" if replacement else "", "dim")
        say(plain(route, "bold"), f"on {target}:", state(condition), cure)
        console().print(table, soft_wrap=True)


def _caller_row(row: dict[str, Any], zone: tzinfo) -> tuple[object, ...]:
    return (
        row["caller"] or "unknown",
        words.whole(row["calls"]),
        words.duration(row["period_s"]),
        row["last_seen"] and words.clock(datetime.fromisoformat(row["last_seen"]).timestamp(), None, zone),
        " · ".join(filter(None, (row["name"], row["user_agent"], row["fallback"] and "a fallback"))),
    )


def _rank_row(rank: dict[str, Any]) -> tuple[object, ...]:
    kv, throughput = rank["kv"], words.number(rank["gen_throughput"])
    if rank["gen_throughput"] is None and rank["est_throughput"] is not None:
        throughput = f"~{words.number(rank['est_throughput'])}"
    cached = None if kv["resident_tokens"] is None else words.number(sum(kv["resident_tokens"].values()))
    tokens = (rank[name] for name in ("num_used_tokens", "num_total_tokens", "max_total_num_tokens"))
    return (
        *(rank["dp_rank"], rank["state"], rank["num_running_reqs"], rank["num_waiting_reqs"]),
        words.percent(rank["token_usage"]),
        *map(words.number, tokens),
        None if rank["state"] == "silent" else throughput,
        words.duration(rank["heartbeat_age_s"] and round(rank["heartbeat_age_s"])),
        cached and ("" if kv["state"] == "exact" else "~") + cached,
    )
