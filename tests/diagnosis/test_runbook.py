import re
from pathlib import Path

import msgspec
import pytest

from sglscope.diagnosis.rules import RULE_IDS, Thresholds
from tests.docs.runbook_page import page

RUNBOOK = (Path(__file__).parents[2] / "docs" / "runbook.md").read_text(encoding="utf-8")


def test_the_runbook_has_the_words_of_the_rules():
    assert page() == RUNBOOK, "Run `python -m tests.docs.runbook_page`."


def test_the_runbook_has_every_rule_in_order():
    assert tuple(re.findall(r"^### `(.+)`$", RUNBOOK, re.MULTILINE)) == RULE_IDS


def test_the_runbook_gives_every_threshold_with_its_default():
    documented = {(name, float(value)) for name, value in re.findall(r"`(\w+) = ([\d.]+)`", RUNBOOK)}
    assert documented == set(msgspec.structs.asdict(Thresholds()).items())


@pytest.mark.parametrize(
    "table",
    [
        {"silent_s": 0},
        {"silent_s": float("nan")},
        {"kv_full_usage": 90},
        {"failed_polls": 0},
        {"slient_s": 5},
    ],
)
def test_a_bad_threshold_is_refused_by_name(table):
    with pytest.raises(msgspec.ValidationError, match=next(iter(table))):
        msgspec.convert(table, Thresholds)
