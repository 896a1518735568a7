import pytest
from playwright.sync_api import expect

from tests.support.browser import PATIENCE_MS, chromium

expect.set_options(timeout=PATIENCE_MS)


# Not for the whole session: while Playwright runs, its event loop keeps other tests from starting their own.
@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched
