"""`requests`, `compare`, `capacity`, and `snapshot` with a command."""

import sys

import pytest

import sglscope
from tests.api.fleets import ROOT
from tests.drills.tuning import MARKER, recorded

pytestmark = pytest.mark.slow

TWO, EIGHT = (ROOT / f"notebooks/data/{slots}-slots.html" for slots in (2, 8))


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    (path := tmp_path_factory.mktemp("records") / "gpu-a.log").write_text(recorded("records").log, "utf-8")
    return path


def test_requests_lists_the_slowest_and_the_clients_and_explains_one(cli, log):
    whole, few = cli("requests", log, "--json"), cli("requests", log, "--json", "--slowest", 2).json
    assert MARKER not in whole.out
    assert few["requests"] == sorted(whole.json["requests"], key=lambda row: -(row["e2e_s"] or 0))[:2]
    assert [each["client"] for each in few["clients"]] == ["batch", "chat", None]
    assert "The client batch sends" in cli("requests", log).out
    assert "of its time, in the queue" in cli("requests", log, "--id", few["requests"][0]["id"][:10]).out
    assert cli("requests", log, "--id", "nope")[::2] == (
        2,
        "sglscope: No request that was kept has 'nope' in its id.\n",
    )


def test_without_records_the_flags_are_given(cli):
    path = ROOT / "notebooks/data/incident.html"
    assert "--log-requests-level 0 --log-requests-format json" in cli("requests", path).out
    assert cli("requests", path, "--json").json["requests"] == []
    with pytest.warns(UserWarning, match="--log-requests"):
        assert sglscope.read(path).requests().empty


def test_compare_prints_a_table_or_json_and_writes_a_page(cli, tmp_path):
    assert "--max-running-requests 2 → 8" in cli("compare", TWO, EIGHT, "-o", tmp_path / "c.html").out
    assert "B (8-slots.html) served its users better." in (tmp_path / "c.html").read_text()
    assert cli("compare", TWO, EIGHT, "--json").json == sglscope.compare(TWO, EIGHT).as_dict()


def test_compare_takes_two_ranges_or_two_servers_of_one_source(cli, log, tmp_path):
    spans = recorded("records").spans[1:3]
    ranges = [f"--range={span.staged:.0f}..{span.end:.0f}" for span in spans]
    assert cli("compare", log, *ranges, "--log-timezone", "UTC", "--json").json["load_differs"]
    logs = [tmp_path / "old.log", tmp_path / "new.log"]
    for path, name in zip(logs, ("2-slots", "8-slots"), strict=True):
        path.write_text(recorded(name).log)
    assert sglscope.compare(sglscope.read(logs), targets=("old", "new")).verdict == "B"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["compare", TWO], "Give two sources"),
        (["compare", TWO, "--range", "1", "--range", "2"], "write FROM..TO"),
        (["compare", TWO, "--server", "gpu-a", "--server", "b"], "No target is named 'b'"),
        (["capacity", TWO, "--rate", "-1"], "not a rate"),
        (["requests", TWO, "--client-header", "a: b"], "name of a header"),
        (["snapshot", "127.0.0.1:9", "-o", "x.html", "--", "no-such-program"], "no such program"),
        (["snapshot", TWO, "-o", "x.html", "--", "true"], "cannot go with"),
    ],
)
def test_bad_input_is_refused(cli, arguments, said):
    outcome = cli(*arguments)
    assert (outcome.code, said in outcome.err) == (2, True), outcome.err


def test_capacity_gives_a_range_its_limit_and_replicas(cli):
    (server,) = cli("capacity", EIGHT, "--rate", 30, "--json").json["targets"]
    assert server["requests_per_s"] < server["low"] < server["sustainable_requests_per_s"] < server["high"]
    assert (server["limit"], server["needs"], server["replicas"]) == ("slots", None, 5)
    assert "within the objectives" in cli("capacity", EIGHT, "--slo", "ttft_p90=500ms").out


@pytest.mark.outside
def test_a_snapshot_watches_while_its_command_runs_and_passes_on_its_status(cli, worker, tmp_path):
    command = [sys.executable, "-c", "raise SystemExit(7)", "--key", "hunter2"]
    path = tmp_path / "run.html"
    assert cli("snapshot", worker().url, "-o", path, "--", *command).code == 7
    notes = sglscope.read(path).events().query("kind == 'note'").message
    assert [note.partition(" ")[2] for note in notes] == ["began", "ended with status 7"]
    assert "hunter2" not in path.read_text()


@pytest.mark.usefixtures("data_only")
def test_two_dashes_still_end_the_options(cli, tmp_path):
    assert cli("snapshot", "-o", tmp_path / "a.html", "--", TWO).code == 0
