"""Reports for a terminal. Text from servers and logs is printed as text, never as markup or control codes."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sglscope.collectors import words
from sglscope.collectors.legacy.scan import Use
from sglscope.collectors.protocol.releases import Release, format_release

STYLES = {
    **dict.fromkeys(("critical", "broken", "breaks"), "bold red"),
    **dict.fromkeys(("warning", "silent", "missing", "blind"), "bold yellow"),
    **dict.fromkeys(("up", "ok", "safe"), "green"),
}
_WIDTH_IN_A_PIPE = 200


def console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, highlight=False, width=None if is_terminal else _WIDTH_IN_A_PIPE)


def plain(value: object, style: str = "") -> Text:
    text = words.UNKNOWN if value is None else str(value)
    return Text("".join(letter if letter.isprintable() else "?" for letter in text), style)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A head that begins with ">" is aligned right."""
    table = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), header_style="bold"
    )
    for head in heads:
        table.add_column(head.lstrip(">"), justify="right" if head[0] == ">" else "left", overflow="fold")
    for row in rows:
        table.add_row(*(plain(cell, STYLES.get(str(cell), "")) for cell in row))
    console().print(table)


def print_status(report: dict[str, Any]) -> None:
    out = console()
    for problem in report["problems"]:
        out.print(plain(problem, "red"))
    for finding in report["findings"]:
        out.print(
            plain(finding["severity"], STYLES.get(finding["severity"], "")), plain(finding["message"], "bold")
        )
        out.print(plain(f"  {finding['remedy']} ({finding['rule']})"))
    if not report["findings"]:
        out.print("No findings." if report["targets"] else "No server was found.")
    told = {finding["target"] for finding in report["findings"] if finding["rule"] == "unreachable"}
    out.print()
    for target in report["targets"]:
        facts = [
            target["version"] and f"SGLang {target['version']}",
            target["model"],
            target["role"],
            target["source"],
        ]
        state = plain(target["state"], STYLES.get(target["state"], "bold red"))
        out.print(plain(target["name"], "bold"), state, plain(" · ".join(filter(None, facts)), "dim"))
        if target["detail"] and target["name"] not in told:
            out.print(plain(f"  {target['detail']}"))
    if ranks := [_rank_row(target["name"], rank) for target in report["targets"] for rank in target["ranks"]]:
        out.print()
        heads = (
            "Server",
            ">Rank",
            "State",
            ">Run",
            ">Wait",
            ">Usage",
            ">Used",
            ">Total",
            ">Cap",
            ">Tok/s",
            ">Beat",
            ">Cached",
        )
        print_table(heads, ranks)
    if report["legacy"]:
        out.print()
        print_callers(report["legacy"])
    if untold := sorted({row["rule"] for row in report["cannot_tell"]}):
        out.print()
        out.print(
            plain(
                f"Cannot tell: {', '.join(untold)}. --json says what each needs; most need a longer --for.",
                "dim",
            )
        )


def print_callers(rows: Iterable[dict[str, Any]]) -> None:
    print_table(
        ("Caller", "Route", "Server", "State", ">Calls", "Period", "Last seen (UTC)", "Use instead"),
        (
            (
                " ".join(filter(None, (row["caller"] or "unknown", row["name"], row["user_agent"]))),
                row["route"],
                row["target"],
                row["state"],
                words.whole(row["calls"]),
                row["period_s"] and f"every {words.duration(row['period_s'])}",
                row["last_seen"] and row["last_seen"].replace("T", " ").rstrip("Z"),
                row["replacement"],
            )
            for row in rows
        ),
    )


def print_uses(uses: Sequence[Use], release: Release) -> None:
    """Each legacy name once, with its migration and the places that use it."""
    out = console()
    for legacy in dict.fromkeys(use.legacy for use in uses):
        fate = f"gone from {format_release(legacy.removed_in)}" if legacy.removed_in else "deprecated"
        out.print(
            plain(legacy.name, "bold"), plain(fate, "bold red" if legacy.breaks_in(release) else "yellow")
        )
        for use in uses:
            if use.legacy == legacy:
                cell = f" (cell {use.cell})" if use.cell else ""
                out.print(plain(f"  {use.path}:{use.line}{cell}", "cyan"), plain(use.text), soft_wrap=True)
        out.print(plain(f"  {legacy.migration}", "dim"), end="\n\n")


def _rank_row(server: str, rank: dict[str, Any]) -> tuple[object, ...]:
    kv, throughput = rank["kv"], words.number(rank["gen_throughput"])
    if rank["gen_throughput"] is None and rank["est_throughput"] is not None:
        throughput = f"~{words.number(rank['est_throughput'])}"
    cached = None if kv["resident_tokens"] is None else words.number(sum(kv["resident_tokens"].values()))
    return (
        *(server, rank["dp_rank"], rank["state"], rank["num_running_reqs"], rank["num_waiting_reqs"]),
        words.percent(rank["token_usage"]),
        *(
            words.number(rank[name])
            for name in ("num_used_tokens", "num_total_tokens", "max_total_num_tokens")
        ),
        throughput,
        None if rank["heartbeat_age_s"] is None else f"{rank['heartbeat_age_s']:.0f} s",
        cached and ("" if kv["state"] == "exact" else "~") + cached,
    )
