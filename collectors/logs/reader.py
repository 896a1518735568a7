"""Reads a log once, and hands out the records that extractors make of its lines."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import tzinfo
from typing import NamedTuple

from sglscope.collectors.logs.lines import Line, LineBuffer, unwrap


class Extractor(NamedTuple):
    """Makes a record of each line of one kind."""

    pattern: bytes
    """A regex that selects lines before they are unwrapped. It is fast if it begins with a literal."""
    extract: Callable[[Line], object | None]
    ends_only: bool = False
    """Whether the first and the last such line of each block are enough, which saves parsing the rest."""


class LogReader:
    """Turns one log into records, in the order of its lines and in constant memory."""

    def __init__(self, extractors: Sequence[Extractor], zone: tzinfo | None = None) -> None:
        """Times without a zone are taken to be in `zone`, by default the local one."""
        self.buffer = LineBuffer()
        self._extractors, self._zone = extractors, zone

    def feed(self, chunk: bytes) -> Iterator[list[object]]:
        """The records come in lists of bounded length, since gzip can hide a million in a small chunk."""
        return map(self._records, self.buffer.feed(chunk))

    def flush(self, is_whole: Callable[[Line], object]) -> list[object]:
        """Read a last line that lacks its line break, if `is_whole` accepts it. The log may still grow."""
        return self._records(self.buffer.flush()) if self._accepts(is_whole, self.buffer.unfinished) else []

    def finish(self) -> list[object]:
        return self._records(self.buffer.finish())

    def _records(self, block: bytes) -> list[object]:
        selected = defaultdict(list)
        for extractor in self._extractors:
            for span in self._select(extractor, block):
                selected[span].append(extractor.extract)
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
