from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from sglscope.deprecations.verdict import breaks_in, callers_csv, verdict
from sglscope.model.records import Caller, TargetInfo, Visibility

CALLER = Caller("a", "/get_load", "10.0.0.9", 1, "deprecated", removed_in="0.5.21")


def test_a_caller_breaks_from_the_release_that_removes_its_route():
    assert [breaks_in(CALLER, (0, 5, patch)) for patch in (20, 21, 22)] == [False, True, True]


@pytest.mark.parametrize("change", [{"seen_in": "bridge"}, {"own": True}])
def test_bridged_calls_and_our_own_do_not_break(change):
    assert not breaks_in(replace(CALLER, **change), (1, 0, 1))


def test_safe_is_said_only_of_the_time_in_which_every_server_was_seen():
    since = {"a": 0.0, "b": 3300.0}

    def table(kind, target, at):
        return [Visibility(target, counted_since=since[target])] if kind is Visibility else []

    found = verdict(
        SimpleNamespace(table=table, targets=lambda at: [], now=lambda: 3600.0), list(since), (1, 0, 1)
    )
    assert found.headline == "Safe: no legacy call seen in the last 5 min"


def test_a_flag_that_may_have_been_given_keeps_the_verdict_from_safe():
    server = TargetInfo("a", "", flags="", possible_flags="--cuda-graph-max-bs 32")
    history = SimpleNamespace(
        table=lambda kind, *_: [Visibility("a", counted_since=0.0)] * (kind is Visibility),
        targets=lambda at: [server],
        now=lambda: 300.0,
    )
    assert [verdict(history, ["a"], (0, 5, patch)).outcome for patch in (19, 20)] == ["safe", "unsure"]


def test_a_formula_after_spaces_is_not_run_by_a_spreadsheet():
    assert ",'  =1+1" in callers_csv([replace(CALLER, user_agent="  =1+1")])
