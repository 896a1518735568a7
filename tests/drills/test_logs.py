"""The drills again, from the server's log alone."""

import pytest

from tests.drills.estimates import TOLERANCE, estimates
from tests.drills.plan import SESSIONS
from tests.drills.recording import Recording
from tests.support.recordings import DATA
from tests.watching import logs

pytestmark = pytest.mark.slow

# These leave no line: a client that leaves a stream, and a rank with no queue that stops beside another.
UNSEEN = {"clients-give-up", "held-scheduler"}


@pytest.mark.parametrize("session", [session.name for session in SESSIONS])
def test_the_log_gives_the_schedulers_counts_and_each_cause_that_it_can_show(session, tmp_path):
    recording = Recording.load(DATA / "drills" / f"{session}.json.xz")
    fleet = logs.read(tmp_path, recording.log)
    assert logs.counted_from_log(fleet) == logs.counted_by_scheduler(recording.counters)
    warnings = fleet.findings().query("severity != 'info'")
    # A finding's onset is dated back by up to the window that showed it, so its middle places it best.
    lasted = warnings.until.fillna(fleet.frame().time.max()) - warnings.since
    middles = (warnings.since + lasted / 2).map(lambda time: time.timestamp())
    for span in recording.spans:
        rules = {
            rule for time, rule in zip(middles, warnings.rule, strict=True) if span.start <= time < span.end
        }
        assert (span.name, rules) == (span.name, set() if span.name in UNSEEN else set(span.causes[:1]))


# Before the scheduler has them, requests leave no line: in a pause, or while the scheduler is held.
UNTIMED = UNSEEN | {"pause", "killed-scheduler"}


@pytest.mark.parametrize("session", [session.name for session in SESSIONS])
def test_the_log_gives_the_figures_of_the_clients(session, tmp_path):
    recording = Recording.load(DATA / "drills" / f"{session}.json.xz")
    drills = estimates(recording)
    assert drills
    for name in drills.keys() - UNTIMED:
        assert len(drills[name]) >= (3 if session == "pd-decode" else 5)
        for figure, (ours, theirs) in drills[name].items():
            stamp_s = 1 if figure == "ttft_p99_s" else 0  # A log's time stamps have whole seconds.
            assert ours == pytest.approx(theirs, rel=TOLERANCE, abs=stamp_s), (name, figure)
