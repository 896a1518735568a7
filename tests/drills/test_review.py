"""The review and the verdicts on deploys, against what the clients of real SGLang got."""

from functools import cache

import pytest

from tests.drills import deploys, review
from tests.drills.deployments import test_replay as of_deployments
from tests.drills.recording import Recording
from tests.drills.test_replay import FOLDER

pytestmark = pytest.mark.slow
SOURCES = {
    "recorded": lambda _, store: review.recorded(store),
    "thinned": lambda _, store: review.thinned(store),
    "prometheus": lambda recording, _: review.in_prometheus(recording),
}


@cache
def played(session):
    recording = Recording.load(FOLDER / f"{session}.json.xz")
    return recording, deploys.replayed(recording)


@pytest.mark.parametrize(
    "source", ["recorded", "thinned", pytest.param("prometheus", marks=pytest.mark.outside)]
)
@pytest.mark.parametrize("session", ["main", "queue", "deploys"])
def test_shares_are_within_two_points_and_tokens_within_two_percent(session, source):
    recording, store = played(session)
    with SOURCES[source](recording, store) as history:
        off = review.errors(history, recording.requests)
    if session == "deploys":
        # The client knows only each request's mean time per token, which hides the pauses for small chunks.
        del off["itl_p90"]
    assert review.misses(off) == {}


def test_the_score_fails_a_review_that_leaves_out_the_time_between_two_launches(monkeypatch):
    monkeypatch.setattr("sglscope.measurement.outages.Outages.of", lambda *_: [])
    recording, store = played("deploys")
    assert review.misses(review.errors(store, recording.requests))["errors"] > 20


def test_worse_flags_are_called_worse_by_name_and_the_same_flags_never():
    verdicts = deploys.verdicts(*played("deploys"))
    assert deploys.misses(verdicts) == []
    assert sum(not launch.flags and launch.name.startswith("same") for launch in verdicts) == 5
    assert [deploy.changes for deploy in verdicts.values() if deploy.outcome == "worse"] == [
        "--max-running-requests 8 → 2",
        "--chunked-prefill-size 512 → 16",
    ]


@pytest.mark.parametrize("session", ["replicas", "prefill-decode", "two-nodes"])
def test_a_deployments_availability_and_whole_answers_are_within_two_points(session):
    """Its other figures are those of the servers, and docs/review.md says how far they are off."""
    off = review.errors(of_deployments.played(session), of_deployments.recorded(session).requests)
    assert review.misses({name: off[name] for name in ("errors", "e2e_p90")}) == {}
