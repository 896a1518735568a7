"""Tells what a release does to a module, an importable name, a variable, a metric or an argument."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from sglscope.deprecations.table import LEGACY, Cause, Kind, Legacy
from sglscope.sglang import facts
from sglscope.sglang.facts import Fact
from sglscope.sglang.releases import RELEASES, Release

NO_REPLACEMENT = "SGLang names no replacement."
CACHE_SIZE = 4096

_MESSAGES = "sglang.srt.managers.io_struct"
_WRITTEN_IMPORTS = {legacy.name: legacy for legacy in LEGACY if legacy.kind == "import"}
_MOST_RENAMINGS = 8


class Failure(NamedTuple):
    """The first of an unbroken run of releases in which something fails, and the cause."""

    since: Release
    cause: Cause


def first_failure(cause_in: Callable[[Release], Cause | None], release: Release) -> Failure | None:
    """The failure in this release or, if it works there, the failure in the newest release."""
    for last in (release, RELEASES[-1]):
        if cause := cause_in(last):
            working = [each for each in RELEASES if not cause_in(each)]
            if not working:
                return Failure(RELEASES[0], "unknown")
            if working[0] > last:
                return Failure(RELEASES[0], "newer")
            worked_until = max(each for each in working if each < last)
            return Failure(next(each for each in RELEASES if each > worked_until), cause)
    return None


def deprecated_since(kind: facts.Kind, name: str, release: Release) -> Release | None:
    """When the name was deprecated, if it still is in this release."""
    found = facts.fact(kind, name, release)
    changes = facts.timelines(kind).get(name, {}).items()
    since = (each for each, then in changes if then.state == "deprecated")
    return next(since) if found and found.state == "deprecated" else None


def successor(kind: facts.Kind, name: str, release: Release) -> str | None:
    """What to use in this release, following one renaming after another."""
    best = None
    for _ in range(_MOST_RENAMINGS):
        name = (facts.fact(kind, name, release) or Fact()).use or ""
        found = facts.fact("flags" if name.startswith("--") else kind, name, release)
        best = name if found and found.works else best
    return best


def _legacy(
    name: str, kind: Kind, failure: Failure | None, warned: Release | None, use: str | None
) -> Legacy | None:
    if failure is None and warned is None:
        return None
    since, cause = failure or (None, "gone")
    migration = f"Use {use} instead." if use else "" if cause in ("newer", "unknown") else NO_REPLACEMENT
    return Legacy(name, kind, use, warned, since, migration, cause=cause)


def _works(kind: facts.Kind, name: str, release: Release) -> bool:
    found = facts.fact(kind, name, release)
    return found is not None and found.works


def is_listed(module: str) -> bool:
    return not f"{module}.".startswith(tuple(f"{package}." for package in facts.UNLISTED_PACKAGES))


@lru_cache(CACHE_SIZE)
def module_change(name: str, release: Release, is_run: bool = False) -> Legacy | None:
    """`is_run` is for `python -m`, which needs more than the module's presence."""

    def cause_in(each: Release) -> Cause | None:
        if not _works("modules", name, each):
            return "gone"
        runs = facts.present("modules", each)[name].runs or _works("modules", f"{name}.__main__", each)
        return "gone" if is_run and has_run and not runs else None

    has_run = any(found.runs for found in facts.timelines("modules").get(name, {}).values())
    failure = first_failure(cause_in, release)
    use = successor("modules", name, max(release, failure.since) if failure else release)
    return _legacy(name, "module", failure, deprecated_since("modules", name, release), use)


@lru_cache(CACHE_SIZE)
def import_change(module: str, name: str, release: Release) -> Legacy | None:
    """What becomes of `from module import name`."""
    whole = module_change(module, release)
    failure = first_failure(
        lambda each: None if facts.lost_name(module, name, each) is None else "gone", release
    )
    if failure is None or (
        whole and whole.breaks_in(failure.since) and not facts.lost_name(module, name, failure.since)
    ):
        return whole
    if whole and whole.breaks_in(release) and failure.since > release:
        return whole
    if module == _MESSAGES and name in _WRITTEN_IMPORTS:
        return _WRITTEN_IMPORTS[name]
    at = max(release, failure.since)
    use = successor("modules", f"{module}.{name}", at) or _home_of(module, name, at)
    return _legacy(f"{module}.{name}", "import", failure, None, use)


def _home_of(module: str, name: str, release: Release) -> str | None:
    for _ in range(_MOST_RENAMINGS):
        home = facts.lost_name(module, name, release)
        if home is None and _works("modules", module, release):
            return f"{module}.{name}"
        module = home or successor("modules", module, release) or ""
    return None


@lru_cache(CACHE_SIZE)
def variable_change(name: str, release: Release) -> Legacy | None:
    """Returns None for a variable that SGLang never read, since the user's code must be its reader."""
    renamed = name.replace("SGL_", "SGLANG_", 1) if name.startswith("SGL_") else ""

    def state_in(each: Release) -> str:
        fact, prefix = facts.fact("variables", name, each), facts.fact("variables", "SGL_*", each)
        if prefix and prefix.state != "gone" and _works("variables", renamed, each):
            return prefix.state
        return fact.state if fact else "absent"

    causes: dict[str, Cause] = {"gone": "ignored", "refused": "refused"}
    failure = first_failure(lambda each: causes.get(state_in(each)), release)
    warned = (
        next(each for each in RELEASES if state_in(each) == "deprecated")
        if state_in(release) == "deprecated"
        else None
    )
    at = max(release, failure.since) if failure else release
    use = successor("variables", name, at) or (renamed if _works("variables", renamed, at) else None)
    return _legacy(name, "variable", failure, warned, use or successor("variables", renamed, at))


@lru_cache(CACHE_SIZE)
def metric_change(series: str, release: Release) -> Legacy | None:
    """`series` may begin with the `sglang_` that some scrapers make of `sglang:`."""
    whole = _with_colon(series)
    since = next((each for each in RELEASES if whole in _series(each)), None)
    metric = _series(since)[whole] if since else whole

    def cause_in(each: Release) -> Cause | None:
        if since:
            return "gone" if each > since and whole not in _series(each) else None
        found = facts.fact("metrics", metric, each)  # Code may add the suffix to the name by itself.
        return "gone" if found and not found.works else None

    if (failure := first_failure(cause_in, release)) is None:
        return None
    at = max(release, failure.since)
    if found := facts.present("metrics", at).get(metric):  # It is now a metric of another kind.
        return _legacy(whole, "metric", failure, None, " or ".join(metric + each for each in found.suffixes))
    use = successor("metrics", metric, at)
    return _legacy(whole, "metric", failure, None, use and use + whole.removeprefix(metric))


def is_metric(series: str, release: Release) -> bool:
    return _with_colon(series) in _series(release)


def _with_colon(series: str) -> str:
    return "sglang:" + series[len("sglang:") :].removesuffix("_created")


@lru_cache(CACHE_SIZE)
def _series(release: Release) -> dict[str, str]:
    """Each series that a release exports, with its metric."""
    metrics = facts.present("metrics", release).items()
    return {name + suffix: name for name, found in metrics for suffix in found.suffixes}


@lru_cache(CACHE_SIZE)
def argument_change(name: str, release: Release) -> Legacy | None:
    """What becomes of a keyword of `Engine` or `ServerArgs`. None for one that no release has."""
    failure = first_failure(lambda each: None if _works("fields", name, each) else "gone", release)
    if failure and failure.cause == "unknown":
        return None
    at = max(release, failure.since) if failure else release
    use = successor("fields", name, at)
    if failure and not use and (flag := successor("flags", f"--{name.replace('_', '-')}", at)):
        use = facts.field_of(flag, facts.present("flags", at)[flag])
    return _legacy(name, "argument", failure, release if use and not failure else None, use)
