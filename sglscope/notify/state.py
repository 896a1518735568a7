"""Keeps what was sent, and the silences, over a restart. That holds when the list of targets changes too."""

import hashlib
import logging
import os
import shutil
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Generic, Literal, TypeVar

import msgspec

from sglscope.common.errors import InputError
from sglscope.common.files import write_atomically
from sglscope.config.settings import Settings
from sglscope.model.records import Silence
from sglscope.notify.alerts import SavedAlerts
from sglscope.storage.memory import Store

log = logging.getLogger(__name__)
T = TypeVar("T", bound=msgspec.Struct)


class SavedSilences(msgspec.Struct):
    version: Literal[1] = 1
    silences: list[Silence] = []


class _Owner(msgspec.Struct):
    """The targets that were watched by the last sglscope to use a folder."""

    version: Literal[1] = 1
    sources: set[str] = set()
    shard: tuple[int, int] | None = None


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

    def write(self, state: T) -> bool:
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
        return problem is None


class StateFolder:
    """The folder of one sglscope: in its recording, or else among the user's state under a key of its own.

    It is locked for as long as this object lives. On opening, it takes over the folder of any stopped
    sglscope that watched some of the same targets.
    """

    def __init__(self, store: Store, settings: Settings) -> None:
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "sglscope")
        urls = sorted(each.url for each in settings.targets)
        fleet = settings.config_path or (urls, settings.file_sd)
        key = hashlib.sha256(repr((fleet, settings.shard)).encode()).hexdigest()[:16]
        self._store = store
        self._path = settings.record.expanduser() / "notify" if settings.record else home / key
        sources = {*urls, *map(str, settings.file_sd), *map(str, filter(None, [settings.config_path]))}
        owner = _Owner(sources=sources, shard=settings.shard)
        if not StateFile(store, self._path / "owner.json", _Owner).write(owner) or sys.platform == "win32":
            return
        with suppress(OSError):  # A network file system may offer no locks.
            weakref.finalize(self, os.close, _lock(self._path, alone=False))
        for other in home.glob("*/"):
            if other != self._path and self._is_predecessor(other, owner, settings):
                with suppress(OSError):  # The lock fails while that sglscope is running.
                    self._take_over(other)

    @property
    def silences(self) -> StateFile[SavedSilences]:
        return StateFile(self._store, self._path / "silences.json", SavedSilences)

    def alerts(self, receiver_url: str) -> StateFile[SavedAlerts]:
        # The hash is slow, since a recording's folder gets handed around and a URL can hold a password.
        key = hashlib.scrypt(os.fsencode(receiver_url), salt=b"sglscope", n=2**14, r=8, p=1, dklen=8)
        return StateFile(self._store, self._path / f"told-{key.hex()}.json", SavedAlerts)

    def _is_predecessor(self, folder: Path, owner: _Owner, settings: Settings) -> bool:
        theirs = StateFile(self._store, folder / "owner.json", _Owner).read()
        if theirs.sources:
            return theirs.shard == owner.shard and not theirs.sources.isdisjoint(owner.sources)
        # Release 0.1 named no owner, so its folders are known by the servers in their open alerts.
        saved = (StateFile(self._store, path, SavedAlerts).read() for path in folder.glob("told-*.json"))
        names = {name for each in saved for alert in each.alerts for name in alert.targets}
        return any(target.name in names for target in settings.targets)

    def _take_over(self, folder: Path) -> None:
        lock = _lock(folder, alone=True)
        try:
            silences = self.silences.read()
            silences.silences += (
                StateFile(self._store, folder / "silences.json", SavedSilences).read().silences
            )
            written = [self.silences.write(silences)]
            for path in folder.glob("told-*.json"):
                file = StateFile(self._store, self._path / path.name, SavedAlerts)
                ours, theirs = file.read(), StateFile(self._store, path, SavedAlerts).read()
                ours.alerts += theirs.alerts
                ours.recovered += theirs.recovered
                written.append(file.write(ours))
            if all(written):
                shutil.rmtree(folder)
        finally:
            os.close(lock)


def _lock(folder: Path, alone: bool) -> int:
    """The descriptor that holds the lock. The system releases it when the process ends, even in a crash."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
