"""The real command in a process of its own, forked from one that has done the imports already.

A new interpreter spends three seconds on them. Tests of start-up and of imports use `processes` instead.
"""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from sglscope.cli import main
from tests.support import processes

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [f"sglscope.{name}" for name in ("cli.running", "dashboard.app.server", "watching.running", "api")]
)


class Forked:
    """Has those methods of Popen that the tests use. It takes paths in place of open files."""

    def __init__(self, arguments, env, stdout, stderr, stdin=os.devnull):
        Path(stdout).touch()
        self._process = _CONTEXT.Process(target=_main, args=(arguments, env, stdin, stdout, stderr))
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, f"it is still running after {timeout} s"
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _main(arguments, env, stdin, stdout, stderr):
    gc.freeze()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(env)
    for number, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.argv = ["sglscope", *arguments]
    with Path(stdin).open() as sys.stdin:
        main()


def run(*arguments, env=None, input=""):
    """A command that ends by itself."""
    with tempfile.TemporaryDirectory(prefix="sglscope-test-") as folder:
        stdin, stdout, stderr = (Path(folder, name) for name in ("stdin", "stdout", "stderr"))
        stdin.write_text(input)
        process = Forked(list(map(str, arguments)), processes.environment(env), stdout, stderr, stdin)
        try:
            status = process.wait()
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, status, stdout.read_text(), stderr.read_text())


serving = partial(processes.serving, start=lambda arguments, env, path: Forked(arguments, env, path, path))
