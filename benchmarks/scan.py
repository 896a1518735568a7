"""`sglscope scan` on 100,000 lines, by the clock and with its start.

The lines are this project's own Python, scripts, manifests and dashboards. Every file names SGLang, so
none is ruled out by a quick search, and each has a use to find.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from benchmarks.measuring import Line, at_most
from tests.support.processes import COMMAND

LINES = 100_000
ROOT = Path(__file__).parents[1]

SCRIPT = """\
export SGLANG_GC_LOG=1 RUN={n}
ARGS="--port {port} --dp-size 2 --enable-dp-attention"
python -m sglang.launch_server --model-path /models/m{n} $ARGS \\
  --mem-fraction-static 0.8 --cuda-graph-max-bs {n} > "$LOGS/{n}.log" 2>&1 &
curl -s localhost:{port}/health || exit 1
"""
POD = """\
---
kind: Pod
metadata: {{name: server-{n}}}
spec:
  containers:
  - image: lmsysorg/sglang
    command: [sglang, serve, /models/m{n}]
    args:
    - --port={port}
    - --disable-cuda-graph
"""


def python_files() -> Iterator[tuple[str, str]]:
    for path in cycle(sorted((ROOT / "sglscope").glob("*/*.py"))):
        yield "py", f"{path.read_text()}\nfrom sglang.srt.utils import get_open_port\n"


def other_files() -> Iterator[tuple[str, str]]:
    for first in range(0, LINES, 20):
        numbers = [{"n": n, "port": 10_000 + n} for n in range(first, first + 20)]
        yield "sh", "".join(SCRIPT.format(**each) for each in numbers)
        yield "yaml", "".join(POD.format(**each) for each in numbers)
        panels = [{"id": each["n"], "targets": [{"expr": "sglang:num_retractions_sum"}]} for each in numbers]
        yield "json", json.dumps({"panels": panels}, indent=2)


def seconds_for(files: Iterator[tuple[str, str]]) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as folder:
        lines = count = 0
        while lines < LINES:
            suffix, text = next(files)
            Path(folder, f"{count}.{suffix}").write_text(text)
            lines, count = lines + text.count("\n"), count + 1
        began = time.perf_counter()
        done = subprocess.run([*COMMAND, "scan", folder], capture_output=True, text=True)
        seconds = time.perf_counter() - began
    assert (done.returncode, done.stderr) == (1, "")
    uses = done.stdout.count(folder)
    assert uses >= count
    return seconds, f" ({count} files, {uses:,} uses)"


def lines() -> Iterator[Line]:
    for what, files in (
        ("`scan` on 100,000 lines of Python that all imports SGLang", python_files()),
        ("On 100,000 lines of launch scripts, manifests and dashboards", other_files()),
    ):
        seconds, remark = seconds_for(files)
        yield at_most(what, seconds, 5, "s", remark)
