import os

import pytest


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in os.environ:
        if name.startswith(("SGLANG", "SGLSCOPE", "PANEL_OAUTH", "FORCE_COLOR")):
            monkeypatch.delenv(name)
