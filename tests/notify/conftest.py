import pytest
from msgspec.structs import replace

from sglscope.config.file import NotifyEntry
from sglscope.config.settings import Settings
from sglscope.diagnosis.rules import RULE_IDS, RULES
from sglscope.model.incidents import IncidentTracker
from sglscope.model.records import Finding, Service
from sglscope.notify.formatting import NotificationFormatter
from sglscope.notify.notifier import Sender, SilenceKeeper
from sglscope.notify.receivers import receivers_of
from sglscope.notify.state import StateFolder
from sglscope.storage.findings import active_findings
from tests.storage.stores import Harness
from tests.support.receivers import Webhook


class Watch:
    """A fleet whose findings the test sets, on a clock that it moves, with a real webhook."""

    def __init__(self, folder, hook):
        self.folder, self.hook, self.names = (
            folder / "notify",
            hook,
            [f"gpu-{number}" for number in range(50)],
        )
        self.store = Harness(self.names)
        self.restart()

    def restart(self, after_s=0, urls=(), silences=(), settings=None):
        self.store = Harness(self.names, at=self.store.time + after_s - Harness().time)
        self.store.update_origin(rules=RULE_IDS)
        self._incidents, self._keeper, self._senders = IncidentTracker(), None, []
        self.clear(*self.names)
        state = StateFolder(self.store, settings or Settings(record=self.folder.parent))
        formatter = NotificationFormatter(self.store, "http://ops.example/")
        self._keeper = SilenceKeeper(self.store, silences, state)
        receivers = receivers_of([NotifyEntry(url) for url in urls or [self.hook.url]])
        self._senders = [Sender(self.store, receiver, formatter, state) for receiver in receivers]

    def find(self, *names, rule="slots-full", severity="warning", **more):
        now = self.store.time
        for name in names:
            found = Finding(name, rule, severity, (), now, "Its slots are full.", "Raise the cap.")
            found = replace(
                found, **{"impact": f"Users of {name} wait 17 s."} | more, category=RULES[rule].category
            )
            rows = {each.rule: each for each in self.store.table(Finding, name)}
            before = rows.get(rule)
            rows[rule] = (
                self._incidents.update(found, before, now) if before else self._incidents.assign(found, now)
            )
            self.store.put_rows(Finding, name, rows.values())
            self.store.put_rows(Service, name, [Service(name, "degraded")])

    def clear(self, *names):
        for name in names:
            for found in self.store.table(Finding, name):
                self._incidents.end(found, self.store.time)
            self.store.put_rows(Finding, name, [])
            self.store.put_rows(Service, name, [Service(name, "ok")])

    def wait(self, seconds):
        """Returns the titles of the messages that came to the webhook meanwhile."""
        before = len(self.hook.got)
        for _ in range(seconds):
            self.store.time += 1
            self._keeper.check()
            for sender in self._senders:
                sender.observe(active_findings(self.store), self.store.time)
                sender.send_due()
        return self.hook.titles[before:]


@pytest.fixture
def watch(tmp_path):
    with Webhook() as hook:
        yield Watch(tmp_path, hook)
