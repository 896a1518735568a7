"""What `FleetProcess` runs: it reads a spec, writes its ports, and serves until its input closes."""

import asyncio
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import msgspec

from sglscope.simulation.live import listening
from sglscope.simulation.spec import FleetSpec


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
