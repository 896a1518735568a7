from msgspec.structs import replace

from sglscope.diagnosis.rules import RULES
from sglscope.model.catalog import LOADS
from sglscope.model.records import Event, Finding, Service
from sglscope.model.samples import Sample
from sglscope.storage.findings import worst_moment
from sglscope.storage.snapshot.archive import pack
from sglscope.storage.snapshot.unpacking import unpack
from tests.storage.stores import T0, Harness


def store_with(queues, *findings):
    """Each finding is its severity, start, end and rule."""
    store = Harness()
    for second in range(301):
        store.time = T0 + second
        sample = Sample.unknown(LOADS, store.time, (0,))
        sample["num_waiting_reqs"] = queues.get(second, 0)
        store.append("a", sample)
        store.put_rows(Service, "a", [Service("a", "degraded" if second in queues else "ok")])
    for severity, since, until, rule in findings:
        found = Finding(
            "a", rule, severity, (), T0 + since, category=RULES[rule].category if rule in RULES else "risk"
        )
        store.add_event(Event.about(found, found.since))
        if until:
            store.add_event(Event.about(replace(found, until=T0 + until), T0 + until))
    return store


def worst(store, start=0, end=300):
    found = worst_moment(store, T0 + start, T0 + end)
    return found and (found.time - T0, found.finding.rule)


def test_severity_comes_before_the_queue_and_the_range_limits_both():
    store = store_with({50: 90, 203: 4, 207: 2}, ("warning", 10, 150, "long"), ("critical", 200, 210, "bad"))
    assert worst(store) == (203, "bad")
    assert worst(store, end=190) == (50, "long")
    assert worst(store, start=220) is None


def test_without_a_queue_it_is_the_middle_or_the_end_of_what_lasts():
    assert worst(store_with({}, ("critical", 100, 140, "unreachable"))) == (120, "unreachable")
    assert worst(store_with({}, ("critical", 100, None, "unreachable"))) == (300, "unreachable")


def test_a_chore_is_not_an_incident():
    assert (
        worst(store_with({50: 9}, ("critical", 1, None, "legacy-caller"), ("info", 1, 99, "paused"))) is None
    )


def test_a_snapshot_holds_the_tables_of_that_very_moment():
    store = store_with({203: 4}, ("critical", 200, 210, "bad"))
    file = unpack(pack(store, T0, T0 + 300), "file")
    assert worst(file) == (203, "bad")
    assert file.table(Service, at=T0 + 203)[0].state == "degraded"
