"""Offers the three ways to get a Fleet, which are `watch`, `demo` and `read`, and `compare` for two."""

import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from datetime import UTC, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from sglscope.common.errors import InputError
from sglscope.common.times import Range, When, parse_zone
from sglscope.config.settings import Settings, assuming_zone, audit_settings, settings_from
from sglscope.fleet import Fleet
from sglscope.watching.collector import Collector
from sglscope.watching.running import collecting, demo_spec, simulating

if TYPE_CHECKING:
    from sglscope.comparing import ComparisonReport

__all__ = ["Fleet", "compare", "demo", "read", "watch"]

_in_notebook: WeakValueDictionary[Hashable, Fleet] = WeakValueDictionary()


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
) -> Fleet:
    """Start watching servers in the background, and return at once.

    A target is `host:port` or a URL, with an optional `name=` in front. The key defaults to SGLANG_API_KEY.
    `log` takes `[name=]path`, for its requests and the callers of legacy routes. `client_header` is the
    logged header that names a client. `config` is a TOML file for the rest.
    `slo` says what users should get, as in `{"ttft_p90": "2s", "errors": "1%"}`.
    `tz`, such as "Europe/Paris", is the zone in which times are given and shown.

    Watching ends with `.close()`, at the end of a `with` block, or when the Fleet is no longer referred to.
    In a notebook it also ends when the same targets are watched again, so a cell can be run over again.
    """
    settings = settings_from(
        [target for given in targets for target in _addresses(given)],
        config,
        [str(log)] if isinstance(log, str | Path) else [str(each) for each in log],
        slo=_objectives(slo),
        interval=interval,
        timeout=timeout,
        retention=retention,
        api_key=api_key,
        ca_file=ca_file and str(ca_file),
        record=record and str(record),
        client_header=client_header,
    )
    identity, zone = (*(target.url for target in settings.targets), *settings.file_sd), _zone(tz)
    return _live(identity, collecting(assuming_zone(settings, zone)), zone)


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
    return _live(spec, simulating(Settings(), spec), _zone(tz))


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
) -> Fleet:
    """Open servers' logs, a snapshot, a recording's folder, or the URL of a Prometheus.

    A log is `[name=]path`, where the path may be a glob. Its findings follow the thresholds in `config`, and
    `slo` and `client_header` as for `watch`. A folder of request records counts as a log.
    `tz` is the zone in which times are given and shown, and that of a log's times.

    `start` and `end` become the defaults of the Fleet's methods. A long log is read in finer steps with them.

    Nothing in a file is run. Prometheus's bearer token, if any, comes from SGLSCOPE_PROMETHEUS_TOKEN.
    `labels` chooses among its servers, as in `{"namespace": "prod"}`.
    """
    from sglscope import opening

    resources, zone = ExitStack(), _zone(tz)
    asked = Range(start, end, zone or UTC)
    settings = audit_settings(Path(config) if config else None, None, _objectives(slo), client_header)
    settings = assuming_zone(settings, zone)
    if str(source).lower().startswith(("http://", "https://")):
        opened = opening.open_prometheus_range(str(source), settings, asked, labels=labels)
        history, span = resources.enter_context(opened)
    else:
        sources = [str(each) for each in ([source] if isinstance(source, str | Path) else source)]
        history, span = opening.open_range(sources, settings, asked)
    return Fleet(history, resources, zone, span if asked else None)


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
    from sglscope.comparing import ComparisonReport

    for name, pair in (("ranges", ranges), ("targets", targets)):
        if pair is not None and (isinstance(pair, str) or len(pair) != 2):
            raise InputError(f"{name} takes a pair: one for A, and one for B.")
    if not all(isinstance(each, tuple | list) and len(each) == 2 for each in ranges or ()):
        raise InputError('Each of the ranges is a start and an end, as in ("10:00", "10:05").')
    if b is None and ranges is None and targets is None:
        raise InputError("Give two sources; or one, with two ranges or two targets.")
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
        if not isinstance(address, str):
            raise InputError(f'A target is text such as "gpu-a:30000", not {type(address).__name__}.')
    return list(map(str, addresses))


def _live(identity: Hashable, running: AbstractContextManager[Collector], zone: tzinfo | None) -> Fleet:
    # A notebook keeps old outputs alive, so there the earlier Fleet would never be let go.
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if shell and (earlier := _in_notebook.get(identity)):
        earlier.close()
    resources = ExitStack()
    collector = resources.enter_context(running)
    _in_notebook[identity] = fleet = Fleet(collector.store, resources, zone)
    return fleet
