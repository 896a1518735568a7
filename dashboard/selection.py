"""Holds what a viewer has chosen to look at, and reads and writes it as the page's URL."""

from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, tzinfo
from math import ceil
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, urlencode

from sglscope.common import words
from sglscope.common.errors import InputError
from sglscope.common.times import LATEST_TIME, Range, Span, parse_zone
from sglscope.sglang.releases import format_release, named_release
from sglscope.storage.history import History

SHORTEST_WINDOW_S = 5
_LONGEST_WINDOW_S = 400 * 86_400
WORST = "worst"


class Rank(NamedTuple):
    """One data-parallel rank of one server."""

    target: str
    dp_rank: int

    def __str__(self) -> str:
        return f"{self.target}/{self.dp_rank}"


class Band(NamedTuple):
    """A range of one of the requests' latencies, in seconds."""

    field: str
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.field}:{self.low:.4g}:{self.high:.4g}"


@dataclass(frozen=True)
class Selection:
    """A viewer's choices, which the page's URL holds."""

    tab: str = "overview"
    window: float = 900
    end: float | None = None  # set while paused
    only: str = ""  # A filter such as "server:gpu-a"; see `facets_of`.
    rank: Rank | None = None
    group: str = ""  # the facet by which servers are grouped
    heat: str = "token_usage"
    upgrade_to: str = ""
    all_rows: bool = False
    yesterday: bool = False  # Whether the charts show the same hours of the day before too.
    tz: str = ""  # The zone in which times are typed and shown. Empty is UTC.
    at: str = ""  # WORST if the Overview tells of the window's worst moment, and not of its end.
    moved: bool = False  # Whether the window is compared with the time before it.
    client: str = ""  # This and the next two narrow the Requests tab.
    band: Band | None = None
    request: str = ""  # An id, or a part of one.
    baseline: Span | None = None  # A range to compare the window with.
    series: str = ""  # This and the rest are the Explore tab's.
    find: str = ""
    by: str = ""  # Labels with commas between them, or "-" for none. Empty is what suits the series.
    where: str = ""  # A URL's query of its own, with a value for some labels.
    buckets: bool = False

    @property
    def zone(self) -> tzinfo:
        return parse_zone(self.tz) if self.tz else UTC

    def in_zone(self, zone: tzinfo) -> Self:
        return replace(self, tz=_zone_name(zone))

    @property
    def query(self) -> str:
        return self.query_beside(Selection())

    def query_beside(self, opening: "Selection") -> str:
        """The query that gives this selection on a page that would otherwise open with `opening`."""
        usual = Selection()
        chosen = {
            name: value
            for name in asdict(usual)
            if (value := getattr(self, name)) != getattr(usual, name) or value != getattr(opening, name)
        }
        return urlencode({name: _text(value) for name, value in chosen.items()}, safe=":/")

    def showing(self, asked: Range, history: History) -> Self:
        """A range that reaches the present of live data follows it. Any other shows its worst moment."""
        covered = Span(history.start(), history.now())
        start, end = asked.around(covered) if history.origin.live else asked.within(covered)
        # The picker shows whole seconds, so its idea of the end can be a little early.
        paused_at = None if end > covered.end - 1 else end
        length_s = round((paused_at or covered.end) - start, 3)
        window = clipped_window(ceil(length_s) if start == covered.start else length_s)
        at = "" if history.origin.live and paused_at is None else WORST
        return replace(self, window=window, end=paused_at, at=at, moved=False)

    def chosen(self, query: str, history: History, is_strict: bool = False) -> Self:
        """As `changed`, with `from` and `to` as people type them. A bad time or release raises InputError."""
        selection, given = self.changed(query, history.now(), is_strict), dict(parse_qsl(query[:4096], True))
        if release := given.get("upgrade_to"):
            named_release(release)  # A verdict on another release than the one that was meant would mislead.
        if "from" not in given and "to" not in given:
            return selection
        start, end = (given.get(name, "").strip() or None for name in ("from", "to"))
        return selection.showing(Range(start, end, selection.zone), history)

    def changed(self, query: str, now: float, is_strict: bool = False) -> Self:
        """Apply a URL's query. An empty value means the default.

        Unless `is_strict`, so does an unreadable one, so that a broken link opens.
        """
        given = dict(parse_qsl(query[:4096], keep_blank_values=True))
        # A link that names an end means the state at that end, unless it says otherwise.
        changes: dict[str, Any] = {"at": "", "moved": False} if "end" in given else {}
        for name, usual in (asdict(Selection()) | {"start": None}).items():
            if name in given:
                try:
                    changes[name] = _value(name, given[name], now) if given[name] else usual
                except ValueError as error:
                    if is_strict:
                        why = f" {error}" * isinstance(error, InputError)
                        raise InputError(f"Cannot read {name}={given[name][:80]}.{why}") from None
                    changes[name] = usual
        start = changes.pop("start", None)
        selection = replace(self, **changes)
        if start is None:
            return selection
        end = selection.end or now
        return replace(selection, end=max(start, end), window=clipped_window(abs(end - start)))


def _zone_name(zone: tzinfo) -> str:
    return "" if str(zone) == "UTC" else str(zone)


def _text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, Span):
        return ":".join(map(_text, value))
    return f"{value:.3f}".rstrip("0").rstrip(".") if isinstance(value, int | float) else str(value)


def _value(name: str, text: str, now: float) -> object:
    match name:
        case "window":
            return clipped_window(words.parse_duration(text))
        case "start" | "end":
            return _time(text, now)
        case "rank":
            target, _, dp_rank = text.rpartition("/")
            return Rank(target, int(dp_rank))
        case "band":
            field, low, high = text.split(":")
            if field not in ("ttft_s", "e2e_s") or not 0 < float(low) < float(high) < LATEST_TIME:
                raise ValueError(text)
            return Band(field, float(low), float(high))
        case "baseline":
            start, end = sorted(_time(each, now) for each in text.split(":"))
            return Span(start, end)
        case "all_rows" | "moved" | "buckets" | "yesterday":
            return bool(["0", "1", "false", "true"].index(text.lower()) % 2)
        case "tz":
            return _zone_name(parse_zone(text))
        case "upgrade_to":
            return format_release(named_release(text))
        case "at":
            if text != WORST:
                raise ValueError(text)
    return text


def clipped_window(seconds: float) -> float:
    return min(max(seconds, SHORTEST_WINDOW_S), _LONGEST_WINDOW_S)


def _time(text: str, now: float) -> float:
    if text == "now":
        return now
    if "T" in text:
        moment = datetime.fromisoformat(text)
        time = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    else:
        time = float(text)
    if not 0 < time < LATEST_TIME:
        raise ValueError(text)
    return min(time, now)


def opening_selection(history: History, asked: Range | None = None) -> Selection:
    """The range that was asked for; or else the last 15 minutes of live data, and the whole of a file."""
    asked = Range() if asked is None else asked
    rank = None if history.origin.rank is None else Rank(history.targets()[0].name, history.origin.rank)
    selection = Selection(rank=rank).in_zone(asked.zone)
    return selection.showing(asked, history) if asked or not history.origin.live else selection
