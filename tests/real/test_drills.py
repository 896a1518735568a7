"""A few of the drills, live. `make drills` runs them all."""

from dataclasses import replace

import pytest

from tests.drills import remedies, stage
from tests.drills.messages import Inboxes
from tests.drills.plan import SESSIONS
from tests.drills.score import scores, usual_of

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]


def scored(session):
    with Inboxes() as inboxes:
        recording, store = stage.run(session, 1, inboxes)
    found = scores(recording, store)
    assert {each.name: each.misses + each.miscounts for each in found if each.misses + each.miscounts} == {}
    assert inboxes.misses(recording, store) == []
    return recording, found


def named(name, among=SESSIONS):
    return next(each for each in among if each.name == name)


def test_bursts_raise_no_alarm_while_failing_requests_and_a_killed_scheduler_do():
    main = named("main")
    drills = tuple(named(name, main.drills) for name in ("bursts", "failing-requests", "killed-scheduler"))
    _, found = scored(replace(main, drills=drills))
    assert "failing" in named("killed-scheduler", found).states


def test_full_slots_are_named_and_the_flag_that_is_advised_helps():
    session = named("slots")
    recording, found = scored(session)
    score = named("full-slots", found)
    flag = remedies.named_in(score.findings[0])
    assert flag[0] == "--max-running-requests"
    retried, _ = stage.run(remedies.retrial(session, score.name, flag), seed=1)
    assert remedies.hurt_share(retried, usual_of(recording)) <= score.hurt_share / 2
