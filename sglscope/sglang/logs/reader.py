"""Cuts a log's bytes into whole lines, and hands each line to the extractors that want it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, tzinfo
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import msgspec
import webencodings

from sglscope.model.runs import NO_PLACE, LogPlace
from sglscope.sglang.request_records import EXPORT_START

MAX_LINE_BYTES = 256 * 1024
"""Longer lines are dropped and counted. Nothing is searched in larger pieces, either."""
MAX_PREFIX_CHARS = 2048
CACHE_SIZE = 1024

_LINE_BREAK = re.compile(rb"[\r\n]")
_OPENING_STAMP, _MOST_LOOKALIKES = re.compile(rb"\[20\d\d-\d\d-\d\d "), 20

_CRI = re.compile(rb"\S+ (?P<stream>stdout|stderr) (?P<tag>[PF]) (?P<text>(?:.*[^\r])?)")
_DOCKER = re.compile(rb'\{"log": ?"(?P<text>.*)", ?"stream": ?"(?P<stream>stdout|stderr)"')
_WRAPPER, _OPENING_BYTES = re.compile(rb' std(?:out|err) [PF] |\{"log"'), 65_536
_CRI_PIECE = re.compile(rb"P (?<=std(?:out|err) P )")
_DOCKER_PIECE = re.compile(rb'",(?<!\\n",) ?"stream"')
# With --use-ray each scheduler is an actor of its own, though all of them belong to one server.
WRITER = re.compile(
    rb"(?:\x1b\[[\d;]*m)*"
    rb"(?:\((?!SchedulerActor )\w+ (pid=\d+(?:, ip=[\w.:]+)?)\)|\[pod/([\w.-]+)/|([\w.-]+) +\| )"
)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(Z|[+-]\d\d:?\d\d)?")
STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d [\d:.,]{8,})(?: DP(\d{1,9}))?(?: [^\]]*)?\] +(?=[A-Za-z])")
# A logging config may put a level, and a logger's name or a place in the code, before each message.
_LEVEL = r"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)(?:\W+\w+[.:][\w.:]*\w)?"
_OTHER_MESSAGE = re.compile(rf"\[\d{{4}}-\d\d-\d\d [^\]]*\] +(?!{_LEVEL}\W*$)[A-Za-z]")


class LineBuffer:
    """Takes a log in chunks of any size, and gives it back as blocks of whole lines in UTF-8."""

    def __init__(self) -> None:
        self.overlong_lines = 0
        self.unfinished = b""
        self._decoder = webencodings.IncrementalDecoder("utf-8")
        self._skipping = self._is_wrapped = False
        self._unread_opening = _OPENING_BYTES
        self._held: dict[bytes, bytes | None] = {}  # By stream. None marks a line that grew too long.

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        for start in range(0, len(chunk), MAX_LINE_BYTES):
            piece = chunk[start : start + MAX_LINE_BYTES]
            # Zeros fill the start of a log that was truncated under its writer.
            yield from map(self._join, self._cut(self._decoder.decode(piece).encode().replace(b"\0", b"")))

    def flush(self) -> bytes:
        """Take the unfinished line as a whole one."""
        line, self.unfinished = self.unfinished, b""
        return self._join(line)

    def finish(self) -> bytes:
        """Take all that is still held, because the log has ended."""
        return b"\n".join([self.flush(), *filter(None, self._held.values())])

    def _cut(self, data: bytes) -> Iterator[bytes]:
        while data:
            if self._skipping:
                line_break = _LINE_BREAK.search(data)
                self._skipping = line_break is None
                data = data[line_break.start() :] if line_break else b""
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
        # A runtime wraps every line, so the opening of a log tells whether the rest needs a search.
        self._is_wrapped |= _WRAPPER.search(block, 0, self._unread_opening) is not None
        self._unread_opening = max(0, self._unread_opening - len(block))
        if self._held or (self._is_wrapped and (_CRI_PIECE.search(block) or _DOCKER_PIECE.search(block))):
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
    place: LogPlace = NO_PLACE

    def search(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Find a message, unless another message, such as a logged prompt, only quotes it."""
        found = pattern.search(self.text, 0, 2 * MAX_PREFIX_CHARS)
        if found is None or found.start() > MAX_PREFIX_CHARS or is_quoting(self.text[: found.start()]):
            return None
        return found


class _JsonLine(msgspec.Struct):
    """A record of Docker, or of a JSON formatter that SGLANG_LOGGING_CONFIG_PATH has set up."""

    log: str = ""
    message: str = ""
    msg: str = ""
    exc_info: str | None = None
    time: str | float = ""
    timestamp: str | float = ""
    asctime: str = ""

    def __str__(self) -> str:
        text = "\r".join(filter(None, [self.log or self.message or self.msg, self.exc_info]))
        time = str(self.time or self.timestamp or self.asctime)
        # A formatter's time is that of a message, as in SGLang's own format. Docker gives every line one.
        return f"{time if self.log else f'[{time}]'} {text}".rstrip().replace("\n", "\r")


_decode_json = msgspec.json.Decoder(_JsonLine).decode


def unwrap(raw: bytes, zone: tzinfo | None, place: LogPlace = NO_PLACE) -> list[Line]:
    """The lines in one stored line, which are several if carriage returns join them."""
    text = raw.decode("utf-8", "replace").strip()
    if text.startswith("{") and not text.startswith(EXPORT_START):
        try:
            text = str(_decode_json(text))
        except (msgspec.DecodeError, RecursionError):
            return []
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if "\r" not in text:
        return [_line(text, zone, place)]
    first, *others = text.split("\r")
    # A container runtime stamps only the first of the parts.
    stamp = _TIME.search(first, 0, MAX_PREFIX_CHARS)
    wrapper = f"{stamp[0]} " if stamp and stamp[1] else ""
    return [_line(first, zone, place), *(_line(wrapper + part, zone, place) for part in others)]


def _line(text: str, zone: tzinfo | None, place: LogPlace) -> Line:
    stamp = STAMP.search(text, 0, MAX_PREFIX_CHARS)
    written, rank = stamp.groups() if stamp else ("", None)
    if (stamp is None or stamp.start()) and (first := _TIME.match(text)) and first[1]:
        written = first[0]  # A container runtime's time begins the line, so there is no need to search.
    elif stamp is None or stamp.start():
        # Of several times before the message, the first with a zone counts, or else the last.
        for found in _TIME.finditer(text[: stamp.end() if stamp else MAX_PREFIX_CHARS].partition('"')[0]):
            written = found[0]
            if found[1]:
                break
    return Line(unix_time(written, zone), int(rank) if rank else None, text, written, place)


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
    is_long: bool = False
    """Whether its message is so long that it pays to search for no other pattern in it."""


_Extract = Callable[[Line], object]


class PassageReader(Protocol):
    """Reads messages of several lines. It gets each line with one of its words, and all while it is open."""

    @property
    def words(self) -> Sequence[bytes]: ...

    @property
    def is_open(self) -> bool: ...

    def read(self, line: Line, time_before: Callable[[], float | None]) -> Iterable[object]: ...

    def pause(self) -> Iterable[object]: ...

    def finish(self) -> Iterable[object]: ...


class LogReader:
    """Turns one log into records, in the order of its lines and in constant memory."""

    def __init__(
        self,
        extractors: Sequence[Extractor],
        zone: tzinfo | None = None,
        on_block: Callable[[bytes], None] | None = None,
        passages: PassageReader | None = None,
        file: str | None = None,
    ) -> None:
        """Times without a zone are in `zone`, by default the local one. With `file`, lines are numbered."""
        self.buffer = LineBuffer()
        self._zone, self._on_block, self._passages, self._file = zone, on_block, passages, file
        self._end_extractors = [each for each in extractors if each.ends_only]
        self._long = b"|".join(each.pattern for each in extractors if each.is_long)
        self._by_pattern = defaultdict[bytes, list[_Extract]](list)
        for each in (each for each in extractors if not each.ends_only):
            self._by_pattern[each.pattern].append(each.extract)
        for word in passages.words if passages else ():
            self._by_pattern[re.escape(word).replace(b"\\ ", b" ")].append(_in_passage)
        self._line, self._counted_to = 1, 0  # The number of the line at that offset in the block.
        self._last_time: float | None = None  # In the blocks before this one.

    def feed(self, chunk: bytes) -> Iterator[list[object]]:
        return map(self.records, self.buffer.feed(chunk))

    def flush(self, is_whole: Callable[[Line], object]) -> list[object]:
        """Read a last line that lacks its line break, if `is_whole` accepts it. The log may still grow."""
        return self.records(self.buffer.flush()) if self._accepts(is_whole, self.buffer.unfinished) else []

    def finish(self) -> list[object]:
        return self.records(self.buffer.finish()) + self.end()

    def end(self) -> list[object]:
        """The records of the passages that the end of the log has cut off."""
        return list(self._passages.finish()) if self._passages else []

    def records(self, block: bytes) -> list[object]:
        if self._on_block:
            self._on_block(block)
        selected = defaultdict[tuple[int, int], dict[_Extract, None]](dict)
        edges = [0, *(at for found in self._long_messages(block) for at in found.span(1)), len(block)]
        stretches = list(zip(edges[::2], edges[1::2], strict=True))
        for pattern, extracts in self._by_pattern.items():
            for span in _lines_with(pattern, block, stretches):
                selected[span] |= dict.fromkeys(extracts)  # Once, though several patterns may lead to it.
        for extractor in self._end_extractors:
            for span in self._ends(extractor, block):
                selected[span][extractor.extract] = None
        records: list[object] = []
        position, self._counted_to = 0, 0
        for start, end in [*sorted(selected), (len(block), len(block))]:
            while self._passages and self._passages.is_open and position < start:
                stop = _end_of_line(block, position)
                records += self._read(block, position, stop, {_in_passage: None})
                position = stop + 1
            if start < end:
                records += self._read(block, start, end, selected[start, end])
            position = end + 1
        if self._passages:
            self._place(block, len(block))
            self._last_time = last_time_in(block, len(block), self._zone) or self._last_time
            records += self._passages.pause()
        return records

    def _long_messages(self, block: bytes) -> Iterable[re.Match[bytes]]:
        return re.finditer(rb"(?:%b)([^\r\n]*)" % self._long, block) if self._long else ()

    def _read(self, block: bytes, start: int, end: int, extracts: dict[_Extract, None]) -> Iterator[object]:
        passages = self._passages
        for line in unwrap(block[start:end], self._zone, self._place(block, start)):
            if passages and (passages.is_open or _in_passage in extracts):
                yield from passages.read(line, partial(self._time_near, block, start))
            for extract in extracts:
                if (record := extract(line)) is not None:
                    yield record

    def _place(self, block: bytes, offset: int) -> LogPlace:
        if self._file is None:
            return NO_PLACE
        self._line, self._counted_to = self._line + block.count(b"\n", self._counted_to, offset), offset
        return LogPlace(self._file, self._line)

    def _time_near(self, block: bytes, offset: int) -> float | None:
        """For a line without a time: that of the last line before it, or else of the first one after it."""
        if before := last_time_in(block, offset, self._zone) or self._last_time:
            return before
        later = _OPENING_STAMP.search(block, offset)
        return later and last_time_in(block, later.end(), self._zone)

    def _ends(self, extractor: Extractor, block: bytes) -> Iterable[tuple[int, int]]:
        def gives_record(span: tuple[int, int]) -> bool:
            return self._accepts(extractor.extract, block[span[0] : span[1]])

        if first := next(filter(gives_record, _lines_with(extractor.pattern, block)), None):
            return {first, next(filter(gives_record, _lines_from_end(extractor.pattern, block)))}
        return ()

    def _accepts(self, extract: Callable[[Line], object], raw: bytes) -> bool:
        return any(extract(line) is not None for line in unwrap(raw, self._zone))


def _in_passage(line: Line) -> None:
    """Stands among the extractors of a line for the reader of passages."""


def last_time_in(block: bytes, end: int, zone: tzinfo | None) -> float | None:
    """The time of the last line of SGLang that begins before `end`."""
    for _ in range(_MOST_LOOKALIKES):
        if (end := block.rfind(b"[20", 0, end)) < 0:
            break
        start = block.rfind(b"\n", 0, end) + 1
        lines = unwrap(block[start : _end_of_line(block, end)], zone)
        if time := max((line.time for line in lines if line.time), default=None):
            return time
        end = start
    return None


def _end_of_line(block: bytes, position: int) -> int:
    end = block.find(b"\n", position)
    return end if end >= 0 else len(block)


def _lines_with(
    pattern: bytes, block: bytes, stretches: Iterable[tuple[int, int]] | None = None
) -> Iterator[tuple[int, int]]:
    """The start and end of each line in which `pattern` is found, within these stretches of the block."""
    search = re.compile(pattern).search
    for position, end in stretches or [(0, len(block))]:
        while found := search(block, position, end):
            position = _end_of_line(block, found.end())
            yield block.rfind(b"\n", 0, found.start()) + 1, position


def _lines_from_end(pattern: bytes, block: bytes) -> Iterator[tuple[int, int]]:
    end = len(block)
    while end > 0:
        start = block.rfind(b"\n", 0, end) + 1
        if re.search(pattern, block[start:end]):
            yield start, end
        end = start - 1
