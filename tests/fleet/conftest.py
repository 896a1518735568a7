from contextlib import ExitStack
from dataclasses import replace

import pytest

from sglscope.collectors.collector import Collector
from sglscope.collectors.settings import Settings
from sglscope.collectors.targets import parse_target
from tests.support.replies import loads_body
from tests.support.scripted_server import ScriptedServer, reply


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
