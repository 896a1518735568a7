"""The records in which container runtimes store a program's output: Docker's JSON lines, and CRI."""

import re

import msgspec

from sglscope.collectors.protocol.log_bytes import MAX_LINE_BYTES

_CRI = re.compile(rb"\S+ (?P<stream>stdout|stderr) (?P<tag>[PF]) (?P<text>(?:.*[^\r])?)")
_DOCKER = re.compile(rb'(?:\xef\xbb\xbf)?\{"log": ?"(?P<text>.*)", ?"stream": ?"(?P<stream>stdout|stderr)"')
_CRI_PIECE = re.compile(rb" P (?:(?<=stdout P )|(?<=stderr P ))")
_DOCKER_PIECE = re.compile(rb'",(?<!\\n",) ?"stream"')


class _DockerRecord(msgspec.Struct):
    log: str
    time: str = ""


_decode_docker = msgspec.json.Decoder(_DockerRecord).decode


def unwrap_json(line: str) -> str:
    """Rewrite a JSON record as `docker logs --timestamps` would print it. Other JSON says nothing."""
    try:
        record = _decode_docker(line)
    except (msgspec.DecodeError, RecursionError):
        return ""
    return f"{record.time} {record.log}"


class PieceJoiner:
    """Puts together the lines that a runtime stored as several records, for each stream apart."""

    def __init__(self) -> None:
        self.overlong_lines = 0
        self._held: dict[bytes, bytes | None] = {}  # None: the line has grown too long

    def feed(self, block: bytes) -> bytes:
        if not self._held and not _has_pieces(block):
            return block
        return b"\n".join([self._join(line) for line in block.split(b"\n")])

    def finish(self) -> bytes:
        held, self._held = self._held, {}
        return b"\n".join(record for record in held.values() if record)

    def _join(self, line: bytes) -> bytes:
        if record := _CRI.match(line):
            is_last = record["tag"] == b"F"
        elif record := _DOCKER.match(line):
            is_last = record["text"].endswith(b"\\n")
        else:
            return line
        stream = record["stream"]
        joined = self._extend(self._held.pop(stream), record) if stream in self._held else line
        if is_last:
            return joined or b""
        self._held[stream] = joined
        return b""

    def _extend(self, held: bytes | None, record: re.Match[bytes]) -> bytes | None:
        """The new record, with the held one's text put before its own."""
        earlier = record.re.match(held or b"")
        if earlier is None:
            return None
        line, start = record.string, record.start("text")
        joined = line[:start] + earlier["text"] + line[start:]
        if len(joined) > MAX_LINE_BYTES:
            self.overlong_lines += 1
            return None
        return joined


def _has_pieces(block: bytes) -> bool:
    return bool(_CRI_PIECE.search(block) or (b'{"log"' in block and _DOCKER_PIECE.search(block)))
