"""A History in which every piece of outside text tries to be markup."""

from msgspec.structs import replace

from sglscope.sglang.logs.extractors import Call
from sglscope.simulation import fleet as offline
from sglscope.simulation.scenarios import FleetSpec
from sglscope.watching.running import play
from tests.support.playing import played

MARKUP = "</script><img src=x onerror=\"document.title='ran'\">$$x$$'"


def hostile_store(ranks=2):
    spec = FleetSpec(2, ranks, scenario="rank-silent", incident_at_s=5)
    exchanges = [each._replace(server=each.server + MARKUP) for each in offline.play(spec, 20)]
    # The markup goes in at the start, so that a page that shows an earlier time has it too.
    first = [each for each in exchanges if each.time == exchanges[0].time]
    collector = played(first)
    store = collector.store
    for name, writer in collector.writers.items():
        writer.call_counter.logged([Call(store.now(), MARKUP, "/get_load", 200, MARKUP)], False, store.now())
        info = store.target(name)
        settings = {**info.settings, "load_balance_method": MARKUP}
        store.put_target(replace(info, model=MARKUP, labels={MARKUP: name}, settings=settings))
    play(collector, exchanges[len(first) :])
    store.clock = lambda: exchanges[-1].time
    collector.evaluate(store.now(), final=True)
    return store
