"""The real command, in a new interpreter."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support.waiting import wait_patiently

COMMAND = [sys.executable, "-m", "sglscope"]


def run(*arguments, env=None, **options):
    """A command that ends by itself."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment(env), check=False, **options
    )


@dataclass(frozen=True)
class Running:
    url: str  # ends in a slash
    process: subprocess.Popen
    output_path: Path

    @property
    def output(self):
        return self.output_path.read_text()

    def get(self, route, **options):
        return httpx.get(self.url + route, trust_env=False, timeout=60, **options)

    def status(self):
        return self.get("api/status").raise_for_status().json()


def _start(arguments, env, path):
    with path.open("w") as output:
        command = [*COMMAND, *arguments]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env)


@contextmanager
def serving(*arguments, port=0, env=None, start=_start):
    """`serve`, `demo` or `collect`, once it listens."""
    with tempfile.TemporaryDirectory(prefix="sglscope-test-") as folder:
        path = Path(folder, "output")
        process = start([*map(str, arguments), "--port", str(port)], environment(env), path)

        def address():
            assert process.poll() is None, path.read_text()
            return re.search(r"sglscope is at (\S+/)", path.read_text())

        try:
            yield Running(wait_patiently(address)[1], process, path)
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(20)
            finally:
                process.kill()


def environment(more):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("SGLANG", "SGLSCOPE"))
    }
    return inherited | (more or {})
