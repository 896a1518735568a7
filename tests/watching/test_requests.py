"""Request records of real SGLang 1.0.1, in each format and level, against what its clients measured."""

import json
import lzma
import re
from collections import Counter
from contextlib import ExitStack
from datetime import UTC

import pytest

import sglscope
from sglscope.common import clock
from sglscope.config.settings import Settings
from sglscope.insights.requests import explain
from sglscope.model.targets import Target
from sglscope.storage.findings import findings_between
from sglscope.storage.recording.recorder import Recorder
from sglscope.watching.collector import Collector
from sglscope.watching.past_logs import open_logs
from tests.drills.tuning import EXPORT, MARKER, recorded, span_of
from tests.support.waiting import wait_for

REAL = recorded("records")
ANSWERED = [each for each in REAL.requests if each.outcome == "ok"]
LINES = REAL.log.splitlines(keepends=True)
FORMATS = [f"{form}-{level}" for form in ("json", "text") for level in (0, 2, 3)]


def opened(folder, lines, name="gpu-a", **settings):
    (path := folder / f"{name}.log").write_text("".join(lines), encoding="utf-8")
    return open_logs([str(path)], Settings(**{"log_zone": UTC} | settings))


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return opened(tmp_path_factory.mktemp("records"), LINES)


def assert_agrees(requests, sent):
    rows = {row.id: row for row in requests.rows()}
    assert sent
    for each in sent:
        row = rows[each.id]
        assert (row.prompt_tokens, row.output_tokens, row.outcome) == (each.prompt_tokens, each.tokens, "ok")
        assert row.time == pytest.approx(each.sent, abs=0.05)
        assert row.ttft_s == pytest.approx(each.first_token - each.sent, rel=0.05, abs=0.05)
        assert row.e2e_s == pytest.approx(each.last_token - each.sent, rel=0.05, abs=0.05)
        assert 0 <= row.queue_s < row.ttft_s


@pytest.mark.parametrize("drill", ["calm", "flood", *FORMATS])
def test_every_request_agrees_with_its_client(history, drill):
    start, end = span_of("records", drill)
    sent = [each for each in REAL.requests if start <= each.sent < end]
    assert_agrees(history.requests(), [each for each in sent if each.outcome == "ok"])
    named = Counter(row.client for row in history.requests(int(start), int(end)).rows())
    assert {name: named[name] for name in ("chat", "batch")} == Counter(each.sender for each in sent)


def test_so_does_the_export_folder_alone_and_beside_its_log(tmp_path, history):
    (folder := tmp_path / "export").mkdir()
    (folder / EXPORT.stem).write_bytes(lzma.decompress(EXPORT.read_bytes()))
    assert_agrees(open_logs([str(folder)], Settings()).requests(), ANSWERED)
    (log := tmp_path / "gpu-a.log").write_text(REAL.log, encoding="utf-8")
    both = sglscope.read([folder, log], tz="UTC").requests()
    assert (len(both), set(both.target)) == (len(history.requests()), {"gpu-a"})


def test_requests_that_were_given_up_or_refused_are_unfinished_and_parallel_samples_are_not(history):
    unfinished = Counter(bool(row.client) for row in history.requests().rows() if row.outcome == "unfinished")
    gave_up = sum(each.outcome == "gave-up" for each in REAL.requests)
    assert unfinished[False] == len(FORMATS)  # In each format, one prompt was too long.
    assert gave_up - 2 <= unfinished[True] <= gave_up  # An answer can end just as its client leaves.


def test_the_finding_names_the_client_that_floods(history):
    (found,) = [each for each in findings_between(history) if each.rule == "slots-full"]
    assert re.search(r"The client batch sends \d+% of the requests: 1\d.* a second, up from", found.message)


def test_no_client_is_named_when_all_send_more(tmp_path):
    def by_id(line):
        rid = re.search(r'"rid": "(\w)', line)
        return re.sub(r'"(chat|batch)"', '"even"' if rid and rid[1] < "8" else '"odd"', line)

    (found,) = [each for each in findings_between(opened(tmp_path, map(by_id, LINES))) if each.impact]
    assert "client" not in found.evidence


@pytest.mark.slow
def test_a_prompt_is_in_nothing_that_is_kept_or_written(tmp_path, history):
    assert REAL.log.count(MARKER) > 100
    fleet = sglscope.Fleet(history, ExitStack())
    again = sglscope.read(fleet.snapshot(path := tmp_path / "a.html"))
    texts = [
        path.read_text(),
        str(fleet.report()),
        repr(history.requests().rows()),
        again.requests().to_csv(),
    ]
    assert not any(MARKER in text for text in texts)
    assert again.requests().id.tolist() == fleet.requests().id.tolist()


@pytest.mark.slow
def test_redaction_replaces_clients_and_ids_everywhere(tmp_path, history):
    path = sglscope.Fleet(history, ExitStack()).snapshot(tmp_path / "a.html", redact=True)
    fleet = sglscope.read(path)
    assert fleet.requests().id.str.fullmatch(r"request-\d+").all()
    assert f"The client {fleet.clients().client[0]} sends" in fleet.findings().message.iloc[-1]
    assert "client batch" not in path.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda line: (
            json.dumps({"log": line, "stream": "stdout", "time": f"{line[1:20].replace(' ', 'T')}Z"}) + "\n"
        ),
        lambda line: f"sglang-1  | {line}",
        lambda line: line.replace("\n", "\r\n"),
    ],
    ids=["docker", "compose", "crlf"],
)
def test_a_wrapped_log_reads_the_same(tmp_path, history, wrap):
    lines = [wrap(line) for line in REAL.log.replace("\n", "\n\0").split("\0") if re.match(r"\[20", line)]
    assert opened(tmp_path, lines).requests()["id"].tolist() == history.requests()["id"].tolist()


def test_in_a_log_of_another_zone_requests_stay_beside_their_ranks(tmp_path, history):
    other = opened(tmp_path, LINES, log_zone=sglscope.api.parse_zone("+05:30"))
    assert other.requests()["time"] - other.start() == pytest.approx(
        history.requests()["time"] - history.start()
    )


def test_a_cut_record_is_counted_and_a_credential_is_not_shown(tmp_path):
    lines = [line.replace("x-client-id", "authorization") for line in LINES if '"request.' in line[:90]][:40]
    found = opened(tmp_path, [*lines, lines[-1][:900]], client_header="Authorization")
    assert "left out: 1." in str(found.targets()[0].detail)
    assert all(re.fullmatch(r"(sha256:\w{8})?", client) for client in found.requests()["client"])
    assert len(set(found.requests()["client"])) == 3


def test_an_old_release_gives_what_it_has_and_an_abort_is_a_failure(tmp_path):
    line = (
        "[2026-01-05 10:00:04] Finish: obj=GenerateReqInput(text=\"it's rid='no'\", rid='r1', stream=False), "
        "out={'meta_info': {'id': 'r1', 'finish_reason': {'type': 'abort', "
        "'message': \"'prompt_tokens': 9\"}, "
        "'prompt_tokens': 7, 'completion_tokens': 2, 'total_retractions': 1, 'e2e_latency': 1.5}}\n"
    )
    (row,) = opened(tmp_path, [line]).requests().rows()
    assert (row.id, row.outcome, row.prompt_tokens, row.retractions, row.time % 60) == (
        "r1",
        "failed",
        7,
        1,
        2.5,
    )


def test_a_followed_request_is_running_then_ended_and_is_recorded_once(tmp_path, worker):
    arrival, end = (line for line in LINES if ANSWERED[0].id in line)
    (log := tmp_path / "a.log").write_text(arrival)
    settings = Settings((Target("a", worker().url, logs=(str(log),)),), log_zone=UTC)

    def follow(*steps):
        collector = Collector(settings)
        store = collector.store
        store.clock = lambda: ANSWERED[0].sent + 5
        with collector, log.open("a", buffering=1) as file:
            for line, outcome in steps:
                file.write(line)
                wait_for(lambda outcome=outcome: store.requests()["outcome"].tolist() == [outcome])
        Recorder(store, tmp_path / "rec", 1 << 30, 1e9).close()

    follow(("", "running"), (end, "ok"))
    follow(("", "ok"))
    assert sglscope.read(tmp_path / "rec").requests().id.tolist() == [ANSWERED[0].id]


def test_a_followed_export_beside_its_log_loses_no_client(tmp_path, history, worker, collect):
    (export := tmp_path / EXPORT.stem).write_bytes(lzma.decompress(EXPORT.read_bytes()))
    (log := tmp_path / "a.log").write_text(REAL.log, encoding="utf-8")
    collector = collect(
        worker().url, options={"logs": (str(export), str(log))}, log_zone=UTC, minute_retention_s=1e9
    )
    (writer,) = collector.writers.values()
    wait_for(lambda: all(each.status().caught_up for each in writer.logs))
    collector.close()
    assert Counter(collector.store.requests()["client"]) == Counter(history.requests()["client"])


@pytest.mark.parametrize("server_ahead_s", [0, 50 * 86_400], ids=["elsewhere", "on this machine"])
def test_a_step_of_the_system_clock_moves_no_followed_request(tmp_path, monkeypatch, worker, server_ahead_s):
    monkeypatch.setattr(clock, "system_ahead_s", lambda: 50 * 86_400)
    (log := tmp_path / "a.log").write_text("".join(line for line in LINES if ANSWERED[0].id in line))
    collector = Collector(Settings((Target("a", worker().url, logs=(str(log),)),), log_zone=UTC))
    sent = ANSWERED[0].sent - server_ahead_s
    collector.store.clock = lambda: sent + 5
    with collector:
        assert wait_for(collector.store.requests)["time"].tolist() == [pytest.approx(sent, abs=0.05)]


# The figures of two retracted requests on real servers. 1.0.1 adds up their waits, and 0.5.20 cannot.
RETRACTED = {
    "1.0.1": (5.8172, 5.8465, 24.7779, {"queue_time": 20.927, "first_token_latency": 5.8465}),
    "0.5.20": (5.6537, 5.7412, 14.2667, {"queue_time": -2.3281}),
}


@pytest.mark.parametrize(
    ("release", "said"),
    [
        ("1.0.1", "It spent 15 s, or 61% of its time, in the queue again, after a retraction."),
        ("0.5.20", "in decode or in the queue again, which its record does not tell apart."),
    ],
)
def test_the_wait_of_a_retracted_request_is_not_called_decode(tmp_path, release, said):
    entered_s, prefilled_s, e2e_s, figures = RETRACTED[release]
    received = REAL.requests[0].sent
    figures |= {"id": "r", "num_retractions": 1, "e2e_latency": e2e_s, "request_received_ts": received}
    figures |= {"forward_entry_time": received + entered_s, "prefill_finished_time": received + prefilled_s}
    history = opened(tmp_path, [json.dumps({"request_parameters": "{}", **figures}) + "\n"])
    why = explain(history, history.requests().rows()[0])
    assert said in " ".join(why.sentences)
    assert sum(why.phases_s.values()) == pytest.approx(e2e_s)
