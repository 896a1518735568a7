"""A History in which every piece of outside text tries to be markup."""

from msgspec.structs import replace

from sglscope.collectors.logs.extractors import Call
from sglscope.simulation import fleet as offline
from sglscope.simulation.scenarios import FleetSpec
from tests.support.playing import played

MARKUP = "</script><img src=x onerror=\"document.title='ran'\">$$x$$'"


def hostile_store(ranks=2):
    spec = FleetSpec(2, ranks, scenario="rank-silent", incident_at_s=5)
    collector = played(each._replace(server=each.server + MARKUP) for each in offline.play(spec, 20))
    store = collector.store
    for name, writer in collector.writers.items():
        writer.call_counter.logged([Call(store.now(), MARKUP, "/get_load", 200, MARKUP)], False, store.now())
        info = store.target(name)
        settings = {**info.settings, "load_balance_method": MARKUP}
        store.put_target(replace(info, model=MARKUP, labels={MARKUP: name}, settings=settings))
    collector.evaluate(store.now(), final=True)
    return store
