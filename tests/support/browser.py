"""Chromium. `python -m tests.support.browser` fetches one if there is none."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from playwright.sync_api import Page, sync_playwright

from tests.support.waiting import PATIENCE_S

# The headless shell is the same engine without the windows, and needs a second less for each page.
_NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
_QUIET = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
)
_FEATURES_OFF = (
    # Hidden pages and a spare process, which cost each context a second of CPU.
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "PreloadTopChromeWebUI", "SpareRendererForSitePerProcess"),
    # Our flag replaces Playwright's, so this repeats what keeps the browser steady and off the network.
    *("AvoidUnnecessaryBeforeUnloadCheckSync", "AvoidCorsURLLoaderRestartOnRedirect", "PaintHolding"),
    *("DestroyProfileOnBrowserClose", "HttpsUpgrades", "HttpsFirstBalancedModeAutoEnable", "MediaRouter"),
    *("AimEnabled", "LensOverlay", "NetworkTimeServiceQuerying", "OptimizationHints", "PreconnectToSearch"),
)
PATIENCE_MS = PATIENCE_S * 1000


def on_path():
    return next(filter(None, map(shutil.which, _NAMES)), None)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        flags = [*_QUIET, f"--disable-features={','.join(_FEATURES_OFF)}"]
        browser = playwright.chromium.launch(executable_path=on_path(), args=flags)
        yield browser
        browser.close()


@dataclass
class Visit:
    page: Page
    errors: list = field(default_factory=list)  # from the console
    requests: list = field(default_factory=list)  # over a network
    strays: list = field(default_factory=list)  # those to another origin, which are blocked


@contextmanager
def visiting(browser, url, **context_options):
    context = browser.new_context(**{"viewport": {"width": 1280, "height": 720}, **context_options})
    context.set_default_timeout(PATIENCE_MS)
    visit = Visit(context.new_page())

    def is_stray(address):
        return address.startswith("http") and urlsplit(address)[:2] != urlsplit(url)[:2]

    def block(route):
        visit.strays.append(route.request.url)
        route.abort()

    context.route(is_stray, block)
    visit.page.on("request", lambda sent: sent.url.startswith("http") and visit.requests.append(sent.url))
    visit.page.on("console", lambda message: message.type == "error" and visit.errors.append(message.text))
    visit.page.on("pageerror", lambda error: visit.errors.append(str(error)))
    try:
        visit.page.goto(url)
        yield visit
    finally:
        context.close()


def _fetch():
    if on_path():
        return
    if hasattr(os, "geteuid") and os.geteuid() == 0 and shutil.which("apt-get"):
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        subprocess.run(["apt-get", "install", "-y", "-qq", "chromium-headless-shell"], check=True)
    else:
        subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)


if __name__ == "__main__":
    _fetch()
