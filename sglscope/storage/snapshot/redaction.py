"""Puts aliases in place of everything that names a machine or a client, for a snapshot that goes public."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from ipaddress import ip_address
from math import inf
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import asdict, replace

from sglscope.model.catalog import Group
from sglscope.model.families import CustomChart, Labels
from sglscope.model.records import (
    WHOLE_FLEET,
    Caller,
    Describe,
    Event,
    Finding,
    Routing,
    TargetInfo,
    Visibility,
)
from sglscope.model.requests import Requests
from sglscope.sglang.series import FIXED_LABELS
from sglscope.storage.family_tables import FamilyRow
from sglscope.storage.formats import Manifest
from sglscope.storage.history import History
from sglscope.storage.requests import OTHER_CLIENTS

RecordT = TypeVar("RecordT", bound=Struct)

# These fields hold only sglscope's terms. Every other field is searched, including any added later.
_OUR_TERMS = frozenset(
    {"kind", "rule", "severity", "state", "seen_in", "role", "route", "routes", "source", "replacement"}
    | {"migration", "needs", "code", "stage", "fields", "what", "harm", "limit", "ending", "measure"}
    | {"unit", "quantile", "flags", "possible_flags", "category", "incident", "side", "held_stage"}
)
_UNCODED_LOG_DETAIL = "The reason is left out, because it may name a file."
_RECENT_S = 120
_WORD_START = re.compile(r"(?<![^\W_])\S")
_NO_ONE = frozenset({"other addresses", OTHER_CLIENTS, "standard input", "*", "0.0.0.0", "::"})
_MODEL_PATH = re.compile(r"^[/.~]|\\|/.*/")  # This does not match an id such as org/model.

_END = r"[^\s\"'<>(),;]*[^\s\"'<>(),;.:]"  # The rest of a URL or path, without final punctuation.
_URL = r"(?P<scheme>\b[a-z][a-z0-9+]{0,15}://)(?:[^\s/]*@)?(?P<host>\[[^\s\]]*\]|[\w.*-]*[\w*])?"
_URL += rf"(?P<port>:\d+)?(?P<rest>[/?#](?:{_END})?)?"
_GENERATED_ID = r"(?<![^\W_])[0-9a-f]{32}(?![^\W_])"  # SGLang gives one to a request that has none.
_MAIL = r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)*"
_PATH = rf"(?<![\w/.…-])(?:(?:~|\.\.?)?/(?!v\d+/)[\w.*@+-]+/|[a-z]:\\){_END}"
_ADDRESS = (
    r"(?<![\w.])(?<![a-z]/)(?:\d{1,3}\.){3}\d{1,3}(?!\w|\.\d)"  # But not Chrome/120.0.0.0.
    r"|(?<![\w:])(?:[0-9a-f]{0,4}:){2,7}(?:(?:\d{1,3}\.){3}\d{1,3}|[0-9a-f]{0,4})(?:%\w+)?(?!\w)"
)
# A name of two parts could also be a file or a module, so it has to end or begin as a host's does.
_ZONES = (
    "corp|internal|intranet|local|localdomain|lan|home|private|svc|cluster|com|net|org|edu|gov|cloud|dev|app"
)
_NO_FILE = r"(?!(?:py|sh|md|js|ts|rs|go|so|gz|xz|pt|log|txt|jsonl?|html|toml|ya?ml|csv|ipynb|bin|out)\b)"
_DOMAIN = (
    r"(?<![\w.-])(?!sglang\.|sglscope\.)"
    r"(?:(?=[\d-]*[a-z-])[a-z0-9-]+(?:\.[a-z0-9-]+)+\.[a-z]{2,}"
    rf"|[a-z][a-z0-9-]+\.(?:{_ZONES}|{_NO_FILE}[a-z]{{2}})"
    rf"|[a-z]+[\d-][a-z0-9-]*\.{_NO_FILE}[a-z]{{2,}})(?![\w(])"
)
# Everyday words that people also use as names of servers, labels and clients. They give nothing away.
_ORDINARY = re.compile(
    r"[\d.]+|\w\w?|all|and|api|are|batch|busy|cache|caller|client|cold|cpu|data|decode|default|down|events?"
    r"|fast|first|fleet|for|full|gpu|has|host|http|idle|key|large|last|legacy|live|loads?|local|logs?|long"
    r"|main|memory|metrics|model|new|next|node|not|off|old|one|other|pool|port|prefill|prefix|proxy|python"
    r"|queue|ranks?|replay|router|second|server|sglang|sglscope|short|slow|small|storage|target|test|the"
    r"|tokens?|true|false|two|was|worker"
)
_SENTENCE_START = r"(?:^|(?<=[.!?] ))"  # An ordinary word would have a capital letter here.
_BEFORE_A_NAME = r"(?:(?<=client )|(?<=caller )|(?<=server )|(?<=[\"'`“]))"
_AFTER_A_NAME = r"(?= ranks? \d|:\d)"
_NEVER_AFTER_AN_ARTICLE = r"(?=[,.;:)]?$|[,.;:)]\s|['’]s\b| (?:is|was|has|had|and|or|at|to|runs|holds)\b)"


class Redactor:
    """Replaces names in records by aliases, which are the same each time for the same History.

    Messages and findings get aliases in their values, and are then put into words again. Free text, such as
    a note or a metric's help, is searched for every known name and for whatever looks like an address.
    """

    def __init__(self, history: History, describe: Describe) -> None:
        self._describe = describe
        self._aliases: dict[tuple[str, str], str] = {}
        self._counts: Counter[str] = Counter()
        self._names: dict[str, str] = {}  # What to look for in text, in lower case, with its alias.
        self._hosts: dict[str, str] = {}
        self._models: set[str | None] = set()
        self._request_ids: dict[int, set[str]] = defaultdict(set)  # By length.
        self._pattern: re.Pattern[str] | None = None
        infos, now = history.subjects(), history.now()
        self.learn([*infos, *history.table(Caller), *history.events()], history.requests())
        for *_, series in history.families.each([info.name for info in infos], now - _RECENT_S, inf):
            for labels in series.keys:
                self._labels(labels)

    def learn(self, records: Collection[Struct], requests: Requests) -> None:
        """Look for the names in these too. Call it before any text that could mention them is redacted."""
        infos = [record for record in records if isinstance(record, TargetInfo)]
        for info in infos:
            self._alias("server", info.name)
        for record in records:
            if isinstance(record, Caller):
                self._alias("caller", record.caller)
                self._alias("client", record.name)
            elif isinstance(finding := getattr(record, "finding", record), Finding):
                self._alias("server", finding.target)
                self._value("evidence", {key: finding.evidence.get(key) for key in ("client", "clients")})
        for info in infos:
            self._learn_from(info)
        for client in dict.fromkeys(requests["client"]):
            self._alias("client", client)
        for request_id in filter(None, requests["id"]):
            self._request_ids[len(request_id)].add(request_id)

    def target(self, name: str) -> str:
        return self._numbered("server", name)

    def text(self, text: str) -> str:
        """Replaces in one pass, so that no alias is taken for a name."""
        # There are too many request ids for a pattern, so only those that occur are added to it.
        for word in _WORD_START.finditer(text) if self._request_ids else ():
            for length, ids in self._request_ids.items():
                if (found := text[word.start() : word.start() + length]) in ids:
                    self._alias("request", found)
        self._pattern = self._pattern or _secrets_pattern(self._names)
        return self._pattern.sub(self._substitute, text)

    def record(self, record: RecordT) -> RecordT:
        if isinstance(record, Event) and record.finding:
            return cast(RecordT, Event.about(self.record(record.finding), record.time))
        if isinstance(record, Finding) and (labels := record.evidence.get("labels")):
            hidden = record.evidence | {"labels": (alias := self._numbered("label", str(labels)))}
            record = cast(
                RecordT, replace(record, evidence=hidden, message=record.message.replace(str(labels), alias))
            )
        if isinstance(record, Finding) and record.evidence:
            evidence = self._value("evidence", record.evidence)
            names = {name: self._value(name, getattr(record, name)) for name in ("target", "deployment")}
            if found := self._describe(replace(record, evidence=evidence, **names)):
                return cast(RecordT, found)
        changes = {name: self._value(name, value) for name, value in asdict(record).items()}
        if isinstance(record, TargetInfo):
            alias = changes["name"] = self.target(record.name)
            changes["url"] = f"{urlsplit(record.url).scheme}://{alias}"
            changes["labels"] = {key: self._alias("label", value) for key, value in record.labels.items()}
            changes["model"] = record.model and _without_folders(record.model)
            changes["bad_replies"] = {self.text(kind): count for kind, count in record.bad_replies.items()}
        if isinstance(record, Routing):
            changes["workers"] = {self.text(url): state for url, state in record.workers.items()}
        if isinstance(record, Finding):  # A user's rule can put anything under any key.
            changes["evidence"] = self._free_form(record.evidence)
        if isinstance(record, Visibility) and isinstance(record.log_detail, str):
            changes["log_detail"] = _UNCODED_LOG_DETAIL
        if isinstance(record, Caller):
            changes["caller"] = self._alias("caller", record.caller)
            changes["name"] = self._alias("client", record.name)
        return replace(record, **changes)

    def requests(self, requests: Requests) -> Requests:
        """A client can choose its requests' ids, so those get aliases too."""
        for field, kind in (("target", "server"), ("client", "client"), ("id", "request")):
            names = dict.fromkeys(requests[field])
            aliases = {name: self._numbered(kind, name) for name in names if name not in ("", OTHER_CLIENTS)}
            requests = requests.renamed(field, aliases)
        return requests

    def families(self, rows: list[FamilyRow]) -> list[FamilyRow]:
        keys = [tuple(map(self._labels, series.keys)) for *_, series in rows]  # A help text may name a label.
        return [
            (
                self.target(target),
                replace(family, help=self.text(family.help)),
                dataclasses.replace(series, keys=aliases),
            )
            for (target, family, series), aliases in zip(rows, keys, strict=True)
        ]

    def manifest(self, manifest: Manifest) -> Manifest:
        return replace(
            manifest,
            redacted=True,
            note=manifest.note and self.text(manifest.note),
            problems=tuple(map(self.text, manifest.problems)),
            charts=tuple(map(self._chart, manifest.charts)),
            groups=tuple(map(self._group, manifest.groups)),
        )

    def _group(self, group: Group) -> Group:
        metrics = tuple(dataclasses.replace(metric, help=self.text(metric.help)) for metric in group.metrics)
        return dataclasses.replace(group, metrics=metrics)

    def _chart(self, chart: CustomChart) -> CustomChart:
        where = tuple(
            (name, tuple(self._label(name, each) for each in values)) for name, values in chart.query.where
        )
        return replace(chart, title=self.text(chart.title), query=replace(chart.query, where=where))

    def _labels(self, labels: Labels) -> Labels:
        return tuple((name, self._label(name, value)) for name, value in labels)

    def _label(self, name: str, value: str) -> str:
        if name == "endpoint":  # It is the path that a client asked for, if no route has it.
            return self.text(value)
        if name in FIXED_LABELS or not value:
            return value
        if value not in self._models:
            self._alias("label", value)
        return self._numbered("label", value)

    def _free_form(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._free_form(key): self._free_form(item) for key, item in value.items()}
        if isinstance(value, tuple | list):
            return type(value)(map(self._free_form, value))
        return self.text(value) if isinstance(value, str) else value

    def _value(self, name: str, value: Any) -> Any:
        """Redact a field, or a value of a message or of evidence. Its name says what kind of text it is."""
        if name in _OUR_TERMS:
            return value
        if isinstance(value, Struct):
            return self.record(value)
        if isinstance(value, dict):
            return {key: self._value(key, item) for key, item in value.items()}
        if isinstance(value, tuple | list):
            return type(value)(self._value(name, item) for item in value)
        if not isinstance(value, str):
            return value
        if name.endswith("target") or name == "deployment":
            return value if value == WHOLE_FLEET else self.target(value)
        if name in ("file", "dump", "found_by"):
            return value and self._alias("path", value)
        if name in ("client", "clients", "path"):
            return self._names.get(value.lower()) or self._alias(name.removesuffix("s"), value)
        return self.text(value)

    def _learn_from(self, info: TargetInfo) -> None:
        url, alias = urlsplit(info.url), self.target(info.name)
        host = url.hostname or ""
        self._hosts.setdefault(url.netloc.lower(), alias)
        self._learn(url.netloc + url.path, alias)
        self._hosts.setdefault(host, alias)
        self._learn(host, alias)
        if not _is_address(host):
            self._learn(host.partition(".")[0], alias)
        for value in info.labels.values():
            self._alias("label", value)
        self._models.add(info.model)
        if info.model and info.model != _without_folders(info.model):
            self._learn(info.model, _without_folders(info.model))

    def _learn(self, name: str | None, alias: str | None) -> None:
        if name and alias and name not in _NO_ONE and name.lower() not in self._names:
            self._names[name.lower()], self._pattern = alias, None

    def _alias(self, kind: str, name: str | None) -> str | None:
        """The name's alias, which from now on also replaces it in free text."""
        if not name or name in _NO_ONE:
            return name
        self._learn(name, alias := self._numbered(kind, name))
        return alias

    def _numbered(self, kind: str, name: str) -> str:
        if (kind, name) not in self._aliases:
            self._counts[kind] += 1
            self._aliases[kind, name] = f"{kind}-{self._counts[kind]}"
        return self._aliases[kind, name]

    def _substitute(self, match: re.Match[str]) -> str:
        found, kind = match[0], match.lastgroup or ""
        if kind == "url":
            return self._url(match)
        if found in _NO_ONE or (kind == "address" and not _is_address(found)):
            return found
        if known := self._names.get(found.lower()):
            return known
        if kind == "domain":
            return self._host(found)
        return self._numbered("host" if kind == "address" else kind, found)

    def _url(self, match: re.Match[str]) -> str:
        if not match["host"]:
            return match["scheme"] + (self._numbered("path", match["rest"]) if match["rest"] else "")
        if server := self._hosts.get(f"{match['host']}{match['port']}".lower()):
            return match["scheme"] + server
        return match["scheme"] + self._host(match["host"].strip("[]")) + (match["port"] or "")

    def _host(self, host: str) -> str:
        host = host.lower()
        if host in _NO_ONE:
            return host
        short = host.partition(".")[0]
        known = self._hosts.get(host) or self._names.get(host)
        return known or (not _is_ordinary(short) and self._names.get(short)) or self._numbered("host", host)


def _secrets_pattern(known: Iterable[str]) -> re.Pattern[str]:
    names = {name for name in known if not _is_address(name)}
    compound = {name for name in names if re.search(r"[./:\\]", name)}
    # The first that matches wins: a name like a.b.c:80/d before its domain, a domain before a name in it.
    kinds = {
        "url": _URL,
        "mail": _MAIL,
        "compound": _names_pattern(compound),
        "path": _PATH,
        "domain": _DOMAIN,
        "name": _names_pattern(names - compound),
        "request": _GENERATED_ID,
        "address": _ADDRESS,
    }
    return re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in kinds.items()), re.IGNORECASE)


def _is_address(text: str) -> bool:
    try:
        ip_address(text)
    except ValueError:
        return False
    return True


def _without_folders(model: str) -> str:
    return re.split(r"[/\\]", model.rstrip("/\\"))[-1] if _MODEL_PATH.search(model) else model


def _is_ordinary(name: str) -> bool:
    return _ORDINARY.fullmatch(name) is not None


def _names_pattern(names: Collection[str]) -> str:
    """A distinctive name matches wherever it stands alone; an ordinary word only where a name must be."""
    return "|".join(_alternatives(names)) or "(?!)"


def _alternatives(names: Collection[str]) -> Iterator[str]:
    longest_first = sorted(names, key=len, reverse=True)
    words = [re.escape(name) for name in longest_first if _is_ordinary(name) and name[0].isalpha()]
    if distinctive := [re.escape(name) for name in longest_first if not _is_ordinary(name)]:
        yield rf"(?<![^\W_])(?:{'|'.join(distinctive)})(?![^\W_])"
    if codes := [word for word in words if not word.isalpha()]:
        yield rf"(?<![\w/-])(?:{'|'.join(codes)})(?![\w/])"
    if words:
        yield rf"{_SENTENCE_START}(?-i:{'|'.join(words)})(?=[ :,]|$)"
        yield rf"(?<![\w/.-])(?-i:{'|'.join(words)}){_AFTER_A_NAME}"
        yield rf"{_BEFORE_A_NAME}(?-i:{'|'.join(words)})(?![\w/-])"
    if letters := [word for word in words if len(word) == 1]:
        yield rf"(?<![\w/.'’-])(?<!\d )(?-i:{'|'.join(letters)}){_NEVER_AFTER_AN_ARTICLE}"
