"""Plain readers of the simulated fleet's output, which share nothing with the collectors."""

import json

import msgspec
from prometheus_client.parser import text_string_to_metric_families

STORED_FIELDS = ["type", "block_hashes", "parent_block_hash", "token_ids", "block_size"]


def replies(exchanges, kind="loads"):
    return [json.loads(exchange.body) for exchange in exchanges if exchange.kind == kind]


def samples(body):
    return [sample for family in text_string_to_metric_families(body.decode()) for sample in family.samples]


def total(scrape, name, **labels):
    return sum(
        sample.value
        for sample in scrape
        if sample.name == f"sglang:{name}" and labels.items() <= sample.labels.items()
    )


def events(payload):
    """The events of a batch as maps, whichever the dialect."""
    batch = msgspec.msgpack.decode(payload)[1]
    return [
        event if isinstance(event, dict) else dict(zip(STORED_FIELDS, event, strict=False)) for event in batch
    ]


class Blocks:
    """A strict subscriber: it fails on an orphan, a repeated store or an unknown removal."""

    def __init__(self, payloads=()):
        self.sizes = {}
        for payload in payloads:
            self.apply(payload)

    @property
    def tokens(self):
        return sum(self.sizes.values())

    def apply(self, payload):
        for event in events(payload):
            if event["type"] == "AllBlocksCleared":
                self.sizes.clear()
            elif event["type"] == "BlockRemoved":
                for block in event["block_hashes"]:
                    del self.sizes[block]
            else:
                assert event["parent_block_hash"] is None or event["parent_block_hash"] in self.sizes
                assert len(event["token_ids"]) == event["block_size"] * len(event["block_hashes"])
                assert self.sizes.keys().isdisjoint(event["block_hashes"])
                self.sizes |= dict.fromkeys(event["block_hashes"], event["block_size"])
