"""Programs that tests run for real: from PATH, or else unpacked once. Nothing is installed or started."""

import fcntl
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

CACHE = Path.home() / ".cache" / "sglscope-tests"


@cache
def program(name):
    """The packages of Debian and conda-forge are taken to have the program's name."""
    if found := shutil.which(name):
        return found
    home = CACHE / f"{name}-package"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _find(name, home) or _fetch(name, home)


def _find(name, home):
    return next((str(path) for path in home.glob(f"*/*bin/{name}")), None)


def _fetch(name, home):
    complaints = []
    for command in (
        f'apt-get download {name} && dpkg-deb -x *.deb "$0"',
        f'micromamba create -qy -p "$0/env" --override-channels -c conda-forge {name}',
    ):
        with tempfile.TemporaryDirectory() as scratch:
            done = subprocess.run(["sh", "-c", command, home], cwd=scratch, capture_output=True, text=True)
        if found := _find(name, home):
            return found
        complaints.append(done.stderr[-300:])
    raise AssertionError(f"Put {name} on PATH. Fetching it failed: {complaints}")
