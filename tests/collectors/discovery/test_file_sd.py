import json

import pytest

from sglscope.collectors.discovery.look_ups import read_file_sd
from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.config.settings import Settings
from sglscope.model.targets import Target
from sglscope.watching.collector import Collector
from tests.support.collectors import problem, states, wait_for_states

JSON = '[{"targets": ["gpu-a:30000", "gpu-b:30001"], "labels": {"zone": "Zürich", "build": "1.10"}}]'
YAML = "- targets:\n  - gpu-a:30000\n  - gpu-b:30001\n  labels:\n    zone: Zürich\n    build: 1.10\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "targets.json"


def write(path, *servers):
    path.with_suffix(".new").write_text(json.dumps([{"targets": [server.url for server in servers]}]))
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize(
    "data",
    [
        *(text.encode(code) for text in (JSON, YAML) for code in ("utf-8", "utf-8-sig", "utf-16")),
        json.dumps(json.loads(JSON), indent="\t").encode(),
        JSON.replace('"]', '",]').encode(),
        JSON[1:-1].encode(),
        f"---\n# the fleet\n{YAML}- targets:\n  labels:\n---\n".replace("\n", "\r\n").encode(),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(path, data):
    path.write_bytes(data)
    labels = {"zone": "Zürich", "build": "1.10"}
    assert read_file_sd(path) == (
        Target("gpu-a:30000", "http://gpu-a:30000", labels=labels),
        Target("gpu-b:30001", "http://gpu-b:30001", labels=labels),
    )


def test_the_scheme_label_is_used_and_no_hidden_label_is_shown(path):
    path.write_text('[{"targets": ["a:1"], "labels": {"__scheme__": "https", "__meta_x": "y", "gpus": 8}}]')
    assert read_file_sd(path) == (Target("a:1", "https://a:1", labels={"gpus": "8"}),)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "it is empty"),
        ('[{"target": ["a:1"]}]', "entry 1: .*unknown field `target`"),
        ('[{"targets": ["a:1"]}, "b:1"]', "entry 2: .*Write a list"),
        ('[{"targets": ["http://me:secret@a:port"]}]', "is not a target"),
        ('[{"targets":\n ["http://me:secret@a:1"', r"neither JSON nor YAML \(line 2\)"),
        (f"```json\n{JSON}\n```\n", r"\(line 1\). Remove the code fence"),
        (f"// the fleet\n{JSON}", "Begin comments with #"),
        (YAML.replace("  ", "\N{NO-BREAK SPACE}" * 2), "no-break spaces"),
        (YAML.replace("  ", "\t"), "spaces, not tabs"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(" " * (limits.CONFIG_BYTES + 1), "limit of 4 MiB", id="large"),
        pytest.param(json.dumps([{"targets": ["a"] * (limits.DISCOVERED + 1)}]), "65,536", id="many"),
    ],
)
def test_a_bad_file_is_refused_at_the_start_by_name_and_cause(path, text, complaint):
    path.write_text(text)
    with pytest.raises(InputError, match=f"targets.json.*{complaint}") as refusal:
        Collector(Settings(file_sd=(path,)))
    assert "secret" not in str(refusal.value)


def test_targets_follow_the_file_and_take_the_templates_options(collect, path, worker):
    first, second = worker(), worker()
    write(path, first)
    collector = collect(file_sd=(path,), template=Target("", "", api_key="secret"))
    wait_for_states(collector, up=[first])
    write(path, second)
    wait_for_states(collector, up=[second], departed=[first])
    assert second.requests[0].headers["Authorization"] == "Bearer secret"


def test_a_file_that_breaks_keeps_its_last_list(collect, path, worker):
    server = worker()
    write(path, server)
    collector = collect(file_sd=(path,))
    wait_for_states(collector, up=[server])
    path.unlink()
    assert "No such file" in problem(collector)
    assert states(collector) == {server.url: "up"}


def test_more_targets_than_one_process_takes_are_cut_with_a_problem(path, monkeypatch):
    monkeypatch.setattr(limits, "TARGETS", 2)
    path.write_text('[{"targets": ["a:1", "b:1", "c:1", "a:1"]}]')
    collector = Collector(Settings(file_sd=(path,)))
    assert list(collector.writers) == ["a:1", "b:1"]
    assert "Only 2 of 3 targets" in problem(collector)
