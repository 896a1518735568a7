"""Turns what the user said, in a config file, in flags or in Python, into the collector's settings."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from math import inf
from pathlib import Path
from typing import Any

from msgspec import structs

from sglscope.common import limits, words
from sglscope.common.errors import InputError, did_you_mean
from sglscope.common.files import read_small_text
from sglscope.common.times import parse_zone
from sglscope.config.custom import Customizations
from sglscope.config.file import (
    Config,
    NotifyEntry,
    RouteEntry,
    SilenceEntry,
    TargetEntry,
    TargetOptions,
    custom_of,
    read_config,
)
from sglscope.deprecations.callers import AddressBook
from sglscope.deprecations.table import ROUTES, Legacy
from sglscope.diagnosis.harm import Objective
from sglscope.diagnosis.rules import Thresholds
from sglscope.diagnosis.rules.cache_cold import CacheCold
from sglscope.model.exporters import exporters_of
from sglscope.model.targets import (
    PollSettings,
    Target,
    distinct,
    is_log_template,
    parse_kv_endpoint,
    parse_target,
)
from sglscope.sglang.releases import named_release
from sglscope.storage.history import LONGEST_SCRAPE_INTERVAL_S

KEY_VARIABLE = "SGLANG_API_KEY"
ROUTER_KEY_VARIABLE = "SGLSCOPE_ROUTER_KEY"
# Each setting of the config: its name among the Settings, how it is read, and the least that makes sense.
_AMOUNTS: dict[str, tuple[str, Callable[[Any], float], float]] = {
    "interval": ("interval_s", words.parse_duration, 0.05),
    "timeout": ("timeout_s", words.parse_duration, 0.05),
    "metrics_interval": ("metrics_interval_s", words.parse_duration, 0.1),
    "retention": ("retention_s", words.parse_duration, 120),
    "minute_retention": ("minute_retention_s", words.parse_duration, 120),
    "record_max_age": ("record_max_age_s", words.parse_duration, 60),
    "record_detail": ("record_detail_s", words.parse_duration, 900),
    "record_max_size": ("record_max_bytes", words.parse_size, 1 << 20),
    "kv_memory": ("kv_memory_bytes", words.parse_size, 1 << 20),
}


@dataclass(frozen=True)
class Settings(PollSettings):
    """Everything that a collector is told: what to poll, what to keep, and how to judge it."""

    retention_s: float = 3600
    minute_retention_s: float = 86_400
    kv_memory_bytes: int = limits.KV_MEMORY_BYTES
    simulated: bool = False
    thresholds: Thresholds = field(default_factory=Thresholds)
    objectives: tuple[Objective, ...] = ()
    custom: Customizations = field(default_factory=Customizations)

    routes: Mapping[str, Legacy] = field(default_factory=lambda: ROUTES)
    caller_names: Mapping[str, str] = field(default_factory=dict)  # by address or CIDR range
    log_zone: tzinfo | None = None  # of log lines that name none; None is this machine's
    client_header: str | None = None  # The header that tells who sent a request.
    trusted_proxies: tuple[str, ...] = ()

    record: Path | None = None
    record_max_bytes: int = 2 << 30
    record_max_age_s: float = 30 * 86_400
    record_detail_s: float = inf  # By default, only the size limit thins a recording.

    config_path: Path | None = None
    notify: tuple[NotifyEntry, ...] = ()
    page_url: str | None = None  # The address by which the readers of a message reach the page.
    silences: tuple[SilenceEntry, ...] = ()


def settings_from(
    targets: Sequence[str] | None,
    config_path: Path | str | None = None,
    logs: Sequence[str] = (),
    kv_endpoints: Sequence[str] = (),
    lean: bool = False,
    slo: Sequence[str] | None = None,
    zone: tzinfo | None = None,
    custom: Iterable[object] = (),
    metrics_urls: Sequence[str] = (),
    **given: Any,
) -> Settings:
    """`given` has keys of the config and of its `[defaults]`, and overrides them unless it is None.

    `lean` keeps only as much history as the rules need, unless the user has said how much to keep. A log is
    taken to be in `zone`, unless the zone of logs is set. `custom` holds the user's rules and charts. With
    `targets` None, nothing is going to be polled, so the config's keys need not be at hand.
    """
    config = read_config(Path(config_path)) if config_path else Config()
    given = {key: value for key, value in given.items() if value is not None}
    for_all = TargetOptions(
        **{key: given.pop(key) for key in TargetOptions.__struct_fields__ if key in given}
    )
    config = structs.replace(config, **given)
    settings = replace(
        _for_judging(config, zone, custom),
        objectives=_objectives(config, slo or ()),
        **(_lean_retention(config) if lean else {}) | _amounts(config),
    )
    if targets is None:
        if logs:
            raise InputError(
                "--log follows the log of a live server. Give a log to read as the source itself."
            )
        return settings
    from_environment = TargetOptions(
        api_key=os.environ.get(KEY_VARIABLE) or None, router_key=os.environ.get(ROUTER_KEY_VARIABLE) or None
    )
    shared = (for_all, config.defaults, from_environment)
    entries = [
        TargetEntry(url=entry) if isinstance(entry, str) else entry for entry in (*config.targets, *targets)
    ]
    watched = {target.name: target for target in distinct(_target(entry, shared) for entry in entries)}
    for text in logs:
        _add_log(watched, text)
    for text in kv_endpoints:
        _add_kv_endpoint(watched, text)
    for text in metrics_urls:
        _add_metrics_url(watched, text)
    file_sd = tuple(map(Path, _as_list(config.file_sd)))
    template = _with_options(Target("", ""), shared)
    return replace(
        settings,
        targets=tuple(watched.values()),
        file_sd=file_sd,
        template=replace(template, logs=(*template.logs, *filter(is_log_template, logs))),
        trusted_proxies=tuple(_as_list(config.trusted_proxies)),
        record=Path(config.record) if config.record else None,
        config_path=Path(config_path).expanduser().resolve() if config_path else None,
        silences=tuple(config.silences),
    )


def read_secret(path: Path, what: str) -> str:
    secret = read_small_text(path, f"{what} file").strip()
    if not secret or "\n" in secret:
        raise InputError(f"The {what} file {path} must hold the {what} alone, on one line.")
    return secret


def _for_judging(config: Config, zone: tzinfo | None, custom: Iterable[object]) -> Settings:
    AddressBook({**config.callers, **dict.fromkeys(_as_list(config.trusted_proxies), "")})  # checks them
    if config.client_header is not None and not re.fullmatch(r"\s*[\w-]{1,100}\s*", config.client_header):
        raise InputError("client_header: give the name of a header alone, such as x-client-id.")
    return Settings(
        routes={**ROUTES, **{legacy.name: legacy for legacy in map(_legacy, config.legacy_routes)}},
        caller_names=config.callers,
        log_zone=parse_zone(config.log_timezone) if config.log_timezone else zone,
        thresholds=config.thresholds,
        client_header=config.client_header,
        custom=custom_of(config).adding(custom),
        notify=tuple(
            NotifyEntry(entry) if isinstance(entry, str) else entry
            for entry in ([config.notify] if isinstance(config.notify, str) else config.notify)
        ),
        page_url=config.page_url,
    )


def _lean_retention(config: Config) -> dict[str, Any]:
    baseline_s = CacheCold().with_thresholds(config.thresholds).cold_baseline_s
    return {"retention_s": 180, "minute_retention_s": baseline_s + 120}


def _objectives(config: Config, given: Sequence[str]) -> tuple[Objective, ...]:
    pairs = (text.partition("=") for listed in given for text in listed.split(","))
    named = [*config.slo.items(), *((name, value) for name, _, value in pairs)]
    try:
        return tuple({name.strip().lower(): Objective.parse(name, value) for name, value in named}.values())
    except InputError as error:
        raise InputError(f"slo: {error}") from None


def _amounts(config: Config) -> dict[str, Any]:
    amounts = {}
    for key, (name, parse, least) in _AMOUNTS.items():
        if (value := getattr(config, key)) is not None:
            try:
                amounts[name] = parse(value)
            except InputError as error:
                raise InputError(f"{key}: {error}") from None
            if amounts[name] < least:
                shown = words.duration(least) if parse is words.parse_duration else f"{least / 2**20:g} MB"
                raise InputError(f"{key}: {value} is too little. The least is {shown}.")
    if amounts.get("metrics_interval_s", 0) > LONGEST_SCRAPE_INTERVAL_S:
        raise InputError(f"metrics_interval: the most is {words.duration(LONGEST_SCRAPE_INTERVAL_S)}.")
    return amounts


def _target(entry: TargetEntry, shared: Sequence[TargetOptions]) -> Target:
    target = _with_options(parse_target(entry.url), (entry, *shared))
    if stray := next((rank for rank in entry.kv_endpoints if not re.fullmatch(r"\d{1,4}", rank)), None):
        raise InputError(
            f'kv_endpoints: {stray!r} is not a rank. Write them as in {{1 = "tcp://node-b:5558"}}.'
        )
    endpoints = {int(rank): parse_kv_endpoint(text) for rank, text in entry.kv_endpoints.items()}
    name = (entry.name or "").strip() or target.name
    return replace(target, name=name, metrics_url=entry.metrics_url, kv_endpoints=endpoints)


def _with_options(target: Target, layers: Sequence[TargetOptions]) -> Target:
    """Take each option from the first layer that sets it."""

    def said(key: str, default: Any = None) -> Any:
        return next((value for layer in layers if (value := getattr(layer, key)) is not None), default)

    return replace(
        target,
        api_key=_key(layers, "api_key", "API key"),
        router_key=_key(layers, "router_key", "router key"),
        ca_file=Path(ca_file).expanduser() if (ca_file := said("ca_file")) else None,
        labels={
            name: str(value).strip() for layer in reversed(layers) for name, value in layer.labels.items()
        },
        logs=tuple(_as_list(said("logs", []))),
        legacy_on_error=said("legacy_on_error", False),
        kv_events=said("kv_events", True),
        kv_replay_on_join=said("kv_replay", True),
        kv_bind=said("kv_bind", False),
        exporters=_exporters(said("exporters", [])),
    )


def _exporters(given: Sequence[str] | str) -> tuple[str, ...]:
    """They are checked here, since the servers that they are for may be found only later."""
    exporters = tuple(_as_list(given))
    try:
        if len(exporters) > limits.EXPORTERS_PER_TARGET:
            raise InputError(f"A server can have at most {limits.EXPORTERS_PER_TARGET}.")
        exporters_of(replace(parse_target("HOST"), exporters=exporters))
    except InputError as error:
        raise InputError(f"exporters: {error}") from None
    return exporters


def _key(layers: Sequence[TargetOptions], option: str, what: str) -> str | None:
    """The first layer that gives the key itself, its variable or its file decides."""
    sources = ([getattr(layer, option + suffix) for suffix in ("", "_env", "_file")] for layer in layers)
    key, variable, path = next((each for each in sources if each != [None] * 3), [None] * 3)
    if path:
        key = read_secret(Path(path), "key")
    elif variable and not (key := os.environ.get(variable)):
        # Anything but a variable's name may be the key itself, in the wrong place.
        name = variable if re.fullmatch(r"[A-Z][A-Z0-9_]*", variable) else "that it names"
        raise InputError(f"{option}_env: the variable {name} is not set.")
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The {what} has a character that an HTTP header cannot carry.")
    return key or None


def _add_log(targets: dict[str, Target], text: str) -> None:
    name, _, path = text.partition("=")
    if name in targets and path:
        chosen = [name]
    elif path and not re.search(r"[/\\*]", name) and not Path(text).exists():
        raise InputError(f"--log: no target is named {name!r}.{did_you_mean(name, targets)}")
    elif len(targets) == 1 or is_log_template(text):
        chosen, path = list(targets), text
    else:
        raise InputError(f"--log: say whose log {text} is, as in {next(iter(targets), 'NAME')}={text}.")
    for name in chosen:
        targets[name] = replace(targets[name], logs=(*targets[name].logs, path))


def _add_metrics_url(targets: dict[str, Target], text: str) -> None:
    named = re.fullmatch(r"([^=/@]+)=(.+)", text.strip())
    if not named and len(targets) != 1:
        raise InputError(f"--metrics-url: say whose it is, as in {next(iter(targets), 'NAME')}=URL.")
    name, url = named.groups() if named else (next(iter(targets)), text)
    if name not in targets:
        raise InputError(f"--metrics-url: no target is named {name!r}.{did_you_mean(name, targets)}")
    targets[name] = replace(targets[name], metrics_url=url)


def _add_kv_endpoint(targets: dict[str, Target], text: str) -> None:
    match = re.fullmatch(r"(?:([^=]+)/)?(\d{1,4})=(.+)", text.strip())
    if match is None:
        raise InputError(f"--kv-endpoint: write [TARGET/]RANK=tcp://host:port, not {text!r}.")
    name = match[1] or (next(iter(targets)) if len(targets) == 1 else "")
    if name not in targets:
        raise InputError(
            f"--kv-endpoint: begin with one of the targets' names, as in {next(iter(targets), 'a')}/1=…"
        )
    endpoints = {**targets[name].kv_endpoints, int(match[2]): parse_kv_endpoint(match[3])}
    targets[name] = replace(targets[name], kv_endpoints=endpoints)


def _legacy(entry: RouteEntry) -> Legacy:
    route = entry.route.strip().rstrip("/")
    if not re.fullmatch(r"/[\w./-]{1,200}", route):
        raise InputError(f"legacy_routes: {entry.route!r} is not a route. Write a path such as /old_stats.")
    migration = entry.migration or (
        f"Call {entry.replacement} instead." if entry.replacement else "Stop calling it."
    )
    removed_in = named_release(entry.removed_in) if entry.removed_in else None
    return Legacy(route, "route", entry.replacement, None, removed_in, migration)


def _as_list(value: Sequence[str] | str) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
