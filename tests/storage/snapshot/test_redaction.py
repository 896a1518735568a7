import io
from zipfile import ZipFile

import numpy as np
import pyarrow.parquet as pq
import pytest

from sglscope.diagnosis.rules import describe
from sglscope.model.catalog import Group, Metric
from sglscope.model.families import CustomChart, Family, Query
from sglscope.model.messages import message
from sglscope.model.records import Caller, Event, Finding, KvOverlap, KvStream, TargetInfo, Visibility
from sglscope.model.requests import Request, Requests
from sglscope.model.samples import Sample, Series
from sglscope.storage.notes import add_note
from sglscope.storage.snapshot.redaction import Redactor
from tests.diagnosis.scripts import only, rank, script, watch
from tests.storage.stores import T0, Harness, packed, repacked, seconds_in
from tests.support.playing import simulated

SECRETS = ("zeus", "corp", "10.0.", "2001:", "frankfurt", "billing", "alice", "tenant7", "node9")


@pytest.fixture
def store():
    store = Harness(["a", "Zeus", "prefill"]).tick(2)
    labels = {"zone": "frankfurt", "tier": "main"}
    store.put_target(
        TargetInfo("a", "https://zeus-1.corp.example:8443/tenant7", labels, model="/home/alice/llama/")
    )
    store.put_target(TargetInfo("Zeus", "http://[2001:db8::7]:30000", model="org/model"))
    store.put_target(TargetInfo("prefill", "http://10.0.0.1:30000"))
    agent = "billing/2.1 (+https://wiki.corp.example/alice; alice@corp.example)"
    callers = [Caller("a", "/get_load", "10.0.0.12", 3, "broken", name="billing", user_agent=agent)]
    store.put_rows(Caller, "a", [*callers, Caller("a", "/get_load", "other addresses", 1, "broken")])
    store.put_rows(KvStream, "a", [KvStream("a", 0, "not-connected", "No publisher at tcp://node9:5557.")])
    store.put_rows(KvOverlap, "Zeus", [KvOverlap("Zeus", 0, "prefill", 0, 0.5, "exact")])
    store.put_rows(Visibility, "a", [Visibility("a", log_detail="Cannot read alice logs/x.log: it is gone.")])
    store.add_event(Event(T0, "Zeus", "gap", "Cannot reach 2001:db8::7."))
    store.find("legacy-caller", "a has had 3 calls of /get_load from billing.")
    return store


def test_no_name_is_left_anywhere_in_the_file(store):
    def contents(redact):
        with ZipFile(io.BytesIO(packed(store, note="ZEUS in Frankfurt", redact=redact))) as archive:
            manifest, *tables = map(archive.read, archive.namelist())
        return str([manifest, *(pq.read_table(io.BytesIO(table)).to_pylist() for table in tables)]).lower()

    plain, redacted = contents(redact=False), contents(redact=True)
    assert [secret for secret in SECRETS if secret not in plain] == []
    assert [secret for secret in SECRETS if secret in redacted] == []


def test_whatever_is_known_to_be_a_name_is_replaced_in_all_free_text(store):
    store.add_requests(Requests.of([Request(T0 - 500, "a", "order 77/x", "acme", "ok")]))
    store.put_past(Caller, "a", [Caller("a", "/get_load", "10.1.1.1", 1, "broken", name="oldjob")], T0)
    text = "Acme sent order 77/x for team-red, as oldjob did, to zeus-1 and db.corp.example"
    series = Series(("value",), np.array([T0 + 1]), ((("team", "team-red"),),), np.ones((1, 1, 1)))
    store.families.extend("a", Family("jobs", "gauge", text), series)
    store.update_origin(charts=(CustomChart(text, Query("jobs")),))
    store.set_problem("disk", text)
    added = Group("added", None, None, (Metric("added", "count", text),))
    store.append("a", Sample.unknown(added, T0 + 1))
    add_note(store, text, T0 + 1)
    evidence = {"source": text, "zeus-1": 1}
    store.put_rows(
        Finding, "Zeus", [Finding("Zeus", "mine", "warning", (), T0, text, text, evidence=evidence)]
    )
    copy = repacked(store, T0, note=text, redact=True)
    redacted = "client-2 sent request-1 for label-3, as client-3 did, to server-1 and host-1"
    (found,) = copy.table(Finding, "server-2")
    (note,) = (event.message for event in copy.events() if event.kind == "note")
    assert copy.catalog.metrics["added"].help == redacted
    assert found.evidence == {"source": redacted, "server-1": 1}
    assert {copy.families.declared()["jobs"].help, note, found.message, found.remedy} == {redacted}
    assert {copy.origin.note, copy.origin.charts[0].title, *copy.origin.problems} == {redacted}


def test_one_thing_has_one_alias_in_every_table(store):
    copy = repacked(store, redact=True)
    assert [(info.name, info.url, info.model) for info in copy.targets()] == [
        ("server-1", "https://server-1", "llama"),
        ("server-2", "http://server-2", "org/model"),
        ("server-3", "http://server-3", None),
    ]
    assert copy.targets()[0].labels == {"zone": "label-1", "tier": "label-2"}
    assert [(row.caller, row.name) for row in copy.table(Caller)] == [
        ("caller-1", "client-1"),
        ("other addresses", None),
    ]
    assert copy.table(KvOverlap)[0].other_target == "server-3"
    assert copy.table(Finding)[0].message == "server-1 has had 3 calls of /get_load from client-1."
    assert copy.events()[-1].finding == copy.table(Finding)[0]
    assert seconds_in(copy, "server-2") == [1, 2]


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        (
            "a rank 1 is silent, while zeus rank 0 has room.",
            "server-1 rank 1 is silent, while server-2 rank 0 has room.",
        ),
        (
            "prefill has a prefill queue, as server prefill does.",
            "server-3 has a prefill queue, as server server-3 does.",
        ),
        ("We restarted a, and then a was fine", "We restarted server-1, and then server-1 was fine"),
        ("10.0.0.1, 10.0.0.12 and 10.0.0.123:80.", "server-3, caller-1 and host-1:80."),
        ("No publisher at tcp://10.0.0.1:5557.", "No publisher at tcp://server-3:5557."),
        ("tcp://[2001:db8::7]:5557 or [2001:db8::8]", "tcp://server-2:5557 or [host-1]"),
        ("See https://u:pw@zeus-1.corp.example:8443/tenant7?k=1.", "See https://server-1."),
        ("zeus-1 and db.corp.example", "server-1 and host-1"),
        ("ipc:///run/alice/kv and /var/log/alice.log.", "ipc://path-1 and path-2."),
        ("Lost 0123456789abcdef0123456789abcdef.", "Lost request-1."),
        ("zeus_server.log", "server-2_server.log"),
    ],
)
def test_names_in_a_sentence_are_replaced(store, text, redacted):
    assert repacked(store, targets=[], note=text, redact=True).origin.note == redacted


@pytest.mark.parametrize(
    "text",
    [
        "A key is needed. For a rank on another node, use a flag; the main prefill queue is a long one.",
        "/v1/loads is not available, so /get_load is read at 10:00:04, with 8.4k tokens/s in SGLang 0.5.16.",
        "Give the server the endpoint tcp://*:5557. Cannot read standard input: it is closed.",
        "Mozilla/5.0 Chrome/120.0.0.0, python-requests/2.32.3, sglang.srt.managers and Zeusaphone",
    ],
)
def test_ordinary_words_are_left_alone(store, text):
    assert repacked(store, note=text, redact=True).origin.note == text


def test_unnamed_servers_on_one_host_stay_apart():
    names = ["gpu.corp.example:1/blue", "gpu.corp.example:2"]
    store = Harness([])
    for name in names:
        store.put_target(TargetInfo(name, f"http://{name}"))
    assert repacked(store, note=" and ".join(names), redact=True).origin.note == "server-1 and server-2"


def test_a_name_that_looks_like_an_alias_is_replaced_once():
    copy = repacked(Harness(["server-2", "server-1"]), note="server-2 before server-1", redact=True)
    assert copy.origin.note == "server-1 before server-2"


def test_the_findings_of_an_incident_change_in_nothing_but_the_name():
    store = simulated(70, servers=1, ranks=2, scenario="rank-silent").store
    (name,) = (info.name for info in store.targets())
    copy = repacked(store, redact=True)
    words = [(found.message.replace(name, "server-1"), found.remedy) for found in store.table(Finding)]
    assert words
    assert [(found.message, found.remedy) for found in copy.table(Finding)] == words


def test_servers_named_by_words_of_a_finding_get_aliases_only_where_they_are_meant():
    queued = script(lambda t: [rank(t, waiting=9)], 25, name="room")
    store = watch(queued, script(lambda t: [rank(t)], 25, name="queue"))
    assert only(repacked(store, redact=True)).message == (
        "server-1 rank 0 has 9 requests waiting while server-2 rank 0 has room, with 4 running and no queue. "
        "server-1 itself is limited by compute."
    )


def test_a_message_gets_aliases_in_its_values_and_keeps_its_own_words():
    store = Harness(["publisher"]).tick()
    store.update_target("publisher", kv_detail=message("kv-no-publisher", endpoint="tcp://10.0.0.7:5557"))
    (info,) = repacked(store, redact=True).targets()
    assert str(info.kv_detail).startswith("No publisher at tcp://host-1:5557.")


@pytest.mark.parametrize("code", ["log-missing", "log-ended", "log-crashed", "log-too-many"])
def test_the_path_in_a_logs_problem_gets_an_alias_whatever_it_looks_like(store, code):
    values = {"error": "OSError", "files": 300, "most": 256}
    row = Visibility("a", log_detail=message(code, path="alice: logs after lunch", **values))
    assert Redactor(store, describe).record(row).log_detail == message(code, path="path-1", **values)
