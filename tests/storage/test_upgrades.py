"""What files of earlier releases lack is filled in as they are read."""

import pyarrow.parquet as pq
import pytest

from sglscope.model.catalog import SERVER
from sglscope.model.messages import message
from sglscope.model.records import Event, Finding
from sglscope.model.samples import Sample
from sglscope.sources.files import open_history
from sglscope.storage.tables import records_from_table, records_to_table
from tests.storage.stores import T0, Harness, record, repacked


@pytest.fixture(params=["recording", "snapshot"])
def old_file(request, tmp_path):
    store, sample = Harness().tick(), Sample.unknown(SERVER, T0 + 1)
    sample["errors_per_s"] = 0.5
    store.append("a", sample)
    store.add_event(Event(T0 + 1, "a", "retraction", "7 retracted"))
    if request.param == "snapshot":
        return repacked(store)
    record(store, tmp_path, flushes=0)
    (path,) = tmp_path.glob("samples/server/*")
    pq.write_table(pq.read_table(path).drop_columns("failures_per_s"), path)
    return open_history(tmp_path)


def test_retractions_that_were_only_words_get_their_number(old_file):
    assert [event.message for event in old_file.events()] == [message("retracted", requests=7)]


def test_replies_with_a_5xx_status_stand_for_failures_that_were_not_counted(old_file):
    assert old_file.series("a", ["failures_per_s"]).values.ravel().tolist() == [0.5]


@pytest.mark.parametrize(
    ("rule", "state", "category"),
    [
        ("unreachable", "timeout", "outage"),
        ("unreachable", "unauthorized", "risk"),
        ("backlog", None, "harm"),
        ("legacy-caller", None, "deprecation"),
        ("a-users-rule", None, "risk"),
    ],
)
def test_a_finding_without_a_category_gets_that_of_its_rule(rule, state, category):
    table = records_to_table(Finding, [Finding("a", rule, "warning", (), T0, evidence={"state": state})])
    assert records_from_table(Finding, table.drop_columns("category"))[0].category == category
    assert records_from_table(Finding, table)[0].category == "risk"
