"""Programs that tests run for real: from PATH, or else unpacked once. Nothing is installed or started."""

import fcntl
import shutil
import subprocess
import tempfile
from functools import cache
from itertools import product
from pathlib import Path

CACHE = Path.home() / ".cache" / "sglscope-tests"
_RECIPES = (
    '(apt-get download "$0" || (apt-get update && apt-get download "$0")) && dpkg-deb -x *.deb "$1"',
    'micromamba create -qy -p "$1/env" --override-channels -c conda-forge "$0"',
)


@cache
def program(name, package=None):
    """`package` is one that may have it, besides that of its own name."""
    if found := shutil.which(name):
        return found
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _find(name) or _fetch(name, dict.fromkeys((package or name, name)))


def _find(name):
    return next((str(path) for path in CACHE.glob(f"*/*/*bin/{name}")), None)


def _fetch(name, packages):
    complaints = []
    for recipe, package in product(_RECIPES, packages):
        with tempfile.TemporaryDirectory() as scratch:
            command = ["sh", "-c", recipe, package, CACHE / f"{package}-package"]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        if found := _find(name):
            return found
        complaints.append(done.stderr[-300:])
    raise AssertionError(f"Put {name} on PATH. Fetching it failed: {complaints}")
