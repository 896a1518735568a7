"""Reads the config file into a structure that flags and keyword arguments also fill in."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from sglscope.common.errors import InputError, did_you_mean
from sglscope.common.files import read_small_text
from sglscope.config.custom import Customizations, chart
from sglscope.diagnosis.rules import Thresholds
from sglscope.diagnosis.threshold import threshold

VERSION = 1

Duration = str | float
Size = str | int
_PATHS = ("api_key_file", "router_key_file", "ca_file", "logs", "file_sd", "record", "url_file")
_TOML_WORDS = {"`object`": "a table", "`array`": "a list", "`str`": "text", "`$.": "`", " | null": ""}


class TargetOptions(Struct, frozen=True):
    """The options of one target, or the defaults for all. None means that an option is not set."""

    labels: dict[str, str | int] = {}
    api_key: str | None = None
    api_key_env: str | None = None
    api_key_file: str | None = None
    router_key: str | None = None
    router_key_env: str | None = None
    router_key_file: str | None = None
    ca_file: str | None = None
    logs: list[str] | str | None = None
    legacy_on_error: bool | None = None
    kv_events: bool | None = None
    kv_replay: bool | None = None
    kv_bind: bool | None = None
    exporters: list[str] | str | None = None


class TargetEntry(TargetOptions, frozen=True, kw_only=True):
    """One entry of `[[targets]]`."""

    url: str
    name: str | None = None
    metrics_url: str | None = None
    kv_endpoints: dict[str, str] = {}  # by rank


class RouteEntry(Struct, frozen=True):
    """One entry of `[[legacy_routes]]`."""

    route: str
    replacement: str | None = None
    removed_in: str | None = None
    migration: str | None = None


class SeriesEntry(Struct, frozen=True, kw_only=True):
    """What a rule and a chart have in common."""

    series: str
    by: list[str] | str | None = None
    where: dict[str, Any] | None = None
    per: str | None = None


class RuleEntry(SeriesEntry, frozen=True, kw_only=True, rename={"lasting": "for"}):
    """One entry of `[[rules]]`."""

    name: str
    above: float | None = None
    below: float | None = None
    lasting: Duration = 0
    severity: str = "warning"
    category: str = "risk"
    remedy: str = ""
    quantile: str = "p90"


class ChartEntry(SeriesEntry, frozen=True, kw_only=True):
    """One entry of `[[charts]]`."""

    title: str
    heat: bool = False


class NotifyEntry(Struct, frozen=True):
    """One entry of `[[notify]]`."""

    url: str | None = None
    url_env: str | None = None
    url_file: str | None = None
    min_severity: str | None = None

    def __repr__(self) -> str:
        return "NotifyEntry(…)"  # The URL is a secret.


class SilenceEntry(Struct, frozen=True, rename={"start": "from"}):
    """One entry of `[[silences]]`. Its times are TOML's own, or text."""

    until: Any
    reason: str
    start: Any = None
    target: str | None = None
    rule: str | None = None


class Config(Struct, frozen=True):
    """The whole config file, with durations and sizes still as the user wrote them."""

    version: int = VERSION
    targets: list[TargetEntry | str] = []
    file_sd: list[str] | str = []
    defaults: TargetOptions = field(default_factory=TargetOptions)
    interval: Duration | None = None
    timeout: Duration | None = None
    metrics_interval: Duration | None = None
    retention: Duration | None = None
    minute_retention: Duration | None = None
    kv_memory: Size | None = None
    record: str | None = None
    record_max_size: Size | None = None
    record_max_age: Duration | None = None
    record_detail: Duration | None = None
    log_timezone: str | None = None
    client_header: str | None = None
    trusted_proxies: list[str] | str = []
    callers: dict[str, str] = {}
    slo: dict[str, str | float] = {}
    legacy_routes: list[RouteEntry] = []
    rules: list[RuleEntry] = []
    charts: list[ChartEntry] = []
    notify: list[NotifyEntry | str] | str = []
    page_url: str | None = None
    silences: list[SilenceEntry] = []
    thresholds: Thresholds = field(default_factory=Thresholds)


_TABLES: dict[str, type[Struct]] = {
    "defaults": TargetOptions,
    "targets": TargetEntry,
    "legacy_routes": RouteEntry,
    "thresholds": Thresholds,
    "rules": RuleEntry,
    "charts": ChartEntry,
    "notify": NotifyEntry,
    "silences": SilenceEntry,
}


def read_config(path: Path) -> Config:
    """Paths in the file are relative to its folder."""
    text = read_small_text(path, "config")
    try:
        document = tomllib.loads(text)
        version = next((value for key, value in document.items() if key.lower() == "version"), VERSION)
        if str(version) != str(VERSION):
            raise InputError(
                f"it is of config version {str(version)[:20]}, and this sglscope reads version {VERSION}."
            )
        config = msgspec.convert(_checked(document, Config, "", path.absolute().parent), Config, strict=False)
        custom_of(config)
        return config
    except tomllib.TOMLDecodeError as error:
        hint = " It holds a no-break space, as text from a web page does." if "\xa0" in text else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a config.") from None
    except msgspec.ValidationError as error:
        reason = re.sub("|".join(map(re.escape, _TOML_WORDS)), lambda word: _TOML_WORDS[word[0]], str(error))
        raise InputError(f"{_place(path, text, reason)}: {reason}.") from None
    except (InputError, ValueError) as error:
        raise InputError(f"{_place(path, text, str(error))}: {error}") from None


def custom_of(config: Config) -> Customizations:
    custom = Customizations()
    for table, make, entries in (("rules", threshold, config.rules), ("charts", chart, config.charts)):
        for index, entry in enumerate(entries):
            try:
                custom = custom.adding([make(**msgspec.structs.asdict(entry))])
            except InputError as error:
                raise InputError(f"`{table}[{index}]`: {error}") from None
    return custom


def _place(path: Path, text: str, reason: str) -> str:
    """With the line on which an entry such as a rule begins, if the reason is about one."""
    if entry := re.search(r"`(rules|charts|notify|silences)\[(\d+)\]", reason):
        starts = [found.start() for found in re.finditer(rf"(?im)^[ \t]*\[\[\s*{entry[1]}\s*\]\]", text)]
        for start in starts[int(entry[2]) :][:1]:
            return f"{path}, line {text.count(chr(10), 0, start) + 1}"
    return str(path)


def _checked(table: dict[str, Any], shape: type[Struct], place: str, folder: Path) -> dict[str, Any]:
    """The table with its keys normalised, its text trimmed and its paths absolute. Unknown keys raise."""
    checked: dict[str, Any] = {}
    for written, value in table.items():
        key = written.strip().lower().replace("-", "_")
        if key not in shape.__struct_encode_fields__:
            raise InputError(f"`{place}{written[:80]}` is not a setting.{_hint(key, shape)}")
        if key in checked:
            raise InputError(f"`{place}{key}` is given twice.")
        items = list(value) if isinstance(value, list) else [value]
        for index, item in enumerate(items):
            if key in _TABLES and isinstance(item, dict):
                inner = f"{key}[{index}]." if isinstance(value, list) else f"{key}."
                items[index] = _checked(item, _TABLES[key], inner, folder)
            elif isinstance(item, str):
                text = items[index] = item.strip()
                if key in _PATHS and text not in ("-", ""):
                    items[index] = str(folder / os.path.expanduser(text))  # noqa: PTH111 - Path's can raise
        checked[key] = items if isinstance(value, list) else items[0]
    return checked


def _hint(key: str, shape: type[Struct]) -> str:
    if key in Config.__struct_fields__:
        return " It belongs at the top of the file, before any [table]."
    home = next((name for name, table in _TABLES.items() if key in table.__struct_fields__), None)
    if home and shape is Config:
        return f" It belongs under {home}."
    known = shape.__struct_encode_fields__
    return did_you_mean(key, known) or f" Those here are {', '.join(known)}."
