"""Collectors that have seen a recording or a simulated fleet, with no sockets and no waiting."""

from sglscope.config.settings import Settings
from sglscope.model.targets import Target
from sglscope.simulation import fleet as offline
from sglscope.simulation.exchange import Exchange
from sglscope.simulation.scenarios import FleetSpec
from sglscope.watching.collector import Collector
from sglscope.watching.running import play


def played(exchanges, **settings):
    """A collector whose store holds the exchanges, and whose clock stands at the last of them."""
    exchanges = list(exchanges)
    names = dict.fromkeys(exchange.server for exchange in exchanges)
    targets = tuple(Target(name, f"http://{name}.invalid:30000") for name in names)
    collector = Collector(Settings(targets, **settings), since=exchanges[0].time)
    play(collector, exchanges)
    collector.store.clock = lambda: exchanges[-1].time
    return collector


def simulated(seconds, **spec):
    return played(offline.play(FleetSpec(**spec), seconds), simulated=True)


def recorded_exchanges(recording, server="a"):
    facts = recording.facts
    exchanges = [
        Exchange(facts["marks"]["ready"], server, "server_info", recording.bytes("server_info.json"))
    ]
    for row in recording.rows("loads.jsonl"):
        kind = "get_load" if row["path"].startswith("/get_load") else "loads"
        kind = "timeout" if "Timeout" in row.get("error", "") else kind
        exchanges.append(Exchange(row["t"], server, kind, row["body"] and row["body"].encode()))
    for row in recording.rows("kv.jsonl"):
        payload = bytes.fromhex(row["payload_hex"])
        exchanges.append(Exchange(row["t"], server, "kv", payload, row["rank"], row["seq"]))
    for file, time in facts["metrics_scrapes"].items():
        if recording.has(file):
            exchanges.append(Exchange(time, server, "metrics", recording.bytes(file)))
    return sorted(exchanges, key=lambda exchange: exchange.time)
