import pytest
from msgspec.structs import replace

from sglscope.config.file import NotifyEntry
from sglscope.diagnosis.rules import RULE_IDS
from sglscope.model.records import Finding, Service
from sglscope.notify.letters import LetterWriter
from sglscope.notify.notifier import Courier, SilenceKeeper
from sglscope.notify.receivers import receivers_of
from tests.storage.stores import Harness
from tests.support.receivers import Webhook


class Watch:
    """A fleet whose findings the test sets, on a clock that it moves, with a real webhook."""

    def __init__(self, folder, hook):
        self.folder, self.hook, self.names = folder, hook, [f"gpu-{number}" for number in range(50)]
        self.store = Harness(self.names)
        self.restart()

    def restart(self, after_s=0, url=None, silences=()):
        self.store = Harness(self.names, at=self.store.time + after_s - Harness().time)
        self.store.update_origin(rules=RULE_IDS)
        self.clear(*self.names)
        (receiver,) = receivers_of([NotifyEntry(url or self.hook.url)])
        self._keeper = SilenceKeeper(self.store, silences, self.folder)
        self._courier = Courier(
            self.store, receiver, LetterWriter(self.store, "http://ops.example/"), self.folder
        )

    def find(self, *names, rule="slots-full", severity="warning", **more):
        for name in names:
            found = Finding(
                name, rule, severity, (), self.store.time, "Its slots are full.", "Raise the cap."
            )
            found = replace(found, **{"impact": f"Users of {name} wait 17 s."} | more)
            others = [each for each in self.store.table(Finding, name) if each.rule != rule]
            self.store.put_rows(Finding, name, [*others, found])
            self.store.put_rows(Service, name, [Service(name, "degraded")])

    def clear(self, *names):
        for name in names:
            self.store.put_rows(Finding, name, [])
            self.store.put_rows(Service, name, [Service(name, "ok")])

    def wait(self, seconds):
        """Returns the titles of the messages that came meanwhile."""
        before = len(self.hook.got)
        for _ in range(seconds):
            self.store.time += 1
            self._keeper.check()
            self._courier.check()
        return self.hook.titles[before:]


@pytest.fixture
def watch(tmp_path):
    with Webhook() as hook:
        yield Watch(tmp_path, hook)
