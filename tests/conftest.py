import gc
import signal

import pytest
from playwright.sync_api import expect

from tests.support.browser import PATIENCE_MS, chromium

expect.set_options(timeout=PATIENCE_MS)
# A shell's background job ignores Ctrl-C, and so would every command that the tests send one to.
signal.signal(signal.SIGINT, signal.default_int_handler)


# Not for the whole session: while Playwright runs, its event loop keeps other tests from starting their own.
@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def pytest_collection_modifyitems(items):
    """The files with a browser take longest, so parallel workers have to start on them."""
    slow = {item.path for item in items if "browser" in item.fixturenames}
    items.sort(key=lambda item: item.path not in slow)


def pytest_collection_finish():
    """As the server does: walking through all that was imported would take a tenth of the tests' time."""
    gc.collect()
    gc.freeze()
