"""Unpacks a log's bytes into whole lines, and hands each line to the extractors that want it."""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import NamedTuple

import msgspec
import webencodings

from sglscope.common.errors import InputError
from sglscope.sglang.request_records import EXPORT_START

MAX_LINE_BYTES = 256 * 1024
"""Longer lines are dropped and counted. Nothing is unpacked or searched in larger pieces, either."""
MAX_PREFIX_CHARS = 2048
CACHE_SIZE = 1024

_GZIP = b"\x1f\x8b"
_SIGNATURE_BYTES = 6
# The libraries filetype and puremagic each know 6 of these 7, but not the journal, and name no command.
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

_CRI = re.compile(rb"\S+ (?P<stream>stdout|stderr) (?P<tag>[PF]) (?P<text>(?:.*[^\r])?)")
_DOCKER = re.compile(rb'(?:\xef\xbb\xbf)?\{"log": ?"(?P<text>.*)", ?"stream": ?"(?P<stream>stdout|stderr)"')
_WRAPPER, _ENDS_BYTES = re.compile(rb' std(?:out|err) [PF] |\{"log"'), 1024
_CRI_PIECE = re.compile(rb"P (?<=std(?:out|err) P )")
_DOCKER_PIECE = re.compile(rb'",(?<!\\n",) ?"stream"')
WRITER = re.compile(
    rb"(?:\x1b\[[\d;]*m)*(?:\(\w+ (pid=\d+(?:, ip=[\w.:]+)?)\)|\[pod/([\w.-]+)/|([\w.-]+) +\| )"
)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(Z|[+-]\d\d:?\d\d)?")
_STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d [\d:.,]{8,})(?: DP(\d{1,9}))?(?: [^\]]*)?\] +(?=[A-Za-z])")
_OTHER_MESSAGE = re.compile(r"""\[\d{4}-\d\d-\d\d [^\]]*\] +(?!(?:INFO|WARNING)\W*$)[A-Za-z]""")


class LineBuffer:
    """Takes a log in chunks of any size, and gives it back as blocks of whole lines in UTF-8."""

    def __init__(self) -> None:
        self.damage: str | None = None
        """What was wrong with a compressed log, if it could not be read to its end."""
        self.overlong_lines = 0
        self.unfinished = b""
        self._head = b""
        self._member: zlib._Decompress | None = None
        self._plain = False
        self._decoder = webencodings.IncrementalDecoder("utf-8")
        self._skipping = False
        self._held: dict[bytes, bytes | None] = {}  # By stream. None marks a line that grew too long.

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """Raises InputError if the log is compressed with something other than gzip."""
        for piece in self._unpack(chunk):
            # Zeros fill the start of a log that was truncated under its writer.
            yield from map(self._join, self._cut(self._decoder.decode(piece).encode().replace(b"\0", b"")))

    def flush(self) -> bytes:
        """Take the unfinished line as a whole one."""
        line, self.unfinished = self.unfinished, b""
        return self._join(line)

    def finish(self) -> bytes:
        """Take all that is still held, because the log has ended."""
        if self._member is not None and self.damage is None:
            self.damage = "the gzip data is cut short, so the end of the log is missing"
        self.unfinished += self._head.replace(b"\0", b"")
        return b"\n".join([self.flush(), *filter(None, self._held.values())])

    def _unpack(self, data: bytes) -> Iterator[bytes]:
        # gzip.GzipFile cannot follow a growing file: it lost data after 9 of 5,516 possible pauses in one.
        while data and self.damage is None:
            if self._plain:
                yield from (data[at : at + MAX_LINE_BYTES] for at in range(0, len(data), MAX_LINE_BYTES))
                return
            if (member := self._member) is None:
                data = self._recognise(self._head + data)
                continue
            try:
                while not member.eof and (piece := member.decompress(data, MAX_LINE_BYTES)):
                    yield piece
                    data = member.unconsumed_tail
            except zlib.error:
                self.damage = "the gzip data is corrupt, so part of the log is missing"
            data, self._member = member.unused_data, None if member.eof else member

    def _recognise(self, data: bytes) -> bytes:
        self._head = data if len(data) < _SIGNATURE_BYTES else b""
        if self._head:
            return b""
        for signature, (kind, command) in _UNREADABLE.items():
            if data.startswith(signature):
                raise InputError(f"it is {kind}. Pipe it through `{command} FILE` and give - as the log")
        self._plain = not data.startswith(_GZIP)
        self._member = None if self._plain else zlib.decompressobj(16 + zlib.MAX_WBITS)
        return data

    def _cut(self, data: bytes) -> Iterator[bytes]:
        while data:
            if self._skipping:
                line_break = _LINE_BREAK.search(data)
                self._skipping = line_break is None
                data = data[line_break.end() :] if line_break else b""
                continue
            # Filling up to the limit, never past it, makes the outcome independent of chunk sizes.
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

    def _join(self, block: bytes) -> bytes:
        """Put together the lines that a container runtime stored as several records."""
        # A runtime wraps every line, so the ends of a block tell whether the rest needs a search.
        ends = block[:_ENDS_BYTES] + block[block.rfind(b"\n", 0, -1) + 1 :][:_ENDS_BYTES]
        if self._held or (
            _WRAPPER.search(ends) and (_CRI_PIECE.search(block) or _DOCKER_PIECE.search(block))
        ):
            return b"\n".join(map(self._join_record, block.split(b"\n")))
        return block

    def _join_record(self, line: bytes) -> bytes:
        record = _CRI.match(line) or _DOCKER.match(line)
        if record is None:
            return line
        joined: bytes | None = line
        if record["stream"] in self._held:
            earlier, start = record.re.match(self._held.pop(record["stream"]) or b""), record.start("text")
            joined = line[:start] + earlier["text"] + line[start:] if earlier else None
            if joined and len(joined) > MAX_LINE_BYTES:
                self.overlong_lines += 1
                joined = None
        if record["tag"] == b"F" if record.re is _CRI else record["text"].endswith(b"\\n"):
            return joined or b""
        self._held[record["stream"]] = joined
        return b""


class Line(msgspec.Struct, frozen=True, gc=False):
    """One line of a log without colours or JSON, with its time and DP rank where it gives them."""

    time: float | None
    rank: int | None
    text: str
    """It still begins with whatever Docker, journald, Ray or a progress bar put before the message."""
    written_time: str = ""

    def search(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Find a message, unless another message, such as a logged prompt, only quotes it."""
        found = pattern.search(self.text, 0, 2 * MAX_PREFIX_CHARS)
        if found is None or found.start() > MAX_PREFIX_CHARS or is_quoting(self.text[: found.start()]):
            return None
        return found


class _DockerRecord(msgspec.Struct):
    log: str
    time: str = ""


_decode_docker = msgspec.json.Decoder(_DockerRecord).decode


def unwrap(raw: bytes, zone: tzinfo | None) -> list[Line]:
    """The lines in one stored line, which are several if carriage returns join them."""
    text = raw.decode("utf-8", "replace").strip().lstrip("\ufeff")
    if text.startswith("{") and not text.startswith(EXPORT_START):
        try:
            record = _decode_docker(text)
        except (msgspec.DecodeError, RecursionError):
            return []
        text = f"{record.time} {record.log}".rstrip()
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if "\r" not in text:
        return [_line(text, zone)]
    first, *others = text.split("\r")
    # A container runtime stamps only the first of the parts.
    stamp = _TIME.search(first, 0, MAX_PREFIX_CHARS)
    wrapper = f"{stamp[0]} " if stamp and stamp[1] else ""
    return [_line(first, zone), *(_line(wrapper + part, zone) for part in others)]


def _line(text: str, zone: tzinfo | None) -> Line:
    stamp = _STAMP.search(text, 0, MAX_PREFIX_CHARS)
    written, rank = stamp.groups() if stamp else ("", None)
    if (stamp is None or stamp.start()) and (first := _TIME.match(text)) and first[1]:
        written = first[0]  # A container runtime's time begins the line, so there is no need to search.
    elif stamp is None or stamp.start():
        # Of several times before the message, the first with a zone counts, or else the last.
        for found in _TIME.finditer(text[: stamp.end() if stamp else MAX_PREFIX_CHARS].partition('"')[0]):
            written = found[0]
            if found[1]:
                break
    return Line(unix_time(written, zone), int(rank) if rank else None, text, written)


@lru_cache(CACHE_SIZE)
def unix_time(text: str, zone: tzinfo | None) -> float | None:
    try:
        moment = datetime.fromisoformat(text)
        return (moment if moment.tzinfo or zone is None else moment.replace(tzinfo=zone)).timestamp()
    except (ValueError, OverflowError, OSError):
        return None


def writer_of(text: str) -> str:
    """The name that Ray, Compose or kubectl put before a line, where they join several logs."""
    found = WRITER.match(text.encode())
    return found[found.lastindex or 0].decode() if found else ""


def is_quoting(prefix: str) -> bool:
    """Whether this start of a line belongs to another message, which quotes the rest of the line."""
    return '"' in prefix or "'" in prefix or _OTHER_MESSAGE.search(prefix) is not None


class Extractor(NamedTuple):
    """Makes a record of each line of one kind."""

    pattern: bytes
    """A regex that selects lines before they are unwrapped. It is fast if it begins with a literal."""
    extract: Callable[[Line], object | None]
    ends_only: bool = False
    """Whether the first and the last such line of each block are enough, which saves parsing the rest."""


class LogReader:
    """Turns one log into records, in the order of its lines and in constant memory."""

    def __init__(
        self,
        extractors: Sequence[Extractor],
        zone: tzinfo | None = None,
        on_block: Callable[[bytes], None] | None = None,
    ) -> None:
        """Times without a zone are taken to be in `zone`, by default the local one."""
        self.buffer = LineBuffer()
        self._extractors, self._zone, self._on_block = extractors, zone, on_block

    def feed(self, chunk: bytes) -> Iterator[list[object]]:
        """The records come in lists of bounded length, since gzip can hide a million in a small chunk."""
        return map(self.records, self.buffer.feed(chunk))

    def flush(self, is_whole: Callable[[Line], object]) -> list[object]:
        """Read a last line that lacks its line break, if `is_whole` accepts it. The log may still grow."""
        return self.records(self.buffer.flush()) if self._accepts(is_whole, self.buffer.unfinished) else []

    def finish(self) -> list[object]:
        return self.records(self.buffer.finish())

    def records(self, block: bytes) -> list[object]:
        if self._on_block:
            self._on_block(block)
        selected = defaultdict[tuple[int, int], dict[Callable[[Line], object], None]](dict)
        for extractor in self._extractors:
            for span in self._select(extractor, block):
                selected[span][extractor.extract] = None  # Once, though several patterns may lead to it.
        return [
            record
            for start, end in sorted(selected)
            for line in unwrap(block[start:end], self._zone)
            for extract in selected[start, end]
            if (record := extract(line)) is not None
        ]

    def _select(self, extractor: Extractor, block: bytes) -> Iterable[tuple[int, int]]:
        forward = _lines_with(extractor.pattern, block)
        if not extractor.ends_only:
            return forward

        def gives_record(span: tuple[int, int]) -> bool:
            return self._accepts(extractor.extract, block[span[0] : span[1]])

        if first := next(filter(gives_record, forward), None):
            return {first, next(filter(gives_record, _lines_from_end(extractor.pattern, block)))}
        return ()

    def _accepts(self, extract: Callable[[Line], object], raw: bytes) -> bool:
        return any(extract(line) is not None for line in unwrap(raw, self._zone))


def _lines_with(pattern: bytes, block: bytes) -> Iterator[tuple[int, int]]:
    """The start and end of each line in which `pattern` is found."""
    for found in re.finditer(b"(?:%b).*" % pattern, block):
        yield block.rfind(b"\n", 0, found.start()) + 1, found.end()


def _lines_from_end(pattern: bytes, block: bytes) -> Iterator[tuple[int, int]]:
    end = len(block)
    while end > 0:
        start = block.rfind(b"\n", 0, end) + 1
        if re.search(pattern, block[start:end]):
            yield start, end
        end = start - 1
