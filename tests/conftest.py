import gc
import json
import logging
import signal
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import hypothesis
import pytest
from playwright.sync_api import expect

from sglscope.cli import invoke
from sglscope.config.settings import Settings
from sglscope.model.targets import parse_target
from sglscope.storage.snapshot.embedding import embed
from sglscope.watching.collector import Collector
from tests.support.browser import PATIENCE_MS, chromium
from tests.support.replies import loads_body
from tests.support.scripted_server import ScriptedServer, reply

expect.set_options(timeout=PATIENCE_MS)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would every command that the tests send one to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _state_home(tmp_path_factory):
    """Keeps the tests' logins out of the developer's own state folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _no_guessed_ports(monkeypatch):
    """A test talks only to ports that it has opened, so one about the search gives the ports itself."""
    monkeypatch.setattr("sglscope.collectors.routers.scraper.likely_metrics_ports", lambda _: [])


# Not for the whole session: while Playwright runs, its event loop keeps other tests from starting their own.
@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("outside")
    # The files that start other processes take longest, so parallel workers have to begin with them.
    long = {item.path for item in items if item.get_closest_marker("outside")}
    items.sort(key=lambda item: item.path not in long)


def pytest_collection(session):
    """Imports make many objects and little garbage. The parent of parallel workers imports no tests."""
    if not session.config.pluginmanager.has_plugin("dsession"):
        gc.disable()


def pytest_collection_finish():
    """As the server does: walking through all that was imported would take a tenth of the tests' time."""
    gc.freeze()
    gc.enable()


@pytest.fixture
def enter():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def worker(enter):
    return lambda body=loads_body: enter(ScriptedServer({"/v1/loads": reply(body)}))


@pytest.fixture
def collect(enter):
    """Start a quick collector. `options` are those of every target."""

    def collect(*addresses, options=None, **settings):
        targets = tuple(replace(parse_target(address), **options or {}) for address in addresses)
        quick = {"interval_s": 0.1, "discovery_interval_s": 0.1, "metrics_interval_s": 0.2, "timeout_s": 10}
        return enter(Collector(Settings(targets, **quick | settings)))

    return collect


@pytest.fixture
def data_only(monkeypatch):
    """Snapshots hold their data and no charts, which take a second to draw."""
    monkeypatch.setattr(
        "sglscope.dashboard.snapshot.report_html", lambda data, *_: f"<!DOCTYPE html>\n{embed(data)}"
    )


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, caplog):
    """Runs a command in this process."""
    caplog.set_level(logging.INFO, "sglscope")  # and so puts the level back afterwards

    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            invoke(list(map(str, arguments)))
        return Outcome(exited.value.code, *capsys.readouterr())

    return run
