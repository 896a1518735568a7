"""Decodes KV-cache events, which are arrays up to 0.5.19 and maps since. Token ids are skipped."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.msgpack import Decoder

from sglscope.common.errors import DecodeError
from sglscope.sglang.releases import NEWEST, parse_release

UNSPECIFIED_TIER = "unspecified"  # before 0.5.9 there is no medium, and only the GPU's cache emits

_END_OF_REPLAY = b"\xff" * 8
_LEVELS = {"GPU": "gpu", UNSPECIFIED_TIER: "gpu", "CPU_PINNED": "host"}


@dataclass(slots=True)
class Stored:
    """Blocks that were added to a tier."""

    tier: str  # the medium, with "@owner" where the memory is not the engine's own
    hashes: list[int]
    block_size: int


@dataclass(slots=True)
class Removed:
    """Blocks that were taken out of a tier."""

    tier: str
    hashes: list[int]


@dataclass(slots=True)
class Cleared:
    """The whole cache was emptied."""


KvEvent = Stored | Removed | Cleared


@dataclass(frozen=True, slots=True)
class Batch:
    """The events that a rank published in one message."""

    sequence: int
    time: float | None  # by the server's clock; None if the payload was unreadable
    events: list[KvEvent]  # neighbours that differ only in their hashes are joined
    errors: int = 0
    error: str | None = None


_Name = Annotated[str, Meta(max_length=100)]
_Hashes = list[Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]]


# Arrays go by position, so these name every field up to the last that we read. Raw ones are not decoded.
class _StoredMap(Struct, tag="BlockStored", gc=False, kw_only=True):
    block_hashes: _Hashes
    parent_block_hash: Raw = Raw()
    token_ids: Raw = Raw()
    block_size: Annotated[int, Meta(ge=1, le=1 << 20)]
    lora_id: Raw = Raw()
    medium: _Name | None = None
    salt_in_arrays: Raw = Raw()
    ownership: _Name | None = None


class _RemovedMap(Struct, tag="BlockRemoved", gc=False):
    block_hashes: _Hashes
    medium: _Name | None = None
    ownership: _Name | None = None


class _ClearedMap(Struct, tag="AllBlocksCleared", gc=False):
    pass


class _StoredArray(_StoredMap, tag="BlockStored", array_like=True):
    pass


class _RemovedArray(_RemovedMap, tag="BlockRemoved", array_like=True):
    pass


class _ClearedArray(_ClearedMap, tag="AllBlocksCleared", array_like=True):
    pass


_Map = _StoredMap | _RemovedMap | _ClearedMap
_Array = _StoredArray | _RemovedArray | _ClearedArray
_EventT = TypeVar("_EventT")


class _Envelope(Struct, Generic[_EventT], array_like=True):
    time: float
    events: list[_EventT]


_WHOLE_BATCH = (Decoder(_Envelope[_Map]), Decoder(_Envelope[_Array]))
_RAW_BATCH = (Decoder(_Envelope[Raw]),)
_ONE_EVENT = (Decoder(_Map), Decoder(_Array))
_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)


def decode_batch(sequence: int, payload: bytes) -> Batch:
    """An unreadable payload or event is counted, not raised: its place in the sequence still matters."""
    whole = _decode(payload, _WHOLE_BATCH)
    envelope = whole or _decode(payload, _RAW_BATCH)
    if envelope is None or not isfinite(envelope.time):
        return Batch(sequence, None, [], 1, "a payload that is not a batch of events")
    if whole:
        return Batch(sequence, whole.time, _join(whole.events))
    events = [event for raw in envelope.events if (event := _decode(raw, _ONE_EVENT)) is not None]
    errors = len(envelope.events) - len(events)
    error = "an event of an unknown shape" if errors else None
    return Batch(sequence, envelope.time, _join(events), errors, error)


def _decode(data: bytes | Raw, decoders: Iterable[Decoder[Any]]) -> Any:
    """The result of the first decoder that accepts the data, or None."""
    for decoder in decoders:
        try:
            return decoder.decode(data)
        except _UNREADABLE:
            continue
    return None


def _join(wire_events: Iterable[_Map]) -> list[KvEvent]:
    """Older releases send an event per block, and a run of blocks is far cheaper to apply."""
    events: list[KvEvent] = []
    hashes: list[int] = []
    last_kind = None
    for event in wire_events:
        if isinstance(event, _ClearedMap):
            events.append(Cleared())
            last_kind = None
            continue
        size = event.block_size if isinstance(event, _StoredMap) else None
        if (kind := (size, event.medium, event.ownership)) == last_kind:
            hashes += event.block_hashes
            continue
        last_kind, hashes = kind, event.block_hashes
        tier = (event.medium or UNSPECIFIED_TIER) + ("" if event.ownership is None else f"@{event.ownership}")
        events.append(Removed(tier, hashes) if size is None else Stored(tier, hashes, size))
    return events


def decode_message(frames: Sequence[bytes]) -> Batch | None:
    """Read a published or replayed message, both of which end in sequence and payload. None ends a replay."""
    if len(frames) < 2 or len(frames[-2]) != 8:
        raise DecodeError("a message without a sequence number")
    if frames[-2] == _END_OF_REPLAY:
        return None
    return decode_batch(int.from_bytes(frames[-2]), frames[-1])


def replay_request(start: int) -> list[bytes]:
    return [b"", start.to_bytes(8)]


def level_of(tier: str) -> str:
    """Sort a tier into "gpu", "host" or "storage"."""
    return _LEVELS.get(tier.partition("@")[0], "storage")


def hashes_collide(version: str | None) -> bool:
    """Up to 0.5.5 a hash covers a page's own tokens, and not the prefix before them."""
    return (parse_release(version) or NEWEST) <= (0, 5, 5)


def miscounts(version: str | None) -> bool:
    """Besides those collisions, 0.5.6 reports the pages of a split tree node as removed."""
    return (parse_release(version) or NEWEST) <= (0, 5, 6)
