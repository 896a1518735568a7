"""The scan's verdict on what 0.5.12 offers, beside what the real parser and package of 1.0.1 do with it."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from scripts.releases.__main__ import fetch
from scripts.releases.source import Wheel
from sglscope.deprecations.flags import check_flags
from sglscope.deprecations.scan import scan
from sglscope.sglang import facts
from sglscope.sglang.launch import HIDDEN
from tests.real.servers import SCRIPTS

pytestmark = pytest.mark.real

OLD, NEW = (0, 5, 12), (1, 0, 1)
# The parts of SGLang that other projects import most.
PACKAGES = ("managers", "entrypoints", "utils", "server_args", "sampling", "parser", "function_call")
PACKAGES += ("mem_cache", "disaggregation", "distributed", "model_executor", "model_loader", "configs")


def tried(folder, **cases):
    subprocess.run([SCRIPTS / "install.sh", "1.0.1"], check=True)
    home = Path(os.environ.get("REAL_SGLANG_HOME", "~/.cache/real-sglang")).expanduser() / "1.0.1"
    env = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    env |= {"PYTHONPATH": str(SCRIPTS / "shim"), "PYTHONPYCACHEPREFIX": str(home / "pycache")}
    (folder / "cases").write_text(json.dumps(cases))
    command = [home / "bin/python", SCRIPTS / "try_names.py", "cases", "results"]
    subprocess.run(command, cwd=folder, env=os.environ | env | {"PYTHONDONTWRITEBYTECODE": ""}, check=True)
    return json.loads((folder / "results").read_text())


def lines_that_pass(path, lines):
    path.write_text("\n".join(lines))
    broken = {use.line for use in scan([path], release=NEW).uses if use.breaks_in(NEW)}
    return [number not in broken for number in range(1, len(lines) + 1)]


def launches():
    """Every flag of the old release with each of its choices, and abbreviations that it accepted."""
    for name, flag in facts.present("flags", OLD).items():
        choices = flag.choices or (facts.present("flags", NEW).get(name, flag).choices or ["1"])[:1]
        values = [[]] if flag.takes == "0" else [[each] for each in choices]
        yield from ([name, *value] for value in values)
        for short in (name[:-1], name[:-4], name.rpartition("-")[0]):
            if len(short) > 3 and facts.flags_matching(short, OLD) == [name]:
                yield [short, *values[0]]


def test_flags_pass_exactly_when_the_real_parser_takes_them(tmp_path):
    # --grpc-mode passes the parser and stops the launch later, unless --encoder-only stands beside it.
    cases = [[*flags, "--encoder-only"] for flags in launches()]
    real = tried(tmp_path, flags=cases)["flags"]
    commands = [f"python -m sglang.launch_server --model-path m {shlex.join(flags)}" for flags in cases]
    ours = lines_that_pass(tmp_path / "launch.sh", commands)
    print(f"{len(cases)} launches, of which 1.0.1 refuses {real.count(False)}")
    assert [flags for flags, one, other in zip(cases, ours, real, strict=True) if one != other] == []
    assert real.count(False) > 50


def test_the_real_parser_takes_every_correction(tmp_path):
    changes = (change for flags in launches() for change in check_flags([*flags, "--dp-size", "2"], NEW))
    cases = [each.split() for each in {change.new for change in changes} if each and HIDDEN not in each]
    real = tried(tmp_path, flags=cases)["flags"]
    print(f"{len(cases)} corrections")
    assert [flags for flags, passes in zip(cases, real, strict=True) if not passes] == []
    assert len(cases) > 10


def test_the_flags_of_the_old_release_are_all_those_in_its_source():
    source = Wheel(fetch("0.5.12")).text("sglang.srt.server_args")
    calls = re.findall(r'add_argument\(((?:\s*"--[\w-]+",(?: *#.*)?)+)', source)
    written = {name for call in calls for name in re.findall(r'"(--[\w-]+)"', call)}
    negations = {f"--no-{name[2:]}" for name in written}  # argparse derives these for some flags.
    assert written <= facts.present("flags", OLD).keys() <= written | negations


def defined_names(wheel, module):
    """Those under an `if` are left out, since this machine's lack of a GPU decides whether they exist."""
    definitions = re.finditer(
        r"^(?:class|def|async def) (\w+)[(:]|^([A-Z_]+) = ", wheel.text(module), re.MULTILINE
    )
    return sorted({each[1] or each[2] for each in definitions})


def differences(folder, wanted):
    real = tried(folder, imports=wanted)["imports"]
    cases = [
        (module, name)
        for module in wanted
        for name in wanted[module]
        if (real[module] or {}).get(name) is not None
    ]
    ours = lines_that_pass(folder / "client.py", [f"from {module} import {name}" for module, name in cases])
    lacking = sum(not real[module][name] for module, name in cases)
    untried = list(real.values()).count(None)
    print(f"{len(cases)} imports, of which 1.0.1 lacks {lacking}; {untried} modules do not load here")
    assert lacking > 20
    return [
        (module, name, one)
        for (module, name), one in zip(cases, ours, strict=True)
        if one != real[module][name]
    ]


def test_imports_pass_exactly_when_the_real_package_has_them(tmp_path):
    wheel = Wheel(fetch("0.5.12"))
    modules = wheel.under("sglang.utils", "sglang.lang", *(f"sglang.srt.{each}" for each in PACKAGES))
    wanted = {module: defined_names(wheel, module) for module in modules if ".test" not in module}
    assert differences(tmp_path, wanted) == []
