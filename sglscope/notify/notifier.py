"""Sends each receiver the messages that are due, from a thread of its own, and remembers what it sent."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Generic, Literal, TypeVar

import msgspec

from sglscope.common.errors import InputError
from sglscope.common.files import write_atomically
from sglscope.config.settings import Settings
from sglscope.model.records import Silence
from sglscope.notify import silences
from sglscope.notify.alerts import Alert, Alerts, News, Saved, Told
from sglscope.notify.letters import LetterWriter
from sglscope.notify.receivers import DeliveryError, Receiver
from sglscope.storage.memory import Store
from sglscope.watching.collector import Collector

log = logging.getLogger(__name__)
T = TypeVar("T", bound=msgspec.Struct)

CHECK_EVERY_S = 1.0
_FIRST_RETRY_S, _LONGEST_RETRY_S = 2, 30
_SAVE_EVERY_S = 60  # While an alert goes on, so that a restart knows roughly when it was last seen.


class _SavedSilences(msgspec.Struct):
    version: Literal[1] = 1
    silences: list[Silence] = []


class StateFile(Generic[T]):
    """A little JSON that outlasts a restart. Trouble with it is shown, and stops no message."""

    def __init__(self, store: Store, path: Path, kind: type[T]) -> None:
        self._store, self._path, self._kind = store, path, kind

    def read(self) -> T:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=self._kind)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, msgspec.DecodeError, UnicodeError):
            log.warning("%s cannot be read, so a message may be repeated or a silence lost.", self._path)
        return self._kind()

    def write(self, state: T) -> None:
        problem = None
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, msgspec.json.encode(state))
        except (InputError, OSError):
            problem = (
                f"Cannot write in {self._path.parent}, so a restart will repeat messages and lose silences. "
                "Give --record, or set XDG_STATE_HOME."
            )
        self._store.set_problem("notifications' state", problem)


class Courier:
    """Keeps one receiver up to date."""

    def __init__(self, store: Store, receiver: Receiver, letters: LetterWriter, folder: Path) -> None:
        self._store, self._receiver, self._letters = store, receiver, letters
        # The hash is slow, since a recording's folder gets handed around and a URL can hold a password.
        key = hashlib.scrypt(os.fsencode(receiver.url), salt=b"sglscope", n=2**14, r=8, p=1, dklen=8)
        self._file = StateFile(store, folder / f"told-{key.hex()}.json", Saved)
        self._alerts = Alerts(store, receiver.min_severity, self._file.read())
        self._retry_at, self._retry_s = -inf, _FIRST_RETRY_S
        self._renewed_at = self._saved_at = -inf

    def check(self) -> None:
        now = self._store.now()
        due = self._alerts.update(now)
        if now >= self._retry_at:
            try:
                for alert, news in due:
                    self._tell(alert, news, now)
                self._renew(now)
            except DeliveryError as error:
                self._retry_at = self._store.now() + self._retry_s
                self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)
                self._report(
                    f"A message to notify {self._receiver} failed: {error}. It is being tried again."
                )
            else:
                self._retry_s = _FIRST_RETRY_S
                self._report(None)
        if self._alerts.open and now >= self._saved_at + _SAVE_EVERY_S:
            self._save(now)

    def _tell(self, alert: Alert, news: News, now: float) -> None:
        letter = self._letters.write(alert, news, now, self._alerts.started)
        self._receiver.send(letter)
        log.info("Sent to notify %s: %s", self._receiver, letter.title)
        if letter.is_over:
            self._alerts.close(alert, now)
        else:
            # It is the worst that was ever told, so that a severity that goes up and down is told once.
            severity = alert.told.severity if alert.told and news != "worse" else letter.severity
            alert.told = Told(now, severity, alert.targets, letter.labels)
        self._save(now)

    def _renew(self, now: float) -> None:
        if (every_s := self._receiver.renews_every_s) and now >= self._renewed_at + every_s:
            for alert in self._alerts.open:
                if alert.told and alert.told.time < now:
                    letter = self._letters.write(alert, "begun", now, self._alerts.started)
                    self._receiver.send(replace(letter, labels=alert.told.labels))
            self._renewed_at = now

    def _save(self, now: float) -> None:
        self._saved_at = now
        self._file.write(self._alerts.saved())

    def _report(self, problem: str | None) -> None:
        if self._store.set_problem(f"notify {self._receiver.number}", problem) and problem:
            log.warning("%s", problem)


class SilenceKeeper:
    """Brings back the silences of the last run, adds those of the config, and saves each change."""

    def __init__(self, store: Store, configured: Sequence[Silence], folder: Path) -> None:
        self._store, self._file = store, StateFile(store, folder / "silences.json", _SavedSilences)
        self._saved = self._file.read().silences
        self._recorded = {each.id for each in self._saved}
        store.update_origin(
            notifies=True, silences=(*configured, *(s for s in self._saved if not s.configured))
        )

    def check(self) -> None:
        now, present = self._store.now(), self._store.origin.silences
        for silence in present:
            if silence.configured and silence.holds(now) and silence.id not in self._recorded:
                self._recorded.add(silence.id)
                silences.record(self._store, silence)
        if (kept := [each for each in present if each.since <= now]) != self._saved:
            self._file.write(_SavedSilences(silences=kept))
            self._saved = kept


def start_notifying(collector: Collector, receivers: Sequence[Receiver], letters: LetterWriter) -> None:
    store, workers, settings = collector.store, collector.workers, collector.settings
    folder = state_folder(settings)
    keeper = SilenceKeeper(store, silences.configured(store, settings.silences, letters.zone), folder)
    workers.repeat("silences", CHECK_EVERY_S / 4, keeper.check)
    for receiver in receivers:
        workers.repeat(
            f"notifier {receiver.number}", CHECK_EVERY_S, Courier(store, receiver, letters, folder).check
        )


def state_folder(settings: Settings) -> Path:
    """In the recording; or else among the user's state, under a key that tells this sglscope from others."""
    if settings.record:
        return settings.record.expanduser() / "notify"
    fleet = settings.config_path or (sorted(each.url for each in settings.targets), settings.file_sd)
    key = hashlib.sha256(repr((fleet, settings.shard)).encode()).hexdigest()[:16]
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "sglscope", key)
