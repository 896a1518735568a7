import io
import json
from math import inf
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from sglscope.common.errors import InputError
from sglscope.model.catalog import LOADS
from sglscope.model.records import Caller, Event, Finding
from sglscope.model.samples import Sample
from sglscope.storage.history import Steps
from sglscope.storage.snapshot.archive import pack
from sglscope.storage.snapshot.unpacking import unpack
from tests.storage.stores import T0, Harness, assert_same_frames, repacked, seconds_in


def members_of(store):
    with ZipFile(io.BytesIO(pack(store, -inf, inf))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    buffer = io.BytesIO()
    with ZipFile(buffer, "w", ZIP_DEFLATED) as archive:
        for name, content in members.items():
            if isinstance(content, pa.Table):
                pq.write_table(content, sink := io.BytesIO(), store_schema=False)
                content = sink.getvalue()
            archive.writestr(name, content)
    return buffer.getvalue()


def end_finding(store, finding, until):
    ended = replace(finding, until=until, message="Later words.")
    store.add_event(Event(store.time, "a", "finding-end", "Ended", (1,), ended))
    store.put_rows(Finding, "a", [row for row in store.table(Finding) if row != finding])


def test_a_snapshot_keeps_to_its_range_and_targets():
    copy = repacked(Harness("ab").tick(9), T0 + 3, T0 + 6, targets=["b"], note="Für </script>")
    assert [info.name for info in copy.targets()] == ["b"]
    assert (seconds_in(copy, "a"), seconds_in(copy, "b")) == ([], [3, 4, 5])
    assert (copy.now(), copy.origin.note, copy.origin.title) == (T0 + 6, "Für </script>", "x.html")


def test_a_snapshot_of_a_snapshot_is_the_same_bytes():
    store = Harness().tick(70)
    store.find("rank-silent")
    data = pack(store, -inf, inf)
    copy = unpack(data, "x")
    assert pack(copy, copy.start(), copy.now()) == data


@pytest.mark.parametrize("window_s", [900, 3000, 30_000])
def test_a_window_longer_than_the_raw_samples_draws_as_it_did_live(window_s):
    store = Harness(raw_s=300).tick(600, step_s=5)
    steps = Steps.covering(store.now() - window_s, store.now(), 1)
    live, saved = (
        history.fleet_series(("num_running_reqs",), steps, {"a": (0, 1)}).values
        for history in (store, repacked(store, store.now() - window_s))
    )
    assert store.raw_start("a", LOADS) > T0 + 2200
    np.testing.assert_array_equal(live[:, 1:], saved[:, 1:])


def test_no_peak_from_after_the_end_gets_in_through_a_minute():
    copy = repacked(Harness().tick(200), T0, T0 + 90)
    assert copy.minutes("a", LOADS, ["num_running_reqs_max"]).values.max() == 59


def test_a_past_snapshot_holds_the_findings_of_its_own_end_in_their_words_then():
    store = Harness().tick(1)
    long_over, in_force, just_over = map(store.find, ("long-over", "in-force", "just-over"))
    end_finding(store.tick(4), long_over, T0 + 5)
    end_finding(store.tick(20), just_over, T0 + 18)
    end_finding(store.tick(5), in_force, T0 + 30)
    store.tick(5).find("later")
    copy = repacked(store, T0 + 10, T0 + 20)
    # That the last was over became known only after the snapshot's end.
    assert copy.table(Finding) == [in_force, just_over]
    assert [(event.kind, event.finding.rule) for event in copy.events()] == [
        ("finding", "in-force"),
        ("finding", "just-over"),
    ]


def test_a_past_snapshot_does_not_show_an_outage_that_came_later():
    store = Harness().tick(30)
    store.append("a", Sample.unknown(LOADS, T0 + 30.5, (0, 1)))
    store.add_event(Event(T0 + 30.5, "a", "gap", "Refused."))
    store.update_target("a", state="unreachable", detail="Refused.", failed_polls=1)
    (info,) = repacked(store, T0, T0 + 10).targets()
    assert (info.state, info.detail, info.failed_polls) == ("up", None, 0)


def test_a_past_snapshot_shows_an_outage_that_has_since_ended():
    store = Harness().tick(5)
    store.append("a", Sample.unknown(LOADS, T0 + 5.5, (0, 1)))
    store.add_event(Event(T0 + 5.5, "a", "gap", "Refused."))
    (info,) = repacked(store.tick(1, step_s=20), T0, T0 + 10).targets()
    assert (info.state, info.detail) == ("unreachable", "Refused.")


def test_text_that_utf8_cannot_hold_does_not_stop_a_snapshot():
    store = Harness().tick()
    store.put_rows(Caller, "a", [Caller("a", "/get_load", "\udcff", 10**30, "broken")])
    store.update_target("a", labels={"zone": "\udcff"})
    copy = repacked(store, note="\udcff")
    assert (copy.origin.note, copy.table(Caller)[0].caller, copy.targets()[0].labels) == (
        "?",
        "?",
        {"zone": "?"},
    )


def test_unknown_tables_columns_and_keys_are_ignored_and_absent_ones_get_defaults():
    store = Harness().tick(3)
    members = members_of(store)
    loads = pq.read_table(io.BytesIO(members["samples/loads.parquet"]))
    members["samples/loads.parquet"] = loads.append_column("future", pa.array(["x"] * len(loads)))
    members["targets.parquet"] = pa.table({"name": ["a"], "url": ["http://a"], "future": [[1]]})
    members["tables/future.parquet"] = b"?"
    manifest = json.loads(members["manifest.json"])
    members["manifest.json"] = json.dumps(
        manifest | {"future": 1, "tables": [*manifest["tables"], "tables/future"]}
    )
    copy = unpack(zipped(members), "x")
    assert_same_frames(store, copy, [LOADS])
    assert copy.targets()[0].state == "starting"


def test_a_note_past_the_limit_is_refused():
    with pytest.raises(InputError, match="10,000 characters"):
        pack(Harness(), -inf, inf, note="x" * 10_001)


def test_a_newer_version_is_refused_by_name():
    data = zipped({"manifest.json": '{"format": "sglscope-snapshot", "version": 2}'})
    with pytest.raises(InputError, match=r"x.html is a snapshot of format version 2.*Upgrade"):
        unpack(data, "x.html")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("manifest.json", "{", "manifest cannot be read"),
        ("manifest.json", " " * 2_000_000, "larger than the limit of 1 MiB"),
        ("samples/loads.parquet", b"PAR1", "table samples/loads cannot be read"),
        ("samples/loads.parquet", pa.table({"time": ["noon"]}), "table samples/loads cannot be read"),
        ("targets.parquet", pa.table({"name": ["a"]}), "missing required field `url`"),
    ],
    ids=["bad JSON", "huge manifest", "no Parquet", "wrong type", "missing column"],
)
def test_damage_is_named(name, content, cause):
    with pytest.raises(InputError, match=f"x.html is damaged: .*{cause}"):
        unpack(zipped(members_of(Harness().tick()) | {name: content}), "x.html")


@pytest.mark.slow
def test_a_changed_byte_is_noticed_or_harmless():
    store = Harness().tick(3)
    data, refused = pack(store, -inf, inf), 0
    places = [*range(0, len(data) - 250, 37), *range(len(data) - 250, len(data))]
    for place in places:
        try:
            copy = unpack(data[:place] + bytes([data[place] ^ 0x41]) + data[place + 1 :], "x")
        except InputError:
            refused += 1
        else:
            assert (seconds_in(copy), copy.targets()) == ([1, 2, 3], store.targets()), place
    assert refused > len(places) / 2


def test_a_small_file_that_stands_for_gigabytes_is_refused():
    text = pa.DictionaryArray.from_arrays(np.zeros(20_000, dtype=np.int32), ["x" * 100_000])
    data = zipped(members_of(Harness()) | {"targets.parquet": pa.table({"name": text})})
    assert len(data) < 10_000
    with pytest.raises(InputError, match="inflates to more than the limit of 1024 MiB"):
        unpack(data, "x")
