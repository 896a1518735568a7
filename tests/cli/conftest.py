import json
import logging
import os
from typing import NamedTuple

import pytest

from sglscope.cli import invoke


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in os.environ:
        if name.startswith(("SGLANG", "SGLSCOPE", "PANEL_OAUTH", "FORCE_COLOR")):
            monkeypatch.delenv(name)


@pytest.fixture
def cli(capsys, caplog):
    """Runs a command in this process."""
    caplog.set_level(logging.INFO, "sglscope")  # and so puts the level back afterwards

    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            invoke(list(map(str, arguments)))
        return Outcome(exited.value.code, *capsys.readouterr())

    return run
