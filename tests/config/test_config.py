import re
import tomllib
from dataclasses import replace
from datetime import timedelta, timezone
from pathlib import Path

import pytest

from sglscope.cli.flags import WatchFlags
from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.config.file import Config, RouteEntry, TargetEntry
from sglscope.config.settings import Settings, settings_from
from sglscope.deprecations.table import ROUTES, Legacy
from sglscope.diagnosis.rules import Thresholds
from sglscope.model.targets import KvEndpoint, Target
from tests.support.recordings import DATA

FROZEN = (DATA / "formats" / "config-1.toml").read_text()
MANUAL = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
KEYS = {*Config.__struct_fields__, *TargetEntry.__struct_fields__, *RouteEntry.__struct_fields__}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_KEY", "key-of-all")
    (tmp_path / "c.key").write_bytes("key-of-c\r\n".encode("utf-16"))

    def load(content, *targets, **flags):
        path = tmp_path / "sglscope.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return WatchFlags(config=path, **flags).settings(targets)

    return load


def keys_in(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys_in, value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


def test_every_key_of_version_1_reaches_the_settings(load, tmp_path):
    usual = Target("", "", "key-of-all", labels={"zone": "eu", "tier": "gold"}, kv_replay_on_join=False)
    a = Target(
        "a",
        "https://gpu-a.invalid:30000",
        "key-of-a",
        ca_file=tmp_path / "ca.pem",
        labels={"zone": "us", "tier": "gold", "rack": "7"},
        logs=(f"{tmp_path}/logs/a.log*",),
        legacy_on_error=True,
        kv_events=False,
        kv_bind=True,
        kv_endpoints={1: KvEndpoint("tcp://node-b.invalid:5558", "tcp://node-b.invalid:5568")},
        metrics_url="http://gpu-a.invalid:9000/metrics",
    )
    b = replace(usual, name="gpu-b.invalid:30000", url="http://gpu-b.invalid:30000")
    c = replace(usual, name="c", url="http://gpu-c.invalid:8000", api_key="key-of-c")
    assert load(FROZEN) == Settings(
        targets=(a, b, c),
        file_sd=(tmp_path / "pods.json",),
        template=usual,
        interval_s=2,
        timeout_s=5,
        metrics_interval_s=20,
        retention_s=7200,
        minute_retention_s=172_800,
        kv_memory_bytes=64 << 20,
        thresholds=Thresholds(silent_s=20),
        routes={
            **ROUTES,
            "/old_stats": Legacy("/old_stats", "route", "/stats", None, (1, 1, 0), "Read /stats."),
        },
        caller_names={"10.0.3.0/24": "routers"},
        log_zone=timezone(timedelta(hours=2)),
        trusted_proxies=("10.0.0.0/24",),
        config_path=tmp_path / "sglscope.toml",
        record=tmp_path / "recording",
        record_max_bytes=1 << 30,
        record_max_age_s=3 * 86_400,
    )


def test_the_manual_s_example_loads_and_has_every_key(load):
    (example,) = re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)
    assert [target.name for target in load(example).targets] == ["gpu-a", "gpu-b", "router:30000"]
    assert keys_in(tomllib.loads(example)) >= KEYS - {"router_key_env", "router_key_file"}


@pytest.mark.parametrize(
    "saved",
    [
        FROZEN.encode("utf-8-sig"),
        FROZEN.replace("\n", "\r\n").encode("utf-16"),
        FROZEN.replace("\n", "\r").encode(),
        f"# café\n{FROZEN}".encode("cp1252"),
        FROZEN.replace("metrics_interval", "Metrics-Interval").replace("[[targets]]", "[[Targets]]").encode(),
        FROZEN.replace('= "', '= " ').replace('" routers', '"routers').replace('" Read', '"Read').encode(),
    ],
    ids=["BOM", "UTF-16", "CR", "Windows-1252", "letter case", "stray spaces"],
)
def test_a_config_as_people_save_it_reads_like_a_clean_one(load, saved):
    assert load(saved) == load(FROZEN)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('intervall = "1s"', "`intervall` is not a setting. Did you mean interval?"),
        ('[[targets]]\nurl = "a"\nlog = "x"', "`targets[0].log` is not a setting. Did you mean logs?"),
        ("[thresholds]\nsilent = 5", "`thresholds.silent` is not a setting. Did you mean silent_s?"),
        ("[thresholds]\nsilent_s = -5", "thresholds.silent_s"),
        ('[defaults]\ninterval = "1s"', "belongs at the top"),
        ('api_key = "hunter2"', "belongs under defaults"),
        ('[[targets]]\nname = "a"', "`url`"),
        ('[targets]\nurl = "a"', "Expected a list, got a table - at `targets`"),
        ('[defaults]\napi_key = ["hunter2"]', "defaults.api_key"),
        ("[defaults]\napi_key = hunter2", "line 2"),
        ('[defaults]\napi_key_env = "hunter2"', "api_key_env: the variable that it names is not set"),
        ('[defaults]\napi_key_env = "NO_SUCH_KEY"', "NO_SUCH_KEY is not set"),
        ('[defaults]\napi_key = "hunter2\\n2"', "cannot carry"),
        ('targets = ["http://me:hunter2@a:port"]', "is not a target"),
        ('interval =\xa0"1s"', "no-break space"),
        ('interval = "fast"', "interval: 'fast' is not a duration"),
        ('metrics_interval = "5m"', "metrics_interval: the most is 60 s"),
        ('interval = "1s"\nInterval = "2s"', "given twice"),
        ('[callers]\nrouter = "10.0.0.1"', "'router' is neither an address"),
        ('[[targets]]\nurl = "a"\nkv_endpoints = {first = "b:1"}', "'first' is not a rank"),
        ('legacy_routes = [{route = "old"}]', "'old' is not a route"),
        ("version = 2\nnovelty = 1", "config version 2"),
        ('version = "2"', "config version 2"),
        pytest.param("x = " + "[" * 100_000, "nested too deeply", id="nesting"),
        pytest.param("#" * (limits.CONFIG_BYTES + 1), "over the limit of 4 MiB", id="size"),
    ],
)
def test_a_mistake_is_named_and_no_key_shows(load, config, message):
    with pytest.raises(InputError, match=re.escape(message)) as raised:
        load(config)
    assert "hunter2" not in str(raised.value)


def test_an_endless_file_is_refused():
    with pytest.raises(InputError, match="over the limit"):
        settings_from([], "/dev/zero")


def test_a_target_s_entry_beats_a_flag_which_beats_the_defaults_which_beat_the_environment(load, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", "environment")
    own, defaults = '[[targets]]\nurl = "a"\napi_key = "own"\n', '[defaults]\napi_key = "defaults"\n'

    def keys(config, **flags):
        return [target.api_key for target in load(config, "b", **flags).targets]

    assert keys(own + defaults, api_key="flag") == ["own", "flag"]
    assert keys(own + defaults) == ["own", "defaults"]
    assert keys(own) == ["own", "environment"]


def test_flags_override_the_file_and_add_to_its_targets(load):
    endpoint = "c/0=tcp://x.invalid:1"
    settings = load(FROZEN, interval="5s", no_kv_events=True, log=["a=more.log"], kv_endpoint=[endpoint])
    a, _, c = settings.targets
    assert (settings.interval_s, settings.timeout_s, c.kv_events) == (5, 5, False)
    assert a.logs[1:] == ("more.log",)
    assert c.kv_endpoints == {0: KvEndpoint("tcp://x.invalid:1")}


def test_settings_show_no_key(load):
    assert not re.search("key-of|hunter2", repr(load(FROZEN, "http://me:hunter2@d.invalid")))


@pytest.mark.parametrize(
    ("config", "kept_s"), [("", (180, 1020)), ('retention = "1h"\nminute_retention = "24h"', (3600, 86_400))]
)
def test_collect_keeps_little_unless_the_config_says_how_much(tmp_path, config, kept_s):
    (path := tmp_path / "sglscope.toml").write_text(config)
    settings = WatchFlags(config=path).settings(["a:1"], lean=True)
    assert (settings.retention_s, settings.minute_retention_s) == kept_s


def test_a_rule_in_the_config_can_decide_the_verdict(load):
    rule = '[[rules]]\nname = "mine"\nseries = "num_waiting_reqs"\nabove = 5\n'
    categories = [load(rule + more, "a:1").custom.rules[0].category for more in ("", 'category = "harm"')]
    assert categories == ["risk", "harm"]
