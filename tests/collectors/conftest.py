from contextlib import ExitStack
from dataclasses import replace

import pytest

from sglscope.config.settings import Settings
from sglscope.model.targets import parse_target
from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.thread import FleetThread
from sglscope.watching.collector import Collector
from tests.support.scripted_server import ScriptedServer


@pytest.fixture
def resources():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(resources):
    return lambda routes=None, **options: resources.enter_context(ScriptedServer(routes, **options))


@pytest.fixture
def simulate(resources):
    """A fleet of one server, gpu-a."""
    return lambda **spec: resources.enter_context(FleetThread(FleetSpec(1, 2, kv_events=False, **spec)))


@pytest.fixture
def watch(resources):
    """Start a quick collector on targets named a and b, and return its store."""

    def watch(*urls, timeout_s=10, **options):
        targets = tuple(
            replace(parse_target(url), name=name, **options) for name, url in zip("ab", urls, strict=False)
        )
        settings = Settings(targets, interval_s=0.05, metrics_interval_s=0.2, timeout_s=timeout_s)
        return resources.enter_context(Collector(settings)).store

    return watch
