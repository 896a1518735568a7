"""Finds a series by its name, among the metrics of the catalog and the families of `/metrics`."""

from collections.abc import Collection
from datetime import tzinfo
from difflib import get_close_matches
from math import inf
from typing import NamedTuple

from sglscope.common import limits, words
from sglscope.common.errors import InputError, mistyped
from sglscope.model.catalog import BUILT_IN, HISTOGRAMS, Unit
from sglscope.model.families import Family, Query
from sglscope.sglang import series
from sglscope.sglang.releases import METRIC_NAMES
from sglscope.storage.history import History


class UnknownSeriesError(InputError):
    """No metric and no family has the name, or none has a recent value."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name  # Set if it is the name that is unknown.


class KnownSeries(NamedTuple):
    """What is known of a series by its name."""

    family: Family
    unit: Unit
    is_built_in: bool
    adds_up: bool  # Whether several series are combined by their sum, or else by their mean.


def known_series(history: History) -> dict[str, KnownSeries]:
    """The catalog's metrics, and then the families."""
    built_in = {name: kind for name in history.catalog.metrics if (kind := _built_in(history, name))}
    families = sorted(history.families.declared().items())
    return built_in | {name: _kind_of(family) for name, family in families if name not in built_in}


def kind_of(history: History, name: str) -> KnownSeries:
    """A family's name may lack its prefix, or have the underscore that some collectors put for the colon."""
    if kind := _built_in(history, name):
        return kind
    families, bare = history.families.declared(), series.without_prefix(name.strip())
    if family := next((families[each] for each in series.spellings(bare) if each in families), None):
        return _kind_of(family)
    by_bare = {series.without_prefix(each): each for each in known_series(history)}
    # Suggest prefixed names first if the user typed a prefix, and bare ones otherwise.
    by_bare = dict(sorted(by_bare.items(), key=lambda pair: (pair[0] == pair[1]) == (bare != name)))
    nearest = [each for each in by_bare if bare.lower() in each] or get_close_matches(bare[:100], by_bare)
    hint = f" Did you mean {words.listed([by_bare[each] for each in nearest[:3]], 'or')}?" if nearest else ""
    unseen = "" if families else " Nothing of a server's /metrics has been read."
    raise UnknownSeriesError(f"There is no metric {name[:200]!r}.{hint}{unseen}", name)


def check_spelling(name: str, declared: Collection[str] = ()) -> None:
    """Refuse a slip in a name. Any other may be that of a family which a server has yet to export."""
    families = [*declared, *METRIC_NAMES]
    if name in BUILT_IN.metrics or {*series.spellings(series.without_prefix(name))} & {*families}:
        return
    ours = () if name.startswith(series.PREFIXES) else BUILT_IN.metrics
    by_bare = {series.without_prefix(each): each for each in (*families, *ours)}
    by_bare = {bare.removesuffix("_total"): each for bare, each in by_bare.items()} | by_bare
    if meant := mistyped(series.without_prefix(name), by_bare):
        raise InputError(f"There is no metric {name[:200]!r}. Did you mean {by_bare[meant]}?")


def search(history: History, text: str) -> dict[str, KnownSeries]:
    """The series with every word in their name or help. Matches in the name come first."""
    wanted = str(text or "").lower().split()
    known = known_series(history).items()
    found = [
        (name, kind)
        for name, kind in known
        if all(word in f"{name} {kind.family.help}".lower() for word in wanted)
    ]
    return dict(
        sorted(found, key=lambda pair: (not all(word in pair[0] for word in wanted), pair[1].is_built_in))
    )


def _built_in(history: History, name: str) -> KnownSeries | None:
    """The catalog's histograms are left to their families, which have the same buckets."""
    if not (metric := history.catalog.metrics.get(name)) or history.catalog.group_of[name] is HISTOGRAMS:
        return None
    family = Family(name, metric.kind, metric.help.replace("`", ""))
    return KnownSeries(
        family, "/s" if metric.kind == "counter" else metric.unit, True, metric.combine == "sum"
    )


def unit_of(history: History, query: Query) -> Unit:
    return "number" if query.per else kind_of(history, query.series).unit


def limits_of(history: History, name: str, zone: tzinfo) -> str:
    """What is not kept of a series, in words; or nothing."""
    kind, said = kind_of(history, name), []
    if not kind.is_built_in and (since := history.families.kept_since(kind.family.name)):
        when = (
            "from its next scrape on" if since == inf else f"since {words.clock(since, history.now(), zone)}"
        )
        said.append(
            f"With over {limits.FAMILY_TARGETS} servers, only what is asked for is kept: this {when}."
        )
    if (kept := history.families.cut_at(kind.family.name)) is not None:
        said.append(f"It has too many series, and only {kept:,} of a server's are kept.")
    return " ".join(said)


def _kind_of(family: Family) -> KnownSeries:
    return KnownSeries(family, series.unit_of(family), False, series.adds_up(family))
