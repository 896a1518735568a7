"""The example notebook as an app under `panel serve`."""

import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
from playwright.sync_api import expect

from tests.api.figures import FIGURES, wait_until_all_move
from tests.api.fleets import ROOT
from tests.support.browser import visiting
from tests.support.waiting import wait_patiently


@contextmanager
def panel_serve(folder, name):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--address", "127.0.0.1", "--port", str(port), "--allow-websocket-origin", f"127.0.0.1:{port}"]
    with (log := folder / "log").open("w") as output:
        process = psutil.Popen(
            [sys.executable, "-m", "panel", "serve", name, *address],
            cwd=folder,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        wait_patiently(lambda: "app running at" in log.read_text())
        yield f"http://127.0.0.1:{port}/{name.removesuffix('.ipynb')}", process
        assert "Traceback" not in log.read_text(), log.read_text()
    finally:
        for each in (*process.children(recursive=True), process):
            each.kill()
        process.wait()


def test_panel_serve_makes_an_app_of_the_example_with_one_collector(browser, tmp_path):
    shutil.copytree(ROOT / "notebooks", tmp_path, dirs_exist_ok=True)
    with panel_serve(tmp_path, "6-own-rule.ipynb") as (url, process), visiting(browser, url) as first:
        expect(first.page.locator(".ranks tbody tr")).to_have_count(4)
        fleets = len(process.children())  # Each simulated fleet is a process.
        with visiting(browser, url) as second:
            for page in (first.page, second.page):
                page.wait_for_function(f"{FIGURES}.length === 1")
                wait_until_all_move(page)
            assert len(process.children()) == fleets > 0
        first.page.locator("select").select_option("token_usage")
        first.page.wait_for_function(f"{FIGURES}[0]?.model.title.text === 'token_usage'")
        wait_until_all_move(first.page)
        ranks = first.page.locator(".ranks")
        expect(ranks).not_to_have_text(ranks.text_content())
        assert first.errors == []
