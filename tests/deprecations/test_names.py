"""Imports, modules, engine arguments, variables and metrics, and the guards and waivers that excuse them."""

import re

import pytest

from sglscope.deprecations.changes import is_metric, metric_change
from sglscope.deprecations.scan import scan
from sglscope.sglang.releases import exact_release
from tests.support.recordings import SERVERS, Recording

NEW = (1, 0, 1)
GONE = "from sglang.srt.utils import get_open_port"
THERE = "from sglang.srt.utils.network import get_open_port"
PORT = "sglang.srt.utils.get_open_port"
VARIABLE = "SGLANG_USE_CUDA_IPC_TRANSPORT"
METRIC = "sglang:num_prefill_prealloc_queue_reqs"
NEW_ROUTE, OLD_ROUTE = 'get(url + "/v1/loads")', 'get(url + "/get_load")'


def uses_in(folder, name, text, release=NEW):
    (folder / name).write_text(text + "\n")
    result = scan([folder], release=release)
    assert result.skipped == []
    return result.uses


@pytest.mark.parametrize(
    ("name", "text", "legacy", "replacement"),
    [
        ("a.py", GONE, PORT, "sglang.srt.utils.network.get_open_port"),
        ("a.py", "from sglang.srt import utils as u\nu.get_open_port()", PORT, ...),
        ("a.py", "import sglang.srt.utils\nsglang.srt.utils.get_open_port()", PORT, ...),
        ("a.py", f'mock.patch("{PORT}")', PORT, ...),
        ("a.sh", f'python -c "{GONE}"', PORT, ...),
        (
            "a.py",
            "import sglang.srt.conversation",
            "sglang.srt.conversation",
            "sglang.srt.parser.conversation",
        ),
        (
            "a.py",
            "from sglang.srt import conversation",
            "sglang.srt.conversation",
            "sglang.srt.parser.conversation",
        ),
        ("a.py", 'import_module("sglang.srt.conversation")', "sglang.srt.conversation", ...),
        ("a.py", "from sglang.srt.server import Runtime", "sglang.srt.server", None),
        (
            "a.yaml",
            "command:\n- python\n- -m\n- sglang.bench_serving",
            "sglang.bench_serving",
            "sglang.benchmark.server_traffic",
        ),
        (
            "a.py",
            "import sglang as sgl\nsgl.Engine(model_path=m, enable_dp_attention=True)",
            "enable_dp_attention",
            "attn_dp_size",
        ),
        (
            "a.py",
            'from sglang import Engine\nkw = {"tp_size": 1}\nkw["cuda_graph_max_bs"] = 8\nEngine(**kw)',
            "cuda_graph_max_bs",
            ...,
        ),
        (
            "a.py",
            "import sglang\nclass Mine(sglang.Engine): ...\nMine(show_time_cost=True)",
            "show_time_cost",
            None,
        ),
        ("a.sh", f"export {VARIABLE}=1", VARIABLE, "--mm-feature-transport"),
        ("a.sh", f"docker run -e {VARIABLE} image", VARIABLE, ...),
        (
            "a.sh",
            "SGL_ENABLE_JIT_DEEPGEMM=0 ./serve",
            "SGL_ENABLE_JIT_DEEPGEMM",
            "SGLANG_ENABLE_JIT_DEEPGEMM",
        ),
        ("a.env", "SGLANG_GC_LOG=1", "SGLANG_GC_LOG", "SGLANG_LOG_GC"),
        ("Dockerfile", f"ENV {VARIABLE} 1", VARIABLE, ...),
        ("a.yaml", f"env:\n- name: {VARIABLE}\n  value: '1'", VARIABLE, ...),
        ("a.yaml", f"environment:\n  {VARIABLE}: 1", VARIABLE, ...),
        ("a.py", f'os.environ["{VARIABLE}"] = "1"', VARIABLE, ...),
        ("a.py", f'run(cmd, env=dict(os.environ, {VARIABLE}="1"))', VARIABLE, ...),
        ("a.json", f'{{"expr": "sum(\\n{METRIC}{{a=\\"b\\"}})"}}', METRIC, ...),
        ("a.yml", f"groups:\n- rules:\n  - expr: {METRIC.replace(':', '_')} > 5", METRIC, ...),
        ("a.yml", "expr: rate(sglang:num_retractions_bucket[5m])", "sglang:num_retractions_bucket", ...),
        ("a.py", 'HISTOGRAMS = ["sglang:num_retractions"]', "sglang:num_retractions", None),
        ("a.yml", "expr: avg(sglang:kv_transfer_latency_ms)", "sglang:kv_transfer_latency_ms", ...),
    ],
)
def test_a_break_is_found_with_its_replacement(tmp_path, name, text, legacy, replacement):
    (use,) = uses_in(tmp_path, name, text)
    assert (use.legacy.name, use.breaks_in(NEW)) == (legacy, True)
    assert replacement in (..., use.legacy.replacement)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", THERE),
        ("a.py", "from sglang import global_config, Engine\nfrom sglang_router.utils import get_open_port"),
        ("a.py", "from .sglang.srt.utils import get_open_port"),
        ("a.py", "from sglang.srt import utils\nutils.get_open_port = mine\nutils.get_open_port()"),
        ("a.py", "import sglang\nfrom other import Engine\nEngine(enable_dp_attention=True)"),
        ("a.py", f'{VARIABLE} = os.getenv("{VARIABLE}")\nprint("Do not set {VARIABLE}=1")'),
        (
            "a.sh",
            f"echo ${VARIABLE} ${{{VARIABLE}:-0}}; unset {VARIABLE}\n"
            f"MY_{VARIABLE}=1 SGLANG_IMAGE_TAG=x ./run",
        ),
        ("a.yml", f"expr: job:{METRIC}:sum + sglang:num_running_reqs  # was {METRIC}"),
        ("a.py", "sglang_num_retractions = 0"),
    ],
)
def test_a_namesake_is_no_use(tmp_path, name, text):
    assert uses_in(tmp_path, name, text) == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", f"try:\n    {GONE}\nexcept ImportError:\n    {THERE}"),
        ("a.py", f"try:\n    {THERE}\nexcept ImportError:\n    {GONE}"),
        ("a.py", f"try:\n    {GONE}\nexcept (OSError, ImportError):\n    get_open_port = None"),
        ("a.py", f"with suppress(ImportError):\n    {GONE}"),
        ("a.py", f"if TYPE_CHECKING:\n    {GONE}"),
        (
            "a.py",
            f'import sglang\nOLD = Version(sglang.__version__) < Version("0.5.10")\nif OLD:\n    {GONE}',
        ),
        (
            "a.py",
            'from sglang.srt import utils\nif hasattr(utils, "get_open_port"):\n    utils.get_open_port()',
        ),
        ("a.py", 'cmd = ["sglang", "serve"]\nif sglang_version < (1, 0):\n    cmd += ["--show-time-cost"]'),
        ("a.py", f"r = {NEW_ROUTE}\nif r.status_code == 404:\n    r = {OLD_ROUTE}"),
        (
            "a.py",
            f"def f():\n    r = {NEW_ROUTE}\n    if r.status_code != 404:\n        return r\n"
            f"    return {OLD_ROUTE}",
        ),
        (
            "a.py",
            f"try:\n    r = {NEW_ROUTE}\n    r.raise_for_status()\nexcept HTTPError:\n    r = {OLD_ROUTE}",
        ),
        ("a.py", f"r = {NEW_ROUTE}\nif r.ok:\n    use(r)\nelse:\n    use({OLD_ROUTE})"),
        ("a.py", f"r = {OLD_ROUTE}\nif r.status_code in (404, 405):\n    r = {NEW_ROUTE}"),
        ("a.py", 'for path in ("/v1/loads", "/get_load"):\n    if get(url + path).ok:\n        break'),
        ("a.sh", "curl -sf $URL/v1/loads || curl -s $URL/get_load"),
        (
            "a.go",
            'r, _ := http.Get(u + "/v1/loads")\nif r.StatusCode == http.StatusNotFound {\n'
            '\tr, _ = http.Get(u + "/get_load")\n}',
        ),
        (
            "a.ts",
            'let r = await fetch(u + "/v1/loads");\nif (r.status === 404) r = await fetch(u + "/get_load");',
        ),
        ("a.yml", f"expr: {METRIC} or sglang:num_prefill_bootstrap_queue_reqs"),
    ],
)
def test_a_guarded_fallback_is_listed_and_breaks_nothing(tmp_path, name, text):
    (use,) = uses_in(tmp_path, name, text)
    assert (use.excuse, use.legacy.breaks_in(NEW), use.breaks_in(NEW)) == ("fallback", True, False)


@pytest.mark.parametrize(
    "text",
    [
        f"try:\n    {GONE}\nexcept ImportError:\n    raise RuntimeError('install it')",
        f"try:\n    {GONE}\nexcept ImportError:\n    sys.exit(1)",
        f"try:\n    {GONE}\nexcept ModuleNotFoundError:\n    pass",
        f"try:\n    {GONE}\nexcept ImportError:\n    from sglang.srt.server import get_open_port",
        f"try:\n    from other import get_open_port\nexcept ImportError:\n    {GONE}",
        f"try:\n    def f():\n        {GONE}\nexcept ImportError:\n    pass",
        f'if sglang_version >= "0.5.3":\n    {GONE}',
        f'import torch\nif torch.__version__ < "0.5":\n    {GONE}',
        f"a = {NEW_ROUTE}\nb = {OLD_ROUTE}",
        f"a = {NEW_ROUTE}\nif verbose:\n    b = {OLD_ROUTE}",
        f"a = {NEW_ROUTE}\nif a.status_code == 404:\n    raise Gone\nb = {OLD_ROUTE}",
        f"a = {NEW_ROUTE}\nif a.status_code == 200:\n    b = {OLD_ROUTE}",
        f"try:\n    a = {NEW_ROUTE}\nexcept OSError:\n    return\nb = {OLD_ROUTE}",
        f"a = {NEW_ROUTE}\ntry:\n    other()\nexcept OSError:\n    b = {OLD_ROUTE}",
        f"a = {NEW_ROUTE}\nif a.ok:\n    use(a)\nb = {OLD_ROUTE}",
        'for path in ("/v1/loads", "/get_load"):\n    get(url + path).raise_for_status()',
        'def f():\n    for path in ("/v1/loads", "/get_load"):\n'
        "        all.append(get(url + path))\n    return all",
    ],
)
def test_a_guard_that_does_not_save_the_program_is_no_excuse(tmp_path, text):
    assert any(use.breaks_in(NEW) for use in uses_in(tmp_path, "a.py", text))


@pytest.mark.parametrize(
    ("name", "text", "excuses"),
    [
        ("a.py", f"{GONE}  # sglscope: allow get_open_port (we pin SGLang)\n{GONE}", ["waived", None]),
        ("a.py", f"{GONE}  # sglscope: allow something_else", [None]),
        (
            "a.sh",
            "# sglscope: allow --show-time-cost\nsglang serve \\\n --show-time-cost \\\n"
            " --enable-pdmux\n\nsglang serve --show-time-cost",
            ["waived", None, None],
        ),
        (
            "a.json",
            f'{{"description": "sglscope: allow {METRIC}",\n"expr": "{METRIC}"}}',
            ["waived", "waived"],
        ),
    ],
)
def test_a_waiver_covers_what_it_names_where_it_stands(tmp_path, name, text, excuses):
    assert [use.excuse for use in uses_in(tmp_path, name, text)] == excuses


def series_of(recording):
    return set(re.findall(r"^sglang:\w+", recording.bytes("metrics-end.txt").decode(), re.MULTILINE))


@pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)
def test_every_recorded_series_is_known_in_its_release(recording):
    release = exact_release(recording.name)
    assert series_of(recording)
    for series in series_of(recording):
        change = metric_change(series, release)
        assert is_metric(series, release)
        assert not (change and change.breaks_in(release))


def test_the_series_that_a_real_upgrade_lost_are_those_that_break():
    old = set().union(*map(series_of, SERVERS))
    breaking = {series for series in old if (change := metric_change(series, NEW)) and change.breaks_in(NEW)}
    assert breaking == old - series_of(Recording("1.0.1"))
    assert breaking
