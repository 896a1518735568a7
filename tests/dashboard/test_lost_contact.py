"""What becomes of a page, and of what was typed into it, when its connection or its login ends."""

import signal

import httpx
from playwright.sync_api import expect

from sglscope.dashboard.snapshot import snapshot_html
from tests.support.browser import visiting
from tests.support.forked import serving
from tests.support.playing import simulated
from tests.support.receivers import Webhook


def menu(page, name):
    return page.locator(".menu", has=page.locator("summary", has_text=name))


def fill(page, name, label, text):
    if menu(page, name).get_attribute("open") is None:
        menu(page, name).locator("summary").click()
    menu(page, name).get_by_label(label).fill(text)


def saved_snapshot(folder):
    store = simulated(5, servers=1, ranks=1).store
    (folder / "a.html").write_text(snapshot_html(store, store.start(), store.now()))
    return folder / "a.html"


def test_what_was_typed_outlasts_a_lost_server_and_the_reload(browser, worker):
    with Webhook() as hook:
        arguments = ("serve", f"a={worker().url}", "--notify", hook.url)
        with serving(*arguments) as first, visiting(browser, first.url) as visit:
            page = visit.page
            fill(page, "Range", "From", "-7m")
            first.process.send_signal(signal.SIGKILL)
            fill(page, "Snapshot", "Note", "For the ticket")
            page.get_by_label("Replace hosts").check()
            page.get_by_role("button", name="Download").click()
            expect(page.get_by_text("sglscope does not answer")).to_be_visible()
            fill(page, "Silence", "Reason", "Load test")
            page.get_by_label("Finding").select_option("backlog")
            page.get_by_role("button", name="Add silence").click()
            expect(menu(page, "Silence")).to_contain_text("not confirmed")
            expect(page.get_by_label("Reason")).to_be_visible()
            fill(page, "Add note", "What happened", "Half a no")

            with serving(*arguments, port=httpx.URL(first.url).port):
                page.wait_for_event("load")
                expect(page.get_by_label("What happened")).to_be_visible()
                expect(page.get_by_label("What happened")).to_have_value("Half a no")
                page.get_by_role("button", name="Add", exact=True).click()
                expect(page.locator(".timeline")).to_contain_text("Half a no")
                expect(page.get_by_label("What happened")).to_have_value("")
                expect(page.get_by_label("Replace hosts")).to_be_checked()
                expect(page.locator("textarea")).to_have_value("For the ticket")
                menu(page, "Silence").locator("summary").click()
                page.get_by_role("button", name="Add silence").click()
                expect(page.locator(".timeline")).to_contain_text("No message is sent about backlog")


def test_a_note_that_is_sent_twice_to_a_held_server_is_added_once(browser, tmp_path):
    with serving("serve", saved_snapshot(tmp_path)) as server, visiting(browser, server.url) as visit:
        page = visit.page
        fill(page, "Add note", "What happened", "Sent twice")
        server.process.send_signal(signal.SIGSTOP)
        try:
            page.keyboard.press("Enter")
            expect(menu(page, "Add note")).to_contain_text("not confirmed")
            page.keyboard.press("Enter")
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(page.get_by_label("What happened")).to_be_hidden()
        fill(page, "Add note", "What happened", "The next")
        page.keyboard.press("Enter")
        expect(page.locator(".timeline")).to_contain_text("The next")
        assert page.locator(".timeline").inner_text().count("Sent twice") == 1


def test_logging_out_ends_the_browsers_other_tabs(browser, tmp_path):
    with (
        serving("serve", saved_snapshot(tmp_path), env={"SGLSCOPE_PASSWORD": "open"}) as server,
        visiting(browser, server.url) as visit,
    ):
        page, other = visit.page, visit.page.context.new_page()
        page.get_by_label("Password").fill("open")
        page.get_by_role("button", name="Log in").click()
        expect(page.locator(".ranks")).to_be_visible()
        other.goto(server.url)
        fill(other, "Add note", "What happened", "Unfinished")
        page.get_by_role("button", name="Log out").click()
        expect(other.get_by_label("Password")).to_be_visible()
        page.reload()
        expect(page.get_by_label("Password")).to_be_visible()
        other.get_by_label("Password").fill("open")
        other.get_by_role("button", name="Log in").click()
        expect(other.get_by_label("What happened")).to_have_value("Unfinished")
