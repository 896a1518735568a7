import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglscope.dashboard.selection import Rank, Selection

NOW = 1_767_225_600.0
NAMES = st.text(st.characters(codec="utf-8"), min_size=1, max_size=20)


@pytest.mark.slow
@settings(derandomize=True, deadline=None)
@given(
    st.builds(
        Selection,
        tab=st.sampled_from(["overview", "kv"]),
        window=st.integers(5, 86_400),
        end=st.none() | st.integers(1, int(NOW)),
        only=NAMES,
        rank=st.none() | st.builds(Rank, NAMES, st.integers(0, 1023)),
        all_rows=st.booleans(),
    )
)
def test_the_url_holds_the_whole_view(selection):
    assert Selection().changed(selection.query, NOW) == selection


def test_the_usual_view_has_an_empty_query():
    assert Selection().query == ""


def test_a_change_keeps_what_it_does_not_name_and_resets_what_it_leaves_empty():
    before = Selection(tab="kv", window=300, end=NOW - 5)
    assert before.changed("end=&only=server:a", NOW) == Selection(tab="kv", window=300, only="server:a")


@pytest.mark.parametrize(
    "query", ["window=nan", "window=-5", "end=inf", "end=1e99", "rank=a/b", "start=x", "x=1"]
)
def test_a_mangled_link_opens_the_usual_view(query):
    assert Selection().changed(query, NOW) == Selection()


def test_a_range_from_the_picker_is_in_utc_and_may_be_given_backwards():
    expected = Selection(window=600, end=NOW - 3000)
    assert Selection().changed("start=2025-12-31T23:00&end=2025-12-31T23:10:00", NOW) == expected
    assert Selection().changed("end=2025-12-31T23:00&start=2025-12-31T23:10:00", NOW) == expected
