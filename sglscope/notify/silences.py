"""Adds and ends silences. The timeline records each, and the page still shows what they cover."""

import threading
from collections.abc import Iterable
from datetime import UTC, date, datetime, tzinfo
from hashlib import sha256
from secrets import token_hex

from msgspec.structs import replace

from sglscope.common import limits, words
from sglscope.common.errors import InputError, did_you_mean
from sglscope.config.file import SilenceEntry
from sglscope.model.messages import Message, Text, message
from sglscope.model.records import WHOLE_FLEET, Event, Finding, Silence
from sglscope.storage.history import History
from sglscope.storage.memory import Store

SILENCE = "silence"

_LONGEST_S = 365 * 86_400
_KEPT_S = 86_400  # After its end, so that a view of the past can show it.
_changing = threading.Lock()


def silence_of(history: History, finding: Finding, at: float) -> Silence | None:
    return next((each for each in history.origin.silences if each.covers(finding, at)), None)


def add_silence(history: History, length: str, reason: str, target: str | None, rule: str | None) -> Silence:
    store, now = _live(history), history.now()
    if target and target not in (names := [info.name for info in history.subjects()]):
        raise InputError(f"No target is named {target[:80]!r}.{did_you_mean(target, names)}")
    if (length_s := words.parse_duration(length)) > _LONGEST_S:
        raise InputError("A silence can last for a year at most.")
    silence = _checked(
        history, Silence(token_hex(4), now, now + length_s, reason, target or None, rule or None)
    )
    with _changing:
        kept = [each for each in store.origin.silences if each.until > now - _KEPT_S]
        if len(kept) >= limits.SILENCES:
            raise InputError(f"There are {limits.SILENCES:,} silences already, which is the limit.")
        store.update_origin(silences=(*kept, silence))
    record(store, silence)
    return silence


def end_silence(history: History, silence_id: str) -> Silence:
    store, now = _live(history), history.now()
    with _changing:
        silences = {each.id: each for each in store.origin.silences}
        if (silence := silences.get(silence_id)) is None or silence.until <= now:
            raise InputError(f"There is no silence {silence_id[:40]!r}, or it has ended.")
        if silence.configured:
            raise InputError("That silence is in the config. Take it out there, and restart sglscope.")
        silences[silence_id] = ended = replace(silence, until=now)
        store.update_origin(silences=tuple(silences.values()))
    said = message("unsilenced", rule=(rule := ended.rule or "any finding"))
    if other := next((each for each in silences.values() if each.holds(now) and each.overlaps(ended)), None):
        said = message("still-silenced", rule=rule, reason=other.reason)
    _add_event(store, ended, said)
    return ended


def record(store: Store, silence: Silence) -> None:
    rule, until = silence.rule or "any finding", _clock(silence.until, UTC)
    said = message("silenced", rule=rule, until=until, ends=silence.until, reason=silence.reason)
    _add_event(store, silence, said)


def in_zone(said: Text, zone: tzinfo) -> Text:
    """An event's words, with the end of its silence as that zone's clocks show it."""
    if not (isinstance(said, Message) and said.code == "silenced" and "ends" in said.values):
        return said
    return replace(said, values=said.values | {"until": _clock(float(said.values["ends"]), zone)})


def _clock(time: float, zone: tzinfo) -> str:
    return f"{words.clock(time, None, zone)} {words.zone_at(time, zone)}"


def configured(history: History, entries: Iterable[SilenceEntry], zone: tzinfo) -> list[Silence]:
    """A target need not be known yet, since it may be one that is discovered."""
    silences = []
    for index, entry in enumerate(entries):
        try:
            since = 0 if entry.start is None else _time(entry.start, zone)
            if (until := _time(entry.until, zone)) <= since:
                raise InputError("It ends before it begins.")
            key = sha256(repr(entry).encode()).hexdigest()[:8]
            silence = Silence(key, since, until, entry.reason, entry.target or None, entry.rule or None, True)
            silences.append(_checked(history, silence))
        except InputError as error:
            raise InputError(f"`silences[{index}]`: {error}") from None
    return silences


def open_silences(history: History) -> list[dict[str, object]]:
    """The current and future silences, as JSON."""
    return [as_json(each) for each in history.origin.silences if each.until > history.now()]


def as_json(silence: Silence) -> dict[str, object]:
    fields = {name: getattr(silence, name) for name in ("id", "target", "rule", "reason", "configured")}
    return fields | {"since": words.iso(silence.since or None), "until": words.iso(silence.until)}


def _time(value: object, zone: tzinfo) -> float:
    """Only a fixed time will do, since one such as "2h" would begin anew with every restart."""
    try:
        moment = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else str(value))
        return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).timestamp()
    except ValueError:
        raise InputError(
            f"{str(value)[:40]!r} is not a date and time such as 2026-01-05T18:00:00Z."
        ) from None


def _checked(history: History, silence: Silence) -> Silence:
    if silence.rule and silence.rule not in (rules := history.origin.rules):
        raise InputError(f"No rule is named {silence.rule[:80]!r}.{did_you_mean(silence.rule, rules)}")
    if not (reason := words.printable(" ".join(silence.reason.split()))):
        raise InputError("A silence needs a reason.")
    if len(reason) > limits.TIMELINE_NOTE_CHARS:
        raise InputError(f"The reason is over the limit of {limits.TIMELINE_NOTE_CHARS} characters.")
    return replace(silence, reason=reason)


def _live(history: History) -> Store:
    if (store := history.store) is None or not history.origin.notifies:
        raise InputError("This sglscope sends no messages, so there is nothing to silence. See --notify.")
    return store


def _add_event(store: Store, silence: Silence, said: Message) -> None:
    store.add_event(Event(store.now(), silence.target or WHOLE_FLEET, SILENCE, said))
