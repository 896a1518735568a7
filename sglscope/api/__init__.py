"""Offers the ways to get a Fleet, `compare` for two, and what users' own rules and charts are made of."""

import os
import sys
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import UTC, tzinfo
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from sglscope.api.fleet import Fleet
from sglscope.common.errors import InputError
from sglscope.common.times import Range, When, parse_zone
from sglscope.config.custom import chart
from sglscope.config.settings import Settings, settings_from
from sglscope.diagnosis.rule import Firing, Rule
from sglscope.diagnosis.threshold import threshold
from sglscope.sources import resolve
from sglscope.sources.source import Opened, Options
from sglscope.watching.collector import Collector
from sglscope.watching.running import demo_spec, simulating

if TYPE_CHECKING:
    from sglscope.api.comparison import ComparisonReport

__all__ = ["Firing", "Fleet", "Rule", "attach", "chart", "compare", "demo", "read", "threshold", "watch"]

_in_notebook: WeakValueDictionary[Hashable, Fleet] = WeakValueDictionary()
_served: dict[Hashable, Fleet] = {}
_sharing = threading.Lock()


def watch(
    *targets: str | Sequence[str],
    interval: str | float | None = None,
    timeout: str | float | None = None,
    retention: str | float | None = None,
    api_key: str | None = None,
    ca_file: Path | str | None = None,
    log: Path | str | Sequence[Path | str] = (),
    record: Path | str | None = None,
    config: Path | str | None = None,
    slo: Mapping[str, str | float] | None = None,
    tz: str | tzinfo | None = None,
    client_header: str | None = None,
    own: Sequence[object] = (),
) -> Fleet:
    """Start watching servers in the background, and return at once.

    A target is `host:port` or a URL, with an optional `name=` in front. The key defaults to SGLANG_API_KEY.
    Like `sglscope serve`, it also follows a Prometheus or a running sglscope, and opens a file.
    `log` takes `[name=]path`, for its requests and the callers of legacy routes. `client_header` is the
    logged header that names a client. `config` is a TOML file for the rest.
    `slo` says what users should get, as in `{"ttft_p90": "2s", "errors": "1%"}`.
    `tz`, such as "Europe/Paris", is the zone in which times are given and shown.
    `own` lists rules and charts of your own.

    Watching ends with `.close()`, at the end of a `with` block, or when the Fleet is no longer referred to.
    In a notebook it also ends when the same targets are watched again, so a cell can be run over again.
    Under `panel serve`, all viewers share one Fleet.
    """
    typed, zone = [target for given in targets for target in _addresses(given)], _zone(tz)
    settings = partial(
        settings_from,
        config_path=config,
        logs=[str(log)] if isinstance(log, str | Path) else [str(each) for each in log],
        slo=_objectives(slo),
        zone=zone,
        custom=_listed(own),
        interval=interval,
        timeout=timeout,
        retention=retention,
        api_key=api_key,
        ca_file=ca_file and str(ca_file),
        record=record and str(record),
        client_header=client_header,
    )
    options = Options(settings, ca_file=Path(ca_file) if ca_file else None, token=_token(None))
    source, identity = resolve(typed, options.ca_file), tuple[Hashable, ...](typed)
    if not source.has_past:
        watched = settings(typed)
        identity = (*(target.url for target in watched.targets), *watched.file_sd)
    elif record:
        raise InputError(f"record needs live servers, and this is {source.noun}.")
    return _live(identity, source.follow(options), zone)


def attach(
    url: str, *, token: str | None = None, ca_file: Path | str | None = None, tz: str | tzinfo | None = None
) -> Fleet:
    """Follow a running `sglscope serve`, with all of its history and its findings. No server is polled.

    The token defaults to SGLSCOPE_TOKEN. Notes that are added here stay here.
    """
    from sglscope.sources.running_sglscope import RunningSglscope

    options = Options(settings_from, ca_file=Path(ca_file) if ca_file else None, token=_token(token))
    return _live(("attached", url), RunningSglscope(str(url)).follow(options), _zone(tz))


def demo(
    scenario: str = "default",
    *,
    servers: int = 3,
    ranks: int = 4,
    release: str = "0.5.20",
    seed: int = 1,
    history: str | float = "15m",
    tz: str | tzinfo | None = None,
) -> Fleet:
    """Watch a simulated fleet of `servers` with `ranks` each. `sglscope demo --help` lists the scenarios.

    It comes with a past as long as `history`, which takes some seconds per five minutes to make.
    """
    spec = demo_spec(servers, ranks, scenario, release, seed, history)
    return _live(spec, _simulated(simulating(Settings(), spec)), _zone(tz))


def read(
    source: Path | str | Sequence[Path | str],
    *,
    start: When | None = None,
    end: When | None = None,
    labels: Mapping[str, str] | None = None,
    tz: str | tzinfo | None = None,
    config: Path | str | None = None,
    slo: Mapping[str, str | float] | None = None,
    client_header: str | None = None,
    own: Sequence[object] = (),
) -> Fleet:
    """Open servers' logs, a snapshot, a recording's folder, or the URL of a Prometheus or a running sglscope.

    A log is `[name=]path`, where the path may be a glob or a folder of request records. Its findings follow
    the thresholds in `config`. `slo`, `client_header` and `own` are as for `watch`. `tz` is the zone in which
    times are given and shown, and that of a log's times.

    `start` and `end` become the defaults of the Fleet's methods. A long log is read in finer steps with them.

    Nothing in a file is run. Prometheus's bearer token, if any, comes from SGLSCOPE_PROMETHEUS_TOKEN.
    `labels` chooses among its servers, as in `{"namespace": "prod"}`.
    """
    typed = [str(each) for each in ([source] if isinstance(source, str | Path) else source)]
    if not (found := resolve(typed, expects_past=True)).has_past:
        raise InputError(f"That is {found.noun}, which has no past to read. Use `sglscope.watch`.")
    resources, zone = ExitStack(), _zone(tz)
    settings = partial(
        settings_from,
        config_path=config,
        slo=_objectives(slo),
        zone=zone,
        custom=_listed(own),
        client_header=client_header,
    )
    options = Options(settings, Range(start, end, zone or UTC), token=_token(None), labels=labels or {})
    history, span, _ = resources.enter_context(found.read(options))
    return Fleet(history, resources, zone, span if options.asked else None)


def compare(
    a: Fleet | Path | str,
    b: Fleet | Path | str | None = None,
    *,
    ranges: Sequence[tuple[When | None, When | None]] | None = None,
    targets: Sequence[str] | None = None,
) -> "ComparisonReport":
    """Compare two runs. Each is a Fleet, or something that `read` opens; without `b`, both come from `a`.

    `ranges` gives the start and the end of each, and `targets` the server of each, as for a canary.
    The result shows as a table with charts, and has `.verdict`, `.frame()`, `.as_dict()` and `.save(path)`.
    """
    from sglscope.api.comparison import ComparisonReport

    for name, pair in (("ranges", ranges), ("targets", targets)):
        if pair is not None and (isinstance(pair, str) or len(pair) != 2):
            raise InputError(f"{name} takes a pair: one for A, and one for B.")
    if not all(isinstance(each, tuple | list) and len(each) == 2 for each in ranges or ()):
        raise InputError('Each of the ranges is a start and an end, as in ("10:00", "10:05").')
    if b is None and ranges is None and targets is None:
        raise InputError("Give two sources; or one, with two ranges or two targets.")
    if not isinstance(a, Fleet | Path | str) or not isinstance(b, Fleet | Path | str | None):
        raise InputError("Each side is a Fleet, or a path or URL that `read` opens.")
    first = a if isinstance(a, Fleet) else read(a)
    second = first if b is None else b if isinstance(b, Fleet) else read(b)
    return ComparisonReport((first, second), ranges or [(None, None)] * 2, targets or [None] * 2)


def _objectives(slo: Mapping[str, str | float] | None) -> list[str]:
    return [f"{name}={value}" for name, value in (slo or {}).items()]


def _zone(tz: str | tzinfo | None) -> tzinfo | None:
    return None if tz is None else parse_zone(tz)


def _addresses(given: object) -> list[str]:
    addresses = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for address in addresses:
        if not isinstance(address, str | Path):
            raise InputError(f'A target is text such as "gpu-a:30000", not {type(address).__name__}.')
    return list(map(str, addresses))


def _listed(things: Sequence[object]) -> Sequence[object]:
    return list(things) if isinstance(things, list | tuple | set) else [things]


def _token(given: str | None) -> str:
    return (given or os.environ.get("SGLSCOPE_TOKEN", "")).strip()


@contextmanager
def _simulated(collecting: AbstractContextManager[Collector]) -> Iterator[Opened]:
    with collecting as collector:
        yield Opened.whole(collector.store)


def _live(identity: Hashable, running: AbstractContextManager[Opened], zone: tzinfo | None) -> Fleet:
    if "panel" in sys.modules and _is_served():
        # `panel serve` runs the notebook again for each viewer.
        with _sharing:
            if identity not in _served or not _served[identity]._history.origin.live:
                _served[identity] = _started(running, zone)
            return Fleet(_served[identity]._history, ExitStack(), zone)
    # A notebook keeps old outputs alive, so there the earlier Fleet would never be let go.
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if shell and (earlier := _in_notebook.get(identity)):
        earlier.close()
    _in_notebook[identity] = fleet = _started(running, zone)
    return fleet


def _started(running: AbstractContextManager[Opened], zone: tzinfo | None) -> Fleet:
    resources = ExitStack()
    return Fleet(resources.enter_context(running).history, resources, zone)


def _is_served() -> bool:
    from sglscope.dashboard.app.page import is_served

    return is_served()
