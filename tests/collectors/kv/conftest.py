from contextlib import ExitStack, closing

import pytest

from sglscope.collectors.kv import subscriber
from tests.collectors.kv.events import Harness
from tests.collectors.kv.publisher import Publisher
from tests.collectors.kv.watch import Watch


@pytest.fixture(autouse=True)
def quick_writes(monkeypatch):
    monkeypatch.setattr(subscriber, "WRITE_EVERY_S", 0.05)


@pytest.fixture
def watch():
    with closing(Watch()) as running:
        yield running


@pytest.fixture
def publishers():
    """Makes publishers, and closes them after the test."""
    with ExitStack() as stack:
        yield lambda *endpoints, **options: stack.enter_context(closing(Publisher(*endpoints, **options)))


@pytest.fixture
def publisher(publishers):
    return publishers()


@pytest.fixture
def harness():
    return Harness().add()
