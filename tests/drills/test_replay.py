"""The recordings of one run of the drills, judged again by today's rules."""

from functools import cache
from pathlib import Path

import pytest

from sglscope.model.incidents import QUIET_S
from sglscope.model.records import Finding
from sglscope.watching.collector import Collector
from tests.drills import remedies
from tests.drills.messages import misses, notifier_for
from tests.drills.plan import SESSIONS
from tests.drills.recording import TARGET, Recording
from tests.drills.score import scores
from tests.support.receivers import Webhook

FOLDER = Path(__file__).parents[1] / "data" / "drills"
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
    assert score.misses == []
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


@pytest.mark.slow
@pytest.mark.parametrize("session", [session.name for session in SESSIONS])
def test_each_incident_is_told_once_and_in_time_and_a_healthy_drill_never(session, tmp_path, monkeypatch):
    notifiers, evaluate = [], Collector.evaluate

    def evaluate_and_tell(collector, now):
        evaluate(collector, now)
        if not notifiers:
            notifiers.append(notifier_for(hook, collector.store, tmp_path))
        clock[0] = now
        notifiers[0]()

    monkeypatch.setattr(Collector, "evaluate", evaluate_and_tell)
    recording, clock = Recording.load(FOLDER / f"{session}.json.xz"), [0]
    with Webhook(lambda: clock[0]) as hook:
        store = recording.play()
        # The recording ends with its last drill, before what was found in it has been gone for long enough.
        if recording.spans[-1].name != "killed-scheduler":
            store.put_rows(Finding, TARGET, [])
        clock[0], store.clock = clock[0] + QUIET_S, lambda: clock[0]
        notifiers[0]()
    assert misses(hook.got, recording, store) == []
