"""The entries of docs/runbook.md, from the rules. `python -m tests.docs.runbook_page` rewrites them."""

import inspect
import re
from pathlib import Path

from msgspec.structs import asdict

from sglscope.diagnosis.rules import RULES

PATH = Path(__file__).parents[2] / "docs" / "runbook.md"
HEADING = "## The rules\n"


def entry(rule):
    defaults = asdict(rule)

    def with_default(name):
        return f"`{name[1]} = {defaults[name[1]]:g}`" if name[1] in defaults else name[0]

    text = re.sub(r"`(\w+)`", with_default, inspect.getdoc(rule))
    return f"\n### `{rule.id}`\n\n{text}\n"


def page():
    return (
        PATH.read_text(encoding="utf-8").partition(HEADING)[0] + HEADING + "".join(map(entry, RULES.values()))
    )


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
