"""`callers` and `scan`: what an upgrade would break, from logs and from source code."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from sglscope.cli.flags import ConfigFile, Json, LogZone, text

UpgradeTo = Annotated[
    str | None, text("RELEASE", "Exit 1 only if this release of SGLang would break something.")
]


def callers(
    logs: Annotated[
        list[str], Argument(metavar="LOG...", help="A file, a glob or -, with an optional server= in front.")
    ],
    upgrade_to: UpgradeTo = None,
    as_json: Json = False,
    log_timezone: LogZone = None,
    config: ConfigFile = None,
) -> None:
    """Name who calls legacy routes, from logs. Exits 1 if calls fail, or with --upgrade-to if they would."""
    from sglscope.cli import printing
    from sglscope.cli.log_reading import read_logs
    from sglscope.collectors.errors import InputError
    from sglscope.collectors.legacy.listing import callers_json
    from sglscope.collectors.legacy.verdict import breaks_in, judge_calls
    from sglscope.collectors.protocol.releases import NEWEST
    from sglscope.options import named_release, vocabulary_from

    release = named_release(upgrade_to) if upgrade_to else NEWEST
    reading = read_logs(logs, vocabulary_from(config, log_timezone))
    for remark in reading.remarks:
        printing.console(stderr=True).print(printing.plain(remark, "yellow"), soft_wrap=True)
    if not reading.saw_access_line:
        raise InputError("No callers can be named from this.")
    listed = callers_json(reading.rows)
    if as_json:
        printing.print_json(listed | {"remarks": reading.remarks})
    else:
        verdict, out = judge_calls(reading.rows, release), printing.console()
        if verdict:
            out.print(printing.plain(f"{verdict.headline}.", "bold red"), printing.plain(verdict.detail))
        else:
            found = "No caller here would break" if listed["legacy"] else "No legacy call"
            out.print(printing.plain(f"{found} {reading.span}.", "green"))
        if listed["legacy"]:
            out.print()
            printing.print_callers(listed["legacy"])
        if own := sum(row["calls"] for row in listed["own_calls"]):
            out.print(f"\nSet apart: {own:,} of sglscope's own calls.")
    others = [row for row in reading.rows if not row.own]
    if any(breaks_in(row, release) if upgrade_to else row.state == "broken" for row in others):
        raise Exit(1)


def scan(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Source files or folders.")],
    upgrade_to: UpgradeTo = None,
    as_json: Json = False,
    config: ConfigFile = None,
) -> None:
    """Find legacy routes, fields and imports in source code. Exits 1 if the release would break one."""
    from sglscope.cli import printing
    from sglscope.collectors import words
    from sglscope.collectors.legacy.scan import scan as scan_paths
    from sglscope.collectors.protocol.deprecations import LEGACY
    from sglscope.collectors.protocol.releases import NEWEST, format_release
    from sglscope.options import named_release, vocabulary_from

    release = named_release(upgrade_to) if upgrade_to else NEWEST
    table = {legacy.name: legacy for legacy in LEGACY} | dict(vocabulary_from(config, None).routes)
    result = scan_paths(paths, table.values())
    breaking = [use for use in result.uses if use.legacy.breaks_in(release)]
    for path, reason in result.skipped:
        print(printing.plain(f"Skipped {path}: {reason}."), file=sys.stderr)
    if as_json:
        uses = [
            {
                "path": use.path,
                "line": use.line,
                "name": use.legacy.name,
                "removed_in": use.legacy.removed_in and format_release(use.legacy.removed_in),
                "replacement": use.legacy.replacement,
                "cell": use.cell,
                "text": use.text,
                "breaks": use.legacy.breaks_in(release),
            }
            for use in result.uses
        ]
        skipped = [{"path": path, "reason": reason} for path, reason in result.skipped]
        printing.print_json({"uses": uses, "files": result.files, "skipped": skipped})
    else:
        printing.print_uses(result.uses, release)
        found = f"{words.count(len(result.uses), 'legacy use')} in {words.count(result.files, 'source file')}"
        printing.console().print(f"{found}; {format_release(release)} breaks {len(breaking):,}.")
    if breaking:
        raise Exit(1)
