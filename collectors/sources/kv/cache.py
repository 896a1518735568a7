"""What one rank's cache holds, by tier, as far as its events tell."""

from dataclasses import dataclass, field

from sglscope.collectors import limits
from sglscope.collectors.protocol.kv_events import Removed, Stored, tier_of


@dataclass(slots=True)
class TierContents:
    sizes: dict[int, int] = field(default_factory=dict)  # tokens by block hash
    tokens: int = 0
    stored_tokens: int = 0
    evicted_tokens: int = 0
    block_size: int = 0


class RankCache:
    def __init__(self) -> None:
        self.tiers: dict[str, TierContents] = {}

    def apply(self, event: Stored | Removed) -> bool:
        """Returns False if the event names one tier too many."""
        name = tier_of(event)
        tier = self.tiers.get(name)
        if tier is None:
            if len(self.tiers) == limits.KV_TIERS_PER_RANK:
                return False
            tier = self.tiers[name] = TierContents()
        if isinstance(event, Stored):
            _store(tier, event)
        else:
            _remove(tier, event)
        return True

    def clear(self) -> None:
        for tier in self.tiers.values():
            tier.sizes, tier.tokens = {}, 0


def _store(tier: TierContents, event: Stored) -> None:
    sizes, size = tier.sizes, event.block_size
    replaced = 0
    for block in event.block_hashes:
        replaced += sizes.get(block, 0)
        sizes[block] = size
    stored = size * len(event.block_hashes)
    tier.tokens += stored - replaced
    tier.stored_tokens += stored
    tier.block_size = size


def _remove(tier: TierContents, event: Removed) -> None:
    known = [size for block in event.block_hashes if (size := tier.sizes.pop(block, None)) is not None]
    tier.tokens -= sum(known)
    # A removal has no size, and after a late join most are of blocks that we never saw stored.
    tier.evicted_tokens += sum(known) + (len(event.block_hashes) - len(known)) * tier.block_size
