"""Recorded traffic from servers, and a file of it that can be read while it grows."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

LENGTH_BYTES = 4


class Exchange(NamedTuple):
    """One reply or KV batch from a server, as a collector would receive it."""

    time: float
    server: str
    # server_info, loads, get_load, metrics, kv, or timeout for a poll that hung. A router has workers and
    # router_metrics.
    kind: str
    body: bytes | None  # None when the server did not answer
    rank: int = 0
    seq: int = 0


def write_exchanges(file: BinaryIO, exchanges: Iterable[Exchange]) -> None:
    for exchange in exchanges:
        record = msgspec.msgpack.encode(exchange)
        file.write(len(record).to_bytes(LENGTH_BYTES) + record)
    file.flush()


def read_exchanges(path: Path) -> Iterator[Exchange]:
    decoder = msgspec.msgpack.Decoder(Exchange)
    with path.open("rb") as file:
        while len(header := file.read(LENGTH_BYTES)) == LENGTH_BYTES:
            length = int.from_bytes(header)
            record = file.read(length)
            if len(record) < length:
                return  # We have caught up with the writer.
            yield decoder.decode(record)
