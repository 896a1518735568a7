"""What a viewer has chosen to look at. The URL's query holds it, and every click is a change to it."""

from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, urlencode

from sglscope.collectors import words

SHORTEST_WINDOW_S = 5
_LONGEST_WINDOW_S = 400 * 86_400
_LATEST_TIME = 2**32


class Rank(NamedTuple):
    target: str
    dp_rank: int

    def __str__(self) -> str:
        return f"{self.target}/{self.dp_rank}"


@dataclass(frozen=True)
class Choice:
    tab: str = "overview"
    window: float = 900
    end: float | None = None  # set while paused
    only: str = ""  # a filter such as "server:gpu-a"; see scope.facets_of
    rank: Rank | None = None
    group: str = ""  # the facet by which servers are grouped
    heat: str = "token_usage"
    upgrade_to: str = ""
    all_rows: bool = False

    @property
    def query(self) -> str:
        usual = asdict(Choice())
        chosen = {name: getattr(self, name) for name in usual if getattr(self, name) != usual[name]}
        return urlencode({name: _text(value) for name, value in chosen.items()}, safe=":/")

    def changed(self, query: str, now: float) -> Self:
        """An empty value means the default. So does one that cannot be read: a mangled link still opens."""
        given = dict(parse_qsl(query[:4096], keep_blank_values=True))
        changes: dict[str, Any] = {}
        for name, usual in asdict(Choice()).items():
            if name in given:
                try:
                    changes[name] = _value(name, given[name], now) if given[name] else usual
                except ValueError:
                    changes[name] = usual
        choice = replace(self, **changes)
        try:
            start, end = _time(given["start"], now), choice.end or now
        except (KeyError, ValueError):
            return choice
        return replace(choice, end=max(start, end), window=_window(abs(end - start)))


def _text(value: object) -> str:
    return f"{value:.3f}".rstrip("0").rstrip(".") if isinstance(value, int | float) else str(value)


def _value(name: str, text: str, now: float) -> object:
    match name:
        case "window":
            return _window(words.parse_duration(text))
        case "end":
            return _time(text, now)
        case "rank":
            target, _, dp_rank = text.rpartition("/")
            return Rank(target, int(dp_rank))
        case "all_rows":
            return text != "0"
    return text


def _window(seconds: float) -> float:
    return min(max(seconds, SHORTEST_WINDOW_S), _LONGEST_WINDOW_S)


def _time(text: str, now: float) -> float:
    if text == "now":
        return now
    if "T" in text:
        moment = datetime.fromisoformat(text)
        time = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    else:
        time = float(text)
    if not 0 < time < _LATEST_TIME:
        raise ValueError(text)
    return min(time, now)
