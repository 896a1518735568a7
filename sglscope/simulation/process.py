"""Runs a simulated fleet in a process of its own, where it takes no time from the page."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import msgspec

from sglscope.simulation.exchange import Exchange, read_exchanges
from sglscope.simulation.live import HISTORY_FILE, ServerAddress, listening
from sglscope.simulation.scenarios import FleetSpec

EXIT_TIMEOUT_S = 5


class FleetProcess:
    """A fleet in a child process. Its servers are listening by the time the constructor returns."""

    def __init__(self, spec: FleetSpec) -> None:
        self._directory = Path(tempfile.mkdtemp(prefix="sglscope-fleet-"))
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent, which then closes the child.
        )
        assert self._child.stdin
        assert self._child.stdout
        self._stdin, self._stdout = self._child.stdin, self._child.stdout
        self.pid = self._child.pid
        try:
            self.servers = self._start(spec)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def history(self) -> Iterator[Exchange]:
        """Past traffic, in time order per server. Read in the first minute, it ends at the present."""
        return read_exchanges(self._directory / HISTORY_FILE)

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._stdin.close()
        try:
            self._child.wait(EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()
        self._stdout.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _start(self, spec: FleetSpec) -> list[ServerAddress]:
        # The spec may hold a key, and other users can read a process's arguments.
        self._stdin.write(msgspec.json.encode(spec) + b"\n")
        self._stdin.flush()
        if not (line := self._stdout.readline()):
            raise RuntimeError(f"the simulated fleet failed to start (exit status {self._child.wait()})")
        ports = msgspec.json.decode(line, type=dict[str, int])
        return [ServerAddress.of(name, port, self._directory) for name, port in ports.items()]


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    directory = Path(sys.argv[1])
    spec = msgspec.json.decode(sys.stdin.buffer.readline(), type=FleetSpec)
    threading.Thread(target=_exit_with_parent, args=[directory], daemon=True).start()
    try:
        asyncio.run(_serve(spec, directory))
    except OSError as error:
        sys.exit(f"simulated fleet: {error}")


async def _serve(spec: FleetSpec, directory: Path) -> None:
    async with listening(spec, directory) as live:
        ports = {server.name: server.ports.http for server in live.fleet.servers}
        print(msgspec.json.encode(ports).decode(), flush=True)
        await live.run_until(asyncio.Event())


def _exit_with_parent(directory: Path) -> None:
    """The pipe closes however the parent ends, and a thread notices that even during start-up."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
