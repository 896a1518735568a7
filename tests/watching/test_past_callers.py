"""Any range of a log tells of the legacy calls until its end, and is called safe only if it can be."""

from datetime import UTC

import numpy as np
import pytest

import sglscope
from sglscope.config.settings import Settings
from sglscope.dashboard.selection import opening_selection
from sglscope.dashboard.snapshot import snapshot_html
from sglscope.watching.past_logs import open_logs
from tests.dashboard.pages import lines, page_of, words
from tests.support.recordings import Recording
from tests.watching.logs import START, busy, line, read


def call(t):
    return line(t, 'INFO:     10.0.0.7:4100 - "GET /get_load HTTP/1.1" 200 OK')


def opened(folder, log):
    (folder / "a.log").write_text(log)
    return open_logs([str(folder / "a.log")], Settings(log_zone=UTC))


def verdict(store, query):
    return words(page_of(store, f"tab=deprecations&{query}"), "lead")


@pytest.mark.slow
def test_a_range_that_holds_the_calls_shows_them_on_the_page_and_in_its_snapshot(tmp_path):
    store, query = (
        opened(tmp_path, Recording("0.5.20").bytes("server.log").decode()),
        "from=04:41:50&to=04:42:30",
    )
    assert "breaks 2 callers" in verdict(store, query)
    assert np.nanmax(lines(page_of(store, f"tab=deprecations&{query}"), "Legacy calls")["line0"]) > 0
    chosen = opening_selection(store).chosen(query, store)
    html = snapshot_html(store, chosen.end - chosen.window, chosen.end)
    assert "breaks 2 callers" in html
    assert "Safe:" not in html


def test_a_range_is_safe_only_before_the_first_call(tmp_path):
    store = opened(tmp_path, busy(0, 50) + call(50) + busy(50, 200))
    assert "Safe" in verdict(store, f"end={START + 49}")
    assert "breaks 1 caller" in verdict(store, f"end={START + 50}")
    rates = store.series("a", ["legacy_calls_per_min"])
    calls = dict(zip(rates.times - START, rates["legacy_calls_per_min"].ravel(), strict=True))
    assert all(rate == (50 <= time < 110) for time, rate in calls.items())
    assert set(calls.values()) == {0, 1}


def test_no_range_of_a_folded_log_is_safe(tmp_path):
    log = busy(0, 20) + line(20, "last message repeated 9 times") + busy(21, 90)
    assert "Cannot tell" in verdict(opened(tmp_path, log), f"end={START + 60}")


def test_no_server_of_a_joined_log_is_safe_while_one_of_them_is_called(tmp_path):
    logs = {"a": busy(0, 30), "b": call(0) + busy(0, 30)}
    log = "".join(f"{name}-1  | {each}" for name, text in logs.items() for each in text.splitlines(True))
    store = opened(tmp_path, log)
    assert len(store.targets()) == 2
    assert not any("Safe" in verdict(store, f"only=server:{each.name}") for each in store.targets())


@pytest.mark.parametrize("release", ["0.5,21", "0.5.2l", "1.0.1 or so", "0.5.21.1", ""])
def test_a_release_that_does_not_parse_whole_is_refused_wherever_it_is_typed(tmp_path, release):
    with pytest.raises(sglscope.InputError, match="is not a release"):
        read(tmp_path, busy(0, 9)).upgrade_verdict(release)
    if release:
        page = page_of(opened(tmp_path, busy(0, 9) + call(9)), f"tab=deprecations&upgrade_to={release}")
        assert "is not a release" in words(page, "bar")
        assert "Safe" not in words(page)
