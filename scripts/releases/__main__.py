"""Adds the named releases to those that sglscope knows, and reads them all again.

python -m scripts.releases [RELEASE...]
"""

import subprocess
import sys
from pathlib import Path

from scripts.releases.changes import Changes
from scripts.releases.names import ModuleReader
from sglscope.common.errors import InputError
from sglscope.common.files import write_atomically
from sglscope.sglang.releases import DATA_FILE, RELEASES, format_release, named_release

WHEELS = Path.home() / ".cache" / "sglang-wheels"


def fetch(release: str) -> Path:
    """Only wheels are taken, since pip would run the code of a source archive."""
    pattern = f"sglang-{release}-*.whl"
    if not any(WHEELS.glob(pattern)):
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
        if subprocess.run([*pip, "--dest", str(WHEELS), f"sglang=={release}"]).returncode:
            sys.exit(f"pip found no wheel of SGLang {release} for this machine.")
    return next(WHEELS.glob(pattern))


def main(arguments: list[str]) -> None:
    try:
        added = list(map(named_release, arguments))
    except InputError as error:
        sys.exit(str(error))
    wheels = {name: fetch(name) for name in map(format_release, sorted({*RELEASES, *added}))}
    changes = Changes(ModuleReader())
    for release, wheel in wheels.items():
        changes.add(release, wheel)
        print(release, "retires", ", ".join(changes.retired()) or "no flag, route or metric", flush=True)
    write_atomically(DATA_FILE, changes.packed())


if __name__ == "__main__":
    main(sys.argv[1:])
