"""KV events as SGLang encodes them, and a way to feed them in without sockets."""

import msgspec

from sglscope.collectors.kv.subscriber import Subscriber
from sglscope.model.catalog import KV
from sglscope.model.records import KvSharing, KvStream, TargetInfo
from sglscope.sglang.kv_events import decode_batch
from sglscope.storage.memory import Store

PAGE = 4
HOST = "CPU_PINNED"
CLEARED = {"type": "AllBlocksCleared"}


def stored(hashes, medium="GPU", page=PAGE):
    hashes = list(hashes)
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": None,
        "token_ids": [31_999] * (page * len(hashes)),
        "block_size": page,
        "lora_id": None,
        "medium": medium,
    }


def removed(hashes, medium="GPU"):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": medium}


def payload(*events, time=1.0):
    return msgspec.msgpack.encode([time, events, 0])


class Lru:
    """A prefix cache of `capacity` blocks, which evicts before it stores, as SGLang's does."""

    def __init__(self, capacity, page=PAGE):
        self.capacity, self.page = capacity, page
        self.blocks = {}
        self.computed = 0

    def request(self, blocks):
        """Return the events that the request causes."""
        missing = [block for block in blocks if block not in self.blocks]
        for block in reversed(blocks):  # so that a prefix outlives what follows it
            self.blocks.pop(block, None)
            self.blocks[block] = None
        evicted = [
            block for block, _ in zip(self.blocks, range(len(self.blocks) - self.capacity), strict=False)
        ]
        for block in evicted:
            del self.blocks[block]
        self.computed += len(missing)
        return [removed(evicted), stored(missing, page=self.page)]


def zipf_requests(random, documents, length, count):
    """Requests for documents of `length` blocks, a few of which are popular."""
    library = [[random.getrandbits(64) - 2**63 for _ in range(length)] for _ in range(documents)]
    return random.choices(library, [(place + 1) ** -0.8 for place in range(documents)], k=count)


class Harness:
    """A subscriber that is fed as playback feeds it, on a clock that `write` moves."""

    def __init__(self, *memory_bytes):
        self.now = 1000.0
        self.store = Store(clock=lambda: self.now)
        self.subscriber = Subscriber(self.store, *memory_bytes)
        self._sequences = {}

    def add(self, target="a", pool_blocks=1000, model="m", **info):
        settings = {"max_total_num_tokens": pool_blocks * PAGE}
        self.store.put_target(TargetInfo(target, "http://a.invalid", model=model, settings=settings, **info))
        return self

    def send(self, *events, target="a", rank=0, skip=0):
        sequence = self._sequences[target, rank] = self._sequences.get((target, rank), -1) + 1 + skip
        batch = decode_batch(sequence, payload(*events, time=self.now))
        self.subscriber.writer(target).stream(rank).live(batch)

    def write(self, after_s=1, reasons=None):
        self.now += after_s
        for info in self.store.targets():
            self.subscriber.writer(info.name).write(self.now, (reasons or {}).get(info.name, {}))

    def row(self, target="a", rank=0):
        return self.store.table(KvStream, target)[rank]

    def sharing(self, target="a"):
        (row,) = self.store.table(KvSharing, target)
        return row

    def figure(self, metric, target="a", rank=0):
        return self.store.latest(target, KV)[metric][rank]
