"""Residency, duplication and re-stores against a naive model, through gaps, replays, clears and tiers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglscope.model.records import KvOverlap
from sglscope.sglang.kv_events import decode_batch
from tests.collectors.kv.events import CLEARED, HOST, PAGE, Harness, payload, removed, stored

pytestmark = pytest.mark.slow

TIERS = ("GPU", HOST, "DISK")

hashes = st.lists(st.integers(-3, 4), min_size=1, max_size=5)
tiers = st.sampled_from(("GPU", "GPU", *TIERS))
changes = st.builds(stored, hashes, tiers) | st.builds(removed, hashes, tiers)
events = st.integers(0, 19).flatmap(lambda draw: st.just(CLEARED) if draw == 19 else changes)
# live: arrives as usual. early: in the replay of a gap before it, too. replayed: only there. lost: never.
fates = st.sampled_from(("live", "live", "early", "replayed", "lost"))
streams = st.lists(st.tuples(fates, st.lists(events, min_size=1, max_size=4)), min_size=3, max_size=12)


class Naive:
    """Applies, one block at a time, every batch that was not lost."""

    def __init__(self, stream):
        self.tiers = {tier: set() for tier in TIERS}
        self.evicted = set()
        self.computed = self.restored = self.lost = self.clears = 0
        self.exact = True
        for fate, batch in stream:
            if fate == "lost":
                self.lost += 1
                self.exact = False
                continue
            for event in batch:
                self.apply(event)

    def apply(self, event):
        if event == CLEARED:
            for blocks in (*self.tiers.values(), self.evicted):
                blocks.clear()
            self.clears += 1
            self.exact = True
        for block in event.get("block_hashes", ()):
            if event["type"] == "BlockStored":
                if event["medium"] == "GPU" and not self.holds(block):
                    self.computed += 1
                    self.restored += block in self.evicted
                self.evicted.discard(block)
                self.tiers[event["medium"]].add(block)
            else:
                self.tiers[event["medium"]].discard(block)
                if not self.holds(block):
                    self.evicted.add(block)

    def holds(self, block):
        return any(block in blocks for blocks in self.tiers.values())


def deliver(stream, to):
    """Play the part of the sockets."""
    batches = [
        (fate, decode_batch(sequence, payload(*batch, time=float(sequence))))
        for sequence, (fate, batch) in enumerate(stream)
    ]
    to.can_replay = True
    for place, (fate, batch) in enumerate(batches):
        if fate in ("live", "early"):
            to.live(batch)
        published = place + 1
        while published < len(batches) and batches[published][0] == "early":
            published += 1
        while to.replaying:
            start, to.replay_request = to.replay_request, None
            for kept, again in batches[start:published]:
                if kept != "lost" and to.replay_request is None:
                    to.replayed(again)
            if to.replay_request is None:
                to.replay_ended(complete=True)


@settings(derandomize=True, deadline=None, max_examples=120)
@given(st.lists(streams, min_size=2, max_size=3))
def test_the_figures_are_those_of_a_naive_model(ranks):
    ranks = [[("live", [stored([9])]), *stream, ("live", [stored([9])])] for stream in ranks]
    harness = Harness().add()
    for rank, stream in enumerate(ranks):
        deliver(stream, harness.subscriber.writer("a").stream(rank))
    harness.write()

    models = [Naive(stream) for stream in ranks]
    on_gpu = [model.tiers["GPU"] for model in models]
    for rank, model in enumerate(models):
        row = harness.row(rank=rank)
        resident = {name: (tier.blocks, tier.tokens) for name, tier in row.tiers.items() if tier.blocks}
        assert resident == {name: (len(held), len(held) * PAGE) for name, held in model.tiers.items() if held}
        assert (row.lost_batches, row.clears, row.restarts) == (model.lost, model.clears, 0)
        assert row.state == ("exact" if model.exact else "partial")
        assert harness.figure("kv_computed_tokens", rank=rank) == model.computed * PAGE
        assert harness.figure("kv_restored_tokens", rank=rank) == model.restored * PAGE
        others = set().union(*on_gpu[:rank], *on_gpu[rank + 1 :])
        assert harness.figure("kv_shared_share", rank=rank) == share(on_gpu[rank], others)
    total, distinct = sum(map(len, on_gpu)), len(set().union(*on_gpu))
    assert harness.sharing().kv_duplicate_ratio == round((total - distinct) / total, 4)
    assert [overlap.share for overlap in harness.store.table(KvOverlap)] == [
        share(own, other) for own in on_gpu for other in on_gpu if other is not own
    ]


def share(own, others):
    return round(len(own & others) / len(own), 4)
