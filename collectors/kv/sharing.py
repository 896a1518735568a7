"""Compares the GPU caches of the ranks that serve one model, within servers and across them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from sglscope.collectors.kv.cache import sample_array
from sglscope.collectors.kv.writer import RankMeter
from sglscope.model.messages import message
from sglscope.model.records import WASTEFUL_COPIES, Accuracy, KvOverlap, KvSharing, TargetInfo
from sglscope.model.sink import Sink
from sglscope.sglang.kv_events import hashes_collide

Hashes = NDArray[np.int64]

MAPPED_RANKS = 32
_USUAL_PAUSE_S = 5.0
# The pause after a comparison also grows with its cost, so a large fleet takes no more of a core.
_BLOCKS_PER_SECOND_OF_PAUSE = 20_000
_RANK_COSTS_BLOCKS = 200
# The share of copies wanders by several points, so the advice changes back only well below its threshold.
_THRIFTY_COPIES = WASTEFUL_COPIES - 0.05


class Sharing:
    """Works out how much the ranks' caches have in common, and writes that to the store."""

    def __init__(self, store: Sink, meters: Mapping[str, Mapping[int, RankMeter]]) -> None:
        self._store, self._meters = store, meters
        self._asked_at: float | None = None
        self._due = self._changed_at = 0.0
        self._states: list[object] = []
        self._wasteful: set[object] = set()  # The groups of peers that were last found so.

    def refresh(self, now: float) -> None:
        """Compare the caches if that is due, or if the ranks or their states have changed."""
        if now == self._asked_at:
            return
        self._asked_at = now
        infos = [info for info in self._store.targets() if info.name in self._meters]
        states: list[object] = [
            (meter, meter.state, meter.stream.clears, meter.stream.catching_up, info.model, info.role)
            for info in infos
            for meter in self._meters[info.name].values()
        ]
        if states != self._states:
            self._states, self._changed_at, self._due = states, now, now
        if now >= self._due:
            # Caches that have just been joined or flushed change fastest, and `status` looks only briefly.
            usual_s = min(_USUAL_PAUSE_S, (now - self._changed_at) / 5)
            self._due = now + max(usual_s, self._compare(infos) / _BLOCKS_PER_SECOND_OF_PAUSE)

    def _compare(self, infos: Iterable[TargetInfo]) -> int:
        """Returns the cost, in blocks."""
        # Prefill and decode servers hold the same blocks by design. An unnamed model may be any model.
        groups: dict[object, list[RankMeter]] = defaultdict(list)
        for info in infos:
            meters = [meter for _, meter in sorted(self._meters[info.name].items())]
            for meter in meters:
                meter.shared_share = None
            connected = [meter for meter in meters if not meter.why_disconnected]
            if connected and not hashes_collide(info.version):
                role = info.role if info.role in ("prefill", "decode") else None
                groups[(info.model, role) if info.model else info.name] += connected
            else:
                why = message("kv-hashes-collide" if connected else "kv-not-connected")
                self._put(info.name, [KvSharing(info.name, detail=why)] if meters else [], [])
        cost, was_wasteful, self._wasteful = 0, self._wasteful, set()
        for group, meters in groups.items():
            peers = _Peers(meters, _THRIFTY_COPIES if group in was_wasteful else WASTEFUL_COPIES)
            if peers.is_wasteful:
                self._wasteful.add(group)
            overlaps = peers.overlaps()
            for target in peers.places:
                whole = all(not meter.why_disconnected for meter in self._meters[target].values())
                self._put(target, [peers.sharing(target, whole)], [o for o in overlaps if o.target == target])
            for meter, held, shared in zip(meters, peers.held.tolist(), peers.shared.tolist(), strict=True):
                meter.shared_share = _share(shared, held) if len(meters) > 1 else None
            cost += int(peers.held.sum()) + _RANK_COSTS_BLOCKS * len(meters)
        return cost

    def _put(self, target: str, sharing: list[KvSharing], overlaps: list[KvOverlap]) -> None:
        self._store.put_rows(KvSharing, target, sharing)
        self._store.put_rows(KvOverlap, target, overlaps)


class _Peers:
    """Ranks of one model and role, all cut down to the thinnest sample among them."""

    def __init__(self, meters: Sequence[RankMeter], wasteful_from: float) -> None:
        self._meters = meters
        self._one_in = max(meter.stream.cache.one_in for meter in meters)
        self._accuracy = self._accuracy_of(meters)
        self._hashes = [sample_array(_gpu_hashes(meter), self._one_in) for meter in meters]
        self.places: dict[str, list[int]] = defaultdict(list)
        for place, meter in enumerate(meters):
            self.places[meter.target].append(place)
        self.held = np.array([len(hashes) for hashes in self._hashes])
        self._distinct, self._copied = _count_copies(self._hashes)
        self._shared_hashes = [hashes[_within(hashes, self._copied)] for hashes in self._hashes]
        self.shared = np.array([len(hashes) for hashes in self._shared_hashes])
        total = int(self.held.sum())
        self._copies = _share(total - self._distinct, total) if len(meters) > 1 else None
        self.is_wasteful = None if self._copies is None else self._copies >= wasteful_from

    def sharing(self, target: str, whole: bool) -> KvSharing:
        """The row of one target. `whole` says that all of its ranks are among the peers."""
        places = self.places[target]
        held, alone = int(self.held[places].sum()), len(self._meters) == 1
        distinct, _ = _count_copies([self._hashes[place] for place in places])
        return KvSharing(
            target,
            accuracy=self._accuracy if whole else "partial",
            detail=message("kv-alone") if alone else None if held else message("kv-empty"),
            kv_duplicate_ratio=_share(held - distinct, held),
            duplicate_accuracy=self._accuracy_of(self._meters[p] for p in places) if whole else "partial",
            shared_share=None if alone else _share(int(self.shared[places].sum()), held),
            peer_duplicate_ratio=self._copies,
            peer_ranks=len(self._meters),
            peer_targets=len(self.places),
            is_wasteful=self.is_wasteful,
        )

    def overlaps(self) -> list[KvOverlap]:
        meters = self._meters[:MAPPED_RANKS]
        holders = np.zeros(len(self._copied), dtype=np.uint32)  # a bit for each rank
        by_rank = [self._copied.searchsorted(hashes) for hashes in self._shared_hashes[:MAPPED_RANKS]]
        for place, blocks in enumerate(by_rank):
            holders[blocks] |= np.uint32(1 << place)
        rows = []
        for meter, blocks, held in zip(meters, by_rank, self.held.tolist(), strict=False):
            bits = np.unpackbits(holders[blocks].astype("<u4").view(np.uint8), bitorder="little")
            in_common = bits.reshape(-1, MAPPED_RANKS).sum(axis=0).tolist()
            for other, common in zip(meters, in_common, strict=False):
                if other is not meter and (share := _share(common, held)) is not None:
                    rows.append(
                        KvOverlap(meter.target, meter.rank, other.target, other.rank, share, self._accuracy)
                    )
        return rows

    def _accuracy_of(self, meters: Iterable[RankMeter]) -> Accuracy:
        if any(meter.state == "partial" for meter in meters):
            return "partial"
        return "sampled" if self._one_in > 1 else "exact"


def _gpu_hashes(meter: RankMeter) -> Hashes:
    """The hashes on a rank's GPU, sorted so that searching them is fast."""
    tiers = [tier.blocks for tier in meter.stream.cache.tiers.values() if tier.level == "gpu"]
    hashes = np.sort(np.fromiter(chain(*tiers), np.int64, sum(map(len, tiers))))
    return hashes if len(tiers) == 1 else np.unique(hashes)


def _count_copies(caches: Sequence[Hashes]) -> tuple[int, Hashes]:
    """The number of distinct hashes, and those that are in several caches, sorted."""
    hashes, counts = np.unique(np.concatenate(caches), return_counts=True)
    return len(hashes), hashes[counts > 1]


def _within(hashes: Hashes, sorted_hashes: Hashes) -> NDArray[np.bool_]:
    return sorted_hashes.searchsorted(hashes, "right") > sorted_hashes.searchsorted(hashes, "left")


def _share(part: int, whole: int) -> float | None:
    return round(part / whole, 4) if whole else None
