"""Real runs of SGLang under other loads, and with other flags, judged as if a deploy lay between them."""

from functools import cache
from itertools import permutations

import pytest

from sglscope.common.times import Span
from sglscope.insights.deploys import judge, profile
from tests.drills import test_replay, tuning
from tests.drills.recording import TARGET, Recording

pytestmark = pytest.mark.slow


def whole(name):
    return profile(store := tuning.watched(name), TARGET, Span(store.start(), store.now()))


@cache
def drills(name, folder=tuning.FOLDER):
    recording = Recording.load(folder / f"{name}.json.xz")
    store = recording.play()
    return {span.name: profile(store, TARGET, Span(span.start, span.end)) for span in recording.spans}


def test_fewer_slots_are_worse_and_more_are_better():
    assert judge(whole("8-slots"), whole("2-slots"), has_changed=True).outcome == "worse"
    assert judge(whole("2-slots"), whole("8-slots-again"), has_changed=True).outcome == "better"


def test_the_same_run_twice_is_alike():
    assert judge(whole("8-slots"), whole("8-slots-again"), has_changed=True).outcome == "alike"


@pytest.mark.parametrize(
    ("session", "names"),
    [
        ("slots", ("short-full", "short", "long-full", "long")),
        ("memory", ("prompts-full", "prompts", "outputs-full", "outputs")),
        ("compute", ("prefill-full", "prefill")),
        ("compute", ("decode-full", "decode")),
        ("slots-new", ("few-full", "few", "at-objective")),
        ("main", ("near-capacity", "bursts", "pinned-rank", "ramp")),
    ],
)
def test_another_load_on_the_same_server_is_neither_better_nor_worse(session, names):
    runs = drills(session, test_replay.FOLDER) if session == "main" else drills(session)
    assert all(runs[name].is_enough for name in names)
    outcomes = {(a, b): judge(runs[a], runs[b], has_changed=True).outcome for a, b in permutations(names, 2)}
    assert {pair: outcome for pair, outcome in outcomes.items() if outcome in ("worse", "better")} == {}
