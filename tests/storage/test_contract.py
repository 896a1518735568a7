"""What every History promises, held against each of its homes.

One story is written to a store in real time, while a recorder and a real Prometheus follow it.
"""

import time
from contextlib import ExitStack
from math import inf
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from sglscope.diagnosis.rules import describe
from sglscope.model.catalog import BUILT_IN, LOADS, Group, Metric
from sglscope.model.messages import message
from sglscope.model.records import Caller, CannotTell, Event, Finding, KvStream, TargetInfo
from sglscope.model.samples import Sample
from sglscope.sources.files import open_history
from sglscope.sources.prometheus import open_prometheus
from sglscope.storage.findings import active_findings
from sglscope.storage.history import Steps
from sglscope.storage.memory import Store
from tests.storage.stores import recorder_of, repacked
from tests.support.prometheus import exporting, prometheus, query
from tests.support.waiting import wait_patiently

pytestmark = pytest.mark.outside

WAITING = "num_waiting_reqs"
OWN = Group("own", "dp_rank", None, (Metric("grammars", "requests", "Grammars that compile"),))
CALLER = Caller("a", "/get_load", "10.0.0.9", 8, "broken")
UNDECIDED = CannotTell("a", "backlog", "60 s of samples", 60)
STREAM = KvStream("a", 0, "not-connected", message("kv-no-publisher", endpoint="tcp://a:5557"))


def missing(since, present):
    return describe(
        Finding("a", "rank-missing", "critical", (2,), since, evidence={"present": present, "expected": 4})
    )


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    store, folder = Store(), tmp_path_factory.mktemp("recording")
    recorder, story = recorder_of(store, folder), SimpleNamespace(store=store, folder=folder)

    def poll(waiting):
        for info in store.targets():
            sample = Sample.unknown(LOADS, store.now(), (0, 1) if info.name == "a" else (0,))
            sample["num_running_reqs"], sample[WAITING] = 2, waiting + np.array(sample.keys)
            store.append(info.name, sample)
        store.append("a", Sample(OWN, store.now(), (0,), np.array([[waiting + 0.0]])))
        recorder.flush()

    def hold(waiting, seconds):
        """Keep polling until Prometheus has scraped a time that is so much later."""
        later = f"sglscope_collector_timestamp_seconds > {time.time() + seconds}"
        wait_patiently(lambda: poll(waiting) or query(story.url, later))
        return store.now()

    with ExitStack() as stack:
        story.url = stack.enter_context(prometheus([stack.enter_context(exporting(store)).port]))
        store.put_target(TargetInfo("a", "http://a", state="up", detail=None, settings={"dp_size": 2}))
        store.put_rows(CannotTell, "a", [UNDECIDED])
        hold(1, 0)  # Prometheus takes some seconds to begin scraping.
        story.early = hold(1, 2)
        hold(1, 1)
        story.since = round(store.now(), 3)
        store.update_target("a", settings={"dp_size": 4})
        store.put_rows(CannotTell, "a", [])
        store.put_rows(KvStream, "a", [STREAM])
        store.put_rows(Finding, "a", [missing(story.since, 3)])
        store.add_event(Event(story.since, "a", "restart", message("restarted-as", version="1.0.1")))
        store.add_event(Event.about(missing(story.since, 3), story.since))
        story.middle = hold(4, 2)
        hold(4, 1)
        store.put_target(TargetInfo("b", "http://b", state="up", detail=None))
        store.put_rows(Caller, "a", [CALLER])
        store.put_rows(CannotTell, "a", [replace(UNDECIDED, rule="kv-leak")])
        store.put_rows(Finding, "a", [missing(story.since, 2)])
        hold(7, 2)
        recorder.close()
        store.stop()
        yield story


@pytest.fixture(scope="module", params=["memory", "recording", "snapshot", "prometheus"])
def history(request, story):
    if request.param == "prometheus":
        with open_prometheus(story.url) as history:
            yield history
    else:
        opened = {"recording": lambda: open_history(story.folder), "snapshot": lambda: repacked(story.store)}
        yield opened.get(request.param, lambda: story.store)()


def test_the_times_are_in_order(history, story):
    assert history.start() < story.early < story.middle < history.now()
    assert history.raw_start("a", LOADS) < story.early
    assert history.raw_start("unknown", LOADS) == inf


def test_one_call_gives_a_metric_for_the_whole_fleet(history, story):
    grid = history.fleet_series((WAITING,), Steps.covering(story.early, story.store.now(), 1))
    assert grid.keys == (("a", 0), ("a", 1), ("b", 0))
    assert grid[WAITING].shape == (len(grid.times), 3)
    np.testing.assert_equal(grid[WAITING][0], [1, 2, np.nan])
    assert np.nanmax(grid[WAITING], axis=0).tolist() == [7, 8, 7]


def test_the_fleet_has_its_figures_at_any_time(history, story):
    figures = [history.fleet_sample(LOADS, at)[WAITING].tolist() for at in (story.early, story.middle, None)]
    assert figures == [[1, 2], [4, 5], [7, 8, 7]]


def test_a_range_of_samples_ends_before_its_end_and_unknown_is_not_zero(history, story):
    series = history.series("a", [WAITING, "token_usage"], end=story.middle)
    assert (np.diff(series.times) > 0).all()
    assert series.times[-1] < story.middle
    assert set(series[WAITING][:, 0]) == {1, 4}
    assert np.isnan(series["token_usage"]).all()
    assert (len(history.series("unknown", [WAITING])), history.latest("unknown", LOADS)) == (0, None)


def test_targets_and_their_settings_are_those_of_the_time(history, story):
    def sizes(at):
        return {info.name: info.settings.get("dp_size") for info in history.targets(at)}

    assert [sizes(story.early), sizes(story.middle), sizes(None)] == [{"a": 2}, {"a": 4}, {"a": 4, "b": None}]


def test_tables_are_those_of_the_time(history, story):
    def rows(row_type):
        return [history.table(row_type, at=at) for at in (story.early, story.middle, None)]

    assert rows(Caller) == [[], [], [CALLER]]
    assert rows(CannotTell) == [[UNDECIDED], [], [replace(UNDECIDED, rule="kv-leak")]]
    assert rows(KvStream) == [[], [STREAM], [STREAM]]
    assert history.table(Caller, "b") == []


def test_findings_have_the_evidence_and_the_words_of_the_time(history, story):
    found = [active_findings(history, at) for at in (story.early, story.middle, None)]
    assert found == [[], [missing(story.since, 3)], [missing(story.since, 2)]]


def test_events_keep_their_codes(history, story):
    assert history.events(end=story.early) == []
    events = {event.kind: event for event in history.events(story.early)}
    assert events.keys() == {"restart", "finding"}
    assert events["restart"].message == message("restarted-as", version="1.0.1")


def test_a_group_that_was_added_is_in_this_catalog_and_no_other(history, story):
    group = history.catalog.group_of["grammars"]
    assert (group.metrics, history.fleet_sample(group, story.middle)["grammars"].tolist()) == (
        OWN.metrics,
        [4],
    )
    assert "grammars" not in BUILT_IN.metrics
