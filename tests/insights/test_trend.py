from random import Random

import pytest

from sglscope.insights.trend import usage_trend
from tests.diagnosis.scripts import rank, script, watch


def trends(record_at, seconds=300, every_s=5):
    store = watch(script(lambda t: [rank(t), record_at(t)], seconds, every_s=every_s), interval_s=every_s)
    return usage_trend(store, "a")


@pytest.mark.parametrize("every_s", [1, 15])
def test_rising_usage_has_its_pace_and_its_time_to_full(every_s):
    ((dp_rank, trend),) = trends(lambda t: rank(t, usage=0.5 + 0.02 * t / 60), every_s=every_s).items()
    assert dp_rank == 1
    assert (trend.per_minute, trend.full_in_s) == pytest.approx((0.02, 1200))


def test_a_rise_shows_through_noise():
    noise = Random(1)
    found = trends(lambda t: rank(t, usage=0.5 + 0.02 * t / 60 + noise.uniform(-0.02, 0.02)), every_s=1)
    assert found[1].per_minute == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    "record_at",
    [
        lambda t: rank(t, usage=0.3 if t < 150 else 0.7),
        lambda t: rank(t, usage=0.8 - t / 1000),
        lambda t: rank(t, running=round(10 + t / 15), usage=0.2 + t / 750),
    ],
    ids=["step", "fall", "more traffic"],
)
def test_other_shapes_are_no_trend(record_at):
    assert trends(record_at) == {}


def test_a_minute_is_too_short_for_a_trend():
    assert trends(lambda t: rank(t, usage=0.5 + t / 1000), seconds=60) == {}
