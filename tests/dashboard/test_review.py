"""The review at the top of a long window, on the page and in a snapshot."""

import threading

import pytest
from playwright.sync_api import expect

from sglscope.dashboard.snapshot import snapshot_html
from sglscope.dashboard.views import review
from sglscope.sources.files import open_history
from tests.dashboard.pages import page_of, tick, words
from tests.dashboard.test_phone import PHONE, cut_off
from tests.insights.test_review import WEEK
from tests.support.browser import visiting
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow
HEADLINE = "chat answered about 99.45% of"


def test_a_paused_page_does_not_wait_for_its_review_and_shows_it_once_it_is_made(monkeypatch):
    may_finish, make = threading.Event(), review._card
    monkeypatch.setattr(review, "_card", lambda *arguments: may_finish.wait(20) and make(*arguments))
    page = page_of(open_history(WEEK))
    assert words(page, "lead").startswith("Review Adding up")
    may_finish.set()
    wait_for(lambda: tick(page) or HEADLINE in words(page, "lead"))
    assert "9 h not watched" in words(page, "lead")
    assert "The last deploy: gpu-a, gpu-b, 2026-01-07 10:05:00: Better after" in words(page, "lead")
    page.change("window=3600")
    assert "Review" not in words(page, "lead")


def test_a_snapshot_begins_with_it_and_fits_a_phone(browser, tmp_path):
    week = open_history(WEEK)
    (path := tmp_path / "week.html").write_text(
        snapshot_html(week, week.start(), week.now()), encoding="utf-8"
    )
    with visiting(browser, path.as_uri(), **PHONE) as visit:
        page = visit.page
        card = page.locator("#overview .card").first
        expect(card).to_contain_text(HEADLINE)
        card.locator("summary").click()
        expect(card.get_by_text("Sat 2026-01-10").first).to_be_visible()
        assert cut_off(page, "the review") == []
