"""The recordings of one run of the drills, judged again by today's rules."""

from functools import cache
from pathlib import Path

import pytest

from tests.drills import remedies
from tests.drills.plan import SESSIONS
from tests.drills.recording import Recording
from tests.drills.score import scores

FOLDER = Path(__file__).parents[1] / "data" / "drills"
KNOWN_MISSES = {"ramp": ["found after 39 s"]}  # docs/drills.md says why.
DRILLS = [
    (session.name, name)
    for session in SESSIONS
    for name in ("start-up", *(drill.name for drill in session.drills))
]


@cache
def scored(session, **options):
    recording = Recording.load(FOLDER / f"{session}.json.xz")
    return {score.name: score for score in scores(recording, recording.play(**options))}


@pytest.mark.parametrize(("session", "drill"), DRILLS)
def test_the_verdict_and_the_counts_agree_with_the_clients(session, drill):
    score = scored(session)[drill]
    assert score.misses == KNOWN_MISSES.get(drill, [])
    assert score.miscounts == []


@pytest.mark.parametrize(
    ("session", "drill", "flag"),
    [("slots", "full-slots", "--max-running-requests"), ("pool", "full-pool", "--max-total-tokens")],
)
def test_the_remedy_names_the_flag_that_was_set_too_low(session, drill, flag):
    assert remedies.named_in(scored(session)[drill].findings[0])[0] == flag


@pytest.mark.parametrize(("session", "drill"), [("slots", "full-slots"), ("pool", "full-pool")])
def test_a_queue_is_judged_without_metrics_too(session, drill):
    assert scored(session, kinds=("server_info", "loads", "timeout"))[drill].misses == []


def test_the_score_fails_a_judge_that_sees_nothing():
    score = scored("slots", kinds=("server_info",))["full-slots"]
    assert score.misses == ["not found"]
    assert len(score.miscounts) == 2
