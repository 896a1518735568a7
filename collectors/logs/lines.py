"""Turns a log's bytes into blocks of whole lines, also where a container runtime has wrapped them."""

import codecs
import re
import zlib
from collections.abc import Iterator

import msgspec

from sglscope.common.errors import InputError
from sglscope.common.files import utf16_encoding

MAX_LINE_BYTES = 256 * 1024
"""Longer lines are dropped and counted. Nothing is unpacked or searched in larger pieces, either."""

_GZIP = b"\x1f\x8b"
_SIGNATURE_BYTES = 6
_UNREADABLE = {
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", "zstd -dc"),
    b"\xfd7zXZ\x00": ("compressed with xz", "xz -dc"),
    b"\x04\x22\x4d\x18": ("compressed with lz4", "lz4 -dc"),
    b"BZh": ("compressed with bzip2", "bzip2 -dc"),
    b"PK\x03\x04": ("a zip archive", "unzip -p"),
    b"7z\xbc\xaf\x27\x1c": ("a 7-Zip archive", "7z e -so"),
    b"LPKSHH": ("a binary journal", "journalctl --all --file"),
}
_LINE_BREAK = re.compile(rb"[\r\n]")


class Unpacker:
    """Undoes gzip, of any number of members, and passes other bytes through."""

    def __init__(self) -> None:
        self.damage: str | None = None
        self._head = b""
        self._member: zlib._Decompress | None = None
        self._plain = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        while data and self.damage is None:
            if self._plain:
                yield from _pieces(data)
                return
            if self._member is None:
                data = self._recognise(data)
            else:
                yield from self._inflate(self._member, data)
                data = self._member.unused_data
                if self._member.eof:
                    self._member = None

    def finish(self) -> bytes:
        if self._member is not None and self.damage is None:
            self.damage = "the gzip data is cut short, so the end of the log is missing"
        return self._head

    def _recognise(self, data: bytes) -> bytes:
        data, self._head = self._head + data, b""
        if len(data) < _SIGNATURE_BYTES:
            self._head = data
            return b""
        for signature, (kind, command) in _UNREADABLE.items():
            if data.startswith(signature):
                raise InputError(f"it is {kind}. Pipe it through `{command} FILE` and give - as the log")
        if data.startswith(_GZIP):
            self._member = zlib.decompressobj(16 + zlib.MAX_WBITS)
        else:
            self._plain = True
        return data

    def _inflate(self, member: "zlib._Decompress", data: bytes) -> Iterator[bytes]:
        try:
            while not member.eof and (piece := member.decompress(data, MAX_LINE_BYTES)):
                yield piece
                data = member.unconsumed_tail
        except zlib.error:
            self.damage = "the gzip data is corrupt, so part of the log is missing"


class Transcoder:
    """Turns UTF-16, which PowerShell's redirection writes, into UTF-8."""

    def __init__(self) -> None:
        self._head: bytes | None = b""
        self._utf16: codecs.IncrementalDecoder | None = None

    def feed(self, data: bytes) -> bytes:
        if self._head is not None:
            data = self._head + data
            if len(data) < 4:
                self._head = data
                return b""
            self._head = None
            if encoding := utf16_encoding(data):
                self._utf16 = codecs.getincrementaldecoder(encoding)("replace")
        if self._utf16 is not None:
            data = self._utf16.decode(data).encode()
        # Zeros fill the start of a log that was truncated under its writer.
        return data.replace(b"\0", b"")


class LineCutter:
    """Gives out whole lines only, and holds the unfinished one back."""

    def __init__(self) -> None:
        self.overlong_lines = 0
        self.unfinished = b""
        self._skipping = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        while data:
            if self._skipping:
                data = self._skip_to_line_break(data)
                continue
            # Topping up to the limit, never past it, makes the outcome independent of chunk sizes.
            room = MAX_LINE_BYTES - len(self.unfinished)
            text, data = self.unfinished + data[:room], data[room:]
            end = text.rfind(b"\n") + 1
            if not end and len(text) == MAX_LINE_BYTES:
                # A progress bar redraws itself with carriage returns, and may never end its line.
                end = text.rfind(b"\r") + 1
                if not end:
                    self.overlong_lines += 1
                    self._skipping, text = True, b""
            self.unfinished = text[end:]
            if end:
                yield text[:end]

    def finish(self) -> bytes:
        line, self.unfinished = self.unfinished, b""
        return line

    def _skip_to_line_break(self, data: bytes) -> bytes:
        line_break = _LINE_BREAK.search(data)
        self._skipping = line_break is None
        return data[line_break.end() :] if line_break else b""


def _pieces(data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), MAX_LINE_BYTES):
        yield data[start : start + MAX_LINE_BYTES]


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
