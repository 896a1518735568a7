import ast
from pathlib import Path
from string import Formatter

import pytest

from sglscope.model.messages import WORDS, from_words, in_words, message
from sglscope.model.records import Event

ROOT = Path(__file__).parents[2]


def calls_in_the_source():
    """The codes that each call of `message` can give, and the names of its values."""
    for path in (path for folder in ("collectors", "sglscope") for path in (ROOT / folder).rglob("*.py")):
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(call, ast.Call) and getattr(call.func, "id", None) == "message":
                texts = (getattr(node, "value", None) for node in ast.walk(call.args[0]))
                yield from (
                    (text, {each.arg for each in call.keywords}) for text in texts if isinstance(text, str)
                )


@pytest.mark.slow
def test_every_message_that_the_source_makes_can_be_put_in_words():
    calls = list(calls_in_the_source())
    assert len(calls) > 50
    for code, names in calls:
        assert {name for _, name, _, _ in Formatter().parse(WORDS[code]) if name} <= names, code


def test_a_message_is_stored_as_words_and_comes_back_as_a_code():
    said = message("elsewhere", url="http://a").followed_by(message("restarted-as", version="{0}"))
    fields = in_words(Event(1, "a", "gap", said))
    assert fields["message"] == "At http://a: Restarted as {0}"
    assert Event(**from_words(fields)).message == said


@pytest.mark.parametrize("coded", [{"code": "of-a-later-release"}, {"code": "no-reply"}, 7, {"values": {}}])
def test_the_stored_words_stand_where_a_code_cannot_be_read(coded):
    assert from_words({"message": "Words.", "codes": {"message": coded}}) == {"message": "Words."}
