"""KV-cache events: arrays up to 0.5.19, maps since. Token ids are skipped, never built."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from sglscope.collectors.errors import DecodeError

UNSPECIFIED_TIER = "unspecified"  # before 0.5.9 there is no medium, and only the GPU's cache emits

_END_OF_REPLAY = b"\xff" * 8

_Name = Annotated[str, msgspec.Meta(max_length=100)]
_Hashes = list[Annotated[int, msgspec.Meta(ge=-(1 << 63))]]


class _Skipped(Struct, array_like=True, gc=False):
    """Matches an array of any length and keeps none of it."""


class Stored(Struct, tag="BlockStored", gc=False):
    block_hashes: _Hashes
    parent_block_hash: int | None = None
    token_ids: _Skipped | None = None
    block_size: Annotated[int, msgspec.Meta(ge=0, le=1 << 20)] = 0
    lora_id: Any = None
    medium: _Name | None = None
    salt_in_arrays: Any = None  # holds the place of an array's eighth element
    ownership: _Name | None = None


class Removed(Struct, tag="BlockRemoved", gc=False):
    block_hashes: _Hashes
    medium: _Name | None = None
    ownership: _Name | None = None


class Cleared(Struct, tag="AllBlocksCleared", gc=False):
    pass


class _StoredArray(Stored, tag="BlockStored", array_like=True):
    pass


class _RemovedArray(Removed, tag="BlockRemoved", array_like=True):
    pass


class _ClearedArray(Cleared, tag="AllBlocksCleared", array_like=True):
    pass


class _Envelope(Struct, array_like=True):
    time: float
    events: list[msgspec.Raw]


KvEvent = Stored | Removed | Cleared

_decode_envelope = msgspec.msgpack.Decoder(_Envelope).decode
_decode_map = msgspec.msgpack.Decoder(KvEvent).decode
_decode_array = msgspec.msgpack.Decoder(_StoredArray | _RemovedArray | _ClearedArray).decode
_MAP_MARKERS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)


@dataclass(frozen=True, slots=True)
class Batch:
    sequence: int
    time: float | None  # by the server's clock; None if the payload was unreadable
    events: list[KvEvent]
    errors: int = 0
    error: str | None = None


def decode_batch(sequence: int, payload: bytes) -> Batch:
    """An unreadable payload or event is counted, not raised: its place in the sequence still matters."""
    try:
        envelope = _decode_envelope(payload)
    except _UNREADABLE:
        return Batch(sequence, None, [], 1, "a payload that is not a batch of events")
    events: list[KvEvent] = []
    for raw in envelope.events:
        decode = _decode_map if memoryview(raw)[0] in _MAP_MARKERS else _decode_array
        try:
            events.append(decode(raw))
        except _UNREADABLE:
            continue
    errors = len(envelope.events) - len(events)
    return Batch(sequence, envelope.time, events, errors, "an event of an unknown shape" if errors else None)


def decode_message(frames: Sequence[bytes]) -> Batch | None:
    """Read a published or replayed message, both of which end in sequence and payload. None ends a replay."""
    if len(frames) < 2 or len(frames[-2]) != 8:
        raise DecodeError("a message without a sequence number")
    if frames[-2] == _END_OF_REPLAY:
        return None
    return decode_batch(int.from_bytes(frames[-2]), frames[-1])


def replay_request(start: int) -> list[bytes]:
    return [b"", start.to_bytes(8)]


def tier_of(event: Stored | Removed) -> str:
    """The medium, with its owner where the memory is not the engine's own."""
    medium = event.medium or UNSPECIFIED_TIER
    return medium if event.ownership is None else f"{medium}@{event.ownership}"


def level_of(tier: str) -> str:
    """Sort a tier into "gpu", "host" or "storage"."""
    medium = tier.partition("@")[0]
    return {"GPU": "gpu", UNSPECIFIED_TIER: "gpu", "CPU_PINNED": "host"}.get(medium, "storage")
