"""What snapshots and recordings share: the manifest, table names and bounds. See docs/formats.md."""

from typing import Annotated, Literal, Self

import msgspec

from sglscope.collectors.errors import InputError
from sglscope.collectors.limits import MIB
from sglscope.collectors.series.history import Origin
from sglscope.collectors.thresholds import DEFAULTS, Hold, Seconds

VERSION = 1

NOTE_CHARS = 10_000
MANIFEST_BYTES = MIB
SNAPSHOT_BYTES = 256 * MIB  # the HTML file
INFLATED_BYTES = 1024 * MIB  # all of a snapshot's tables, or one file of a recording
RECORD_ROWS = 1_000_000  # in one file of events, targets or a named table

EVENTS_TABLE = "events"
TARGETS_TABLE = "targets"

Kind = Literal["snapshot", "recording"]


class DamageError(InputError):
    """Part of a file cannot be read. Whoever catches this says which file."""


class _Heading(msgspec.Struct, frozen=True):
    """The part of the manifest that no version will change."""

    format: str
    version: int


class Manifest(_Heading, frozen=True, omit_defaults=True):
    interval_s: Annotated[float, msgspec.Meta(gt=0)]
    simulated: bool
    silent_s: Seconds = DEFAULTS.silent_s
    starting_s: Hold = DEFAULTS.starting_s
    end: float | None = None  # this and the rest are a snapshot's
    note: str | None = None
    redacted: bool = False
    tables: tuple[str, ...] = ()  # so that one that is lost is not taken for an empty one

    @classmethod
    def of(cls, kind: Kind, origin: Origin) -> Self:
        timing = (origin.silent_s, origin.starting_s)
        return cls(format_name(kind), VERSION, origin.interval_s, origin.simulated, *timing)

    def origin(self, title: str) -> Origin:
        return Origin(
            self.interval_s,
            live=False,
            simulated=self.simulated,
            title=title,
            note=self.note,
            silent_s=self.silent_s,
            starting_s=self.starting_s,
        )


def format_name(kind: Kind) -> str:
    return f"sglscope-{kind}"


def named_table(name: str) -> str:
    return f"tables/{name}"


def decode_manifest(data: bytes, kind: Kind, title: str) -> Manifest:
    try:
        heading = msgspec.json.decode(data, type=_Heading)
        if heading.format != format_name(kind):
            raise DamageError(f"its manifest is not that of a {kind}")
        if heading.version > VERSION:
            raise InputError(
                f"{title} is a {kind} of format version {heading.version}, and this sglscope reads up to "
                f"version {VERSION}. Upgrade sglscope."
            )
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DamageError(f"its manifest cannot be read ({error})") from None


def encodable(text: str) -> str:
    """Arguments and file names can hold lone surrogates, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
