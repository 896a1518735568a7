from datetime import UTC, datetime, timedelta

import pytest

from sglscope.common.errors import InputError
from sglscope.common.times import Range, Span, parse_zone, time_within

BERLIN = parse_zone("europe/berlin")


def at(text):
    return datetime.fromisoformat(f"2026-{text}+00:00").timestamp()


NIGHT = Span(at("01-04T22:00"), at("01-05T03:00"))
WEEK = Span(at("01-01T00:00"), at("01-08T02:20"))


@pytest.mark.parametrize(
    ("data", "asked", "start", "end"),
    [
        (NIGHT, Range("02:10", "02:40"), "01-05T02:10", "01-05T02:40"),
        (NIGHT, Range("02:10", "02:40", BERLIN), "01-05T01:10", "01-05T01:40"),
        (NIGHT, Range("23:00", "1am"), "01-04T23:00", "01-05T01:00"),
        (NIGHT, Range("21:00", "04:00"), "01-04T22:00", "01-05T03:00"),
        (NIGHT, Range("-2h", "now"), "01-05T01:00", "01-05T03:00"),
        (NIGHT, Range(None, "90 min ago"), "01-04T22:00", "01-05T01:30"),
        (NIGHT, Range("2026-01-05T01:00Z", "2026-01-05 03:00", BERLIN), "01-05T01:00", "01-05T02:00"),
        (NIGHT, Range("02:00 UTC+2", "02:00 UTC", BERLIN), "01-05T00:00", "01-05T02:00"),
        (NIGHT, Range("Jan 4 23:00", "5.1.2026 01:00"), "01-04T23:00", "01-05T01:00"),
        (NIGHT, Range(datetime(2026, 1, 5, 1), int(at("01-05T02:00")), BERLIN), "01-05T00:00", "01-05T02:00"),
        (WEEK, Range("02:10"), "01-08T02:10", "01-08T02:20"),
        (WEEK, Range("02:10", "02:40"), "01-07T02:10", "01-07T02:40"),
        (WEEK, Range("2026-01-03 23:00", "01:00"), "01-03T23:00", "01-04T01:00"),
        (WEEK, Range("23:00", "2026-01-03 01:00"), "01-02T23:00", "01-03T01:00"),
        # In that night, Berlin's clocks showed 02:30 twice.
        (
            Span(at("10-24T22:00"), at("10-25T03:00")),
            Range("02:30", None, BERLIN),
            "10-25T01:30",
            "10-25T03:00",
        ),
    ],
)
def test_a_range_is_found_in_the_data(data, asked, start, end):
    assert asked.within(data) == (at(start), at(end))


def test_yesterday_goes_by_the_calendar_even_for_a_file_that_ended_then():
    midnight = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    data = Span((midnight - timedelta(3)).timestamp(), midnight.timestamp() - 60)
    assert Range("yesterday 23:00").within(data).start == midnight.timestamp() - 3600


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (Range("02:40", "02:10"), "must end after it starts"),
        (Range("-1h", "-2h"), "must end after it starts"),
        (Range("05:00", "06:00"), "no data from 2026-01-05 05:00:00 to 2026-01-05 06:00:00"),
        (Range("2026-02-01"), "no data after 2026-02-01"),
        (Range(None, "2025-02-01"), "no data before 2025-02-01"),
        *(
            (Range(bad), "is not a time")
            for bad in ("soon", "", "5", "2h", "25:00", "02:10 CST", "monday 02:00", "-x", 300, float("nan"))
        ),
    ],
)
def test_an_error_says_what_the_data_covers(asked, words):
    with pytest.raises(InputError, match=f"{words}.*covers 2026-01-04 22:00:00 to 2026-01-05 03:00:00 UTC"):
        asked.within(NIGHT)


def test_one_time_has_to_lie_in_the_data():
    assert time_within("23:30", NIGHT, UTC) == at("01-04T23:30")
    with pytest.raises(InputError, match="no data at 2026-01-05 03:30"):
        time_within("03:30", NIGHT, UTC)
