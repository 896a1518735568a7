import inspect
import re
import subprocess
import sys

import pytest

import sglscope
from tests.api.fleets import ROOT

FUNCTIONS = {
    "watch": "(*targets, interval=None, timeout=None, retention=None, api_key=None, ca_file=None, log=(), "
    "record=None, config=None, slo=None, tz=None, client_header=None, own=())",
    "read": "(source, *, start=None, end=None, labels=None, tz=None, config=None, slo=None, "
    "client_header=None, own=())",
    "attach": "(url, *, token=None, ca_file=None, tz=None)",
    "compare": "(a, b=None, *, ranges=None, targets=None)",
    "chart": "(title, series, *, by=None, where=None, per=None, heat=False)",
    "threshold": "(name, series, *, above=None, below=None, lasting=0, severity='warning', remedy='', "
    "category='risk', by=None, where=None, per=None, quantile='p90')",
    "demo": "(scenario='default', *, servers=3, ranks=4, release='0.5.20', seed=1, history='15m', tz=None)",
}
METHODS = {
    "cache_sizing": "(self, last=None, target=None, *, start=None, end=None)",
    "callers": "(self)",
    "changes": "(self, start, end=None, target=None)",
    "close": "(self)",
    "dashboard": "(self, query='')",
    "events": "(self, last=None, *, start=None, end=None)",
    "findings": "(self, last=None, *, start=None, end=None)",
    "frame": "(self, last=None, group=None, minutes=False, *, start=None, end=None)",
    "note": "(self, text, time=None, target=None)",
    "plot": "(self, metric, last=None, target=None, *, start=None, end=None, "
    "live=False, by=None, where=None, per=None, heat=False)",
    "series": "(self, name, last=None, target=None, *, start=None, end=None, by=None, where=None, per=None)",
    "live": "(self, function, last='5m', series=None, **options)",
    "view": "(self, name, query='')",
    "try_rule": "(self, rule, last=None, *, start=None, end=None)",
    "requests": "(self, last=None, *, start=None, end=None)",
    "clients": "(self, last=None, *, start=None, end=None)",
    "capacity": "(self, last=None, *, start=None, end=None, rate=None, slo=None)",
    "report": "(self, last=None, redact=False, *, start=None, end=None, by=None, gpu_price=None, gpus=None, "
    "slo=None)",
    "summary": "(self, last=None, by=None, *, start=None, end=None, gpu_price=None, gpus=None, slo=None, "
    "clients=False)",
    "snapshot": "(self, path, last=None, note=None, redact=False, *, start=None, end=None)",
    "status": "(self)",
    "table": "(self, name)",
    "upgrade_verdict": "(self, release)",
    "wait": "(self, duration)",
}
MANUAL = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")


def untyped(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def test_the_public_names_and_signatures_are_these():
    assert set(dir(sglscope)) == {
        *FUNCTIONS,
        "Fleet",
        "Rule",
        "Firing",
        "InputError",
        "SglscopeError",
        "__version__",
    }
    assert {name: untyped(getattr(sglscope, name)) for name in FUNCTIONS} == FUNCTIONS
    members = inspect.getmembers(sglscope.Fleet, inspect.isfunction)
    methods = {name: value for name, value in members if not name.startswith("_")}
    assert {name: untyped(method) for name, method in methods.items()} == METHODS


@pytest.mark.parametrize("name", [*FUNCTIONS, *METHODS])
def test_each_call_has_a_docstring_and_a_place_in_the_manual(name):
    assert getattr(sglscope if name in FUNCTIONS else sglscope.Fleet, name).__doc__
    assert f"`{name}(" in MANUAL


@pytest.mark.outside
def test_importing_loads_no_large_library_and_starts_no_thread():
    code = "import sys, threading, sglscope; print(threading.active_count(), *sys.modules)"
    threads, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert threads == "1"
    assert not {"numpy", "pandas", "httpx", "zmq", "bokeh", "holoviews", "panel"} & set(modules)


@pytest.mark.outside
def test_the_code_in_the_manual_runs(server, tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code.replace("gpu-a:30000", server), names)
    assert set(names["frame"].dp_rank) == {0, 1}
    assert len(names["plots"]) == 2


def test_the_repr_says_what_is_watched_and_what_is_wrong(real):
    heading, verdict, finding = repr(real).splitlines()
    assert verdict == "  ok: Users are fine."
    assert heading == "<Fleet (live): 1 server, 2 ranks, 2026-12-25 04:24:26 to 04:27:38 UTC>"
    assert finding.startswith("  critical: gpu-a has had 9 calls of /get_load")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda _: sglscope.watch(), "nothing to watch"),
        (lambda _: sglscope.watch(30000), "not int"),
        (lambda _: sglscope.watch("127.0.0.1:1", interval="often"), "interval: 'often' is not a duration"),
        (lambda _: sglscope.read("missing.html"), "Cannot read missing.html"),
        (lambda _: sglscope.demo("calm"), "no scenario is named 'calm'"),
        (lambda fleet: fleet.frame(last="soon"), "'soon' is not a duration"),
        (lambda fleet: fleet.findings(last=0), "'0' is not a duration above zero"),
        (lambda fleet: fleet.frame(group="load"), "The groups are loads, kv"),
        (lambda fleet: fleet.plot("num_waiting"), "Did you mean num_waiting_reqs"),
        (lambda fleet: fleet.plot("waiting"), "Did you mean num_waiting_reqs"),
        (lambda fleet: fleet.plot("queue_time_second"), "Did you mean sglang:queue_time_seconds"),
        (lambda fleet: fleet.plot("token_usage", target="gpu_a"), "Did you mean gpu-a"),
        (lambda fleet: fleet.cache_sizing(target="b"), "No target is named 'b'"),
        (lambda fleet: fleet.table("kv"), "The tables are"),
        (lambda fleet: fleet.upgrade_verdict("next"), "not a release of SGLang"),
        (lambda fleet: fleet.snapshot("missing/x.html", last=5), "missing/x.html"),
    ],
)
def test_bad_input_is_named(real, call, words):
    with pytest.raises(sglscope.InputError, match=words):
        call(real)
