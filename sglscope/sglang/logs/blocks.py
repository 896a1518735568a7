"""Sorts a block of lines by their shape, and cuts the same part out of all lines of one shape at once.

A line's shape is its text with each run of digits replaced by one mark.
"""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Integers = NDArray[np.intp]

_DIGITS, _MARK = b"0123456789", b"\0"  # LineBuffer has taken all zero bytes out.
_STAMP, _STAMP_WITHIN = b"[\0-\0-\0 ", 200
_RUN = re.compile(rb"\d+")


class Position(NamedTuple):
    """A place in any line of one shape: so many bytes after so many runs of digits."""

    runs: int
    offset: int

    @classmethod
    def of(cls, index: int, line: bytes) -> "Position":
        ends = [0, *(run.end() for run in _RUN.finditer(line) if run.end() <= index)]
        return cls(len(ends) - 1, index - ends[-1])


def shape_of(text: bytes) -> bytes:
    return _RUN.sub(_MARK, text)


class Block:
    """Some lines of a log. A line is named by its number in the block."""

    def __init__(self, text: bytes) -> None:
        self._text = b"\n%b\n" % text
        # Some logs end their lines with a carriage return alone.
        split = self._text.replace(b"\r[", b"\n[") if b"\r" in text else self._text
        codes = np.frombuffer(split, np.uint8).copy()
        is_digit = codes - ord("0") < 10
        is_anchor = codes == ord("\n")
        is_anchor[:-1] |= is_digit[:-1] > is_digit[1:]
        anchors = np.flatnonzero(is_anchor)
        is_run = is_digit[anchors]
        codes[anchors[is_run]] = _MARK[0]
        # Positions count from these: the start of each line, and the end of each run of digits.
        self._anchors, self._first_anchors = anchors + 1, np.flatnonzero(~is_run)
        self._starts = self._anchors[self._first_anchors]

        shapes = codes.tobytes().translate(None, _DIGITS)
        breaks = np.flatnonzero(np.frombuffer(shapes, np.uint8) == ord("\n"))
        coded = _between(shapes, breaks + 1).dictionary_encode()
        self.shapes: list[bytes] = coded.dictionary.to_pylist()
        self._shape_numbers = coded.indices.to_numpy()
        self._by_shape: Integers = self._shape_numbers.argsort(kind="stable")
        self._shape_ends = [0, *np.bincount(self._shape_numbers).cumsum().tolist()]

    def lines_of(self, shape_number: int) -> Integers:
        return self._by_shape[self._shape_ends[shape_number] : self._shape_ends[shape_number + 1]]

    def line(self, number: int) -> bytes:
        return self._text[self._starts[number] : self._starts[number + 1] - 1]

    def text_of(self, shape_numbers: list[int]) -> bytes:
        """The lines of these shapes. All others are left empty, so that each line keeps its number.

        A line without a time is dated by the one before it, so that one is kept too, and so is the last.
        """
        is_wanted, is_untimed = np.zeros((2, len(self.shapes)), bool)
        is_wanted[shape_numbers] = True
        is_untimed[[n for n in shape_numbers if _STAMP not in self.shapes[n][:_STAMP_WITHIN]]] = True
        is_kept = is_wanted[self._shape_numbers]
        is_kept[:-1] |= is_untimed[self._shape_numbers[1:]]
        is_kept[-2:] = True
        endings = np.frombuffer(self._text, np.uint8)[self._starts[1:] - 1].tobytes()
        blanks = _between(endings, np.arange(len(endings) + 1))
        lines = pc.if_else(is_kept, _between(self._text, self._starts), blanks)
        return bytes(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py() - 1])

    def locate(self, lines: Integers, positions: Integers) -> Integers:
        """Where each of the positions is in each of the lines, as a line × position array."""
        indices: Integers = self._anchors[self._first_anchors[lines, None] + positions[:, 0]]
        return indices + positions[:, 1]

    def cut(self, spans: Integers) -> pa.Array:
        """The text from the first index to the second of each row. The rows must be in order."""
        return _between(self._text, spans.ravel()).take(np.arange(0, spans.size, 2))


def _between(text: bytes, edges: Integers) -> pa.Array:
    """The pieces of text between these edges, without a copy."""
    buffers = [None, pa.py_buffer(edges.astype(np.int32)), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.binary(), len(edges) - 1, buffers)
