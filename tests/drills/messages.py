"""Has the drills send messages, and scores what each receiver got."""

import tempfile
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from pathlib import Path

from sglscope.config.file import NotifyEntry
from sglscope.config.settings import Settings
from sglscope.notify.formatting import NotificationFormatter
from sglscope.notify.notifier import CHECK_EVERY_S, Sender
from sglscope.notify.receivers import receivers_of
from sglscope.notify.state import StateFolder
from sglscope.storage.findings import active_findings
from tests.support.receivers import Webhook, alertmanager, mail_server
from tests.support.waiting import wait_for

DEADLINE_S = 15
_END_WITHIN_S = 60


def notifier_for(inbox, store, folder):
    """A function that takes in the store's findings, and sends the inbox what is due."""
    state = StateFolder(store, Settings(record=Path(folder)))
    sender = Sender(store, *receivers_of([NotifyEntry(inbox.url)]), NotificationFormatter(store), state)

    def check():
        sender.observe(active_findings(store), store.now())
        sender.send_due()

    return check


class Inboxes(ExitStack):
    """A webhook, a mail server and an Alertmanager, which a live collector tells."""

    def __init__(self, kinds=None):
        super().__init__()
        self._kinds = kinds or {"webhook": Webhook, "mail": mail_server, "Alertmanager": alertmanager}

    def __enter__(self):
        self._folder = self.enter_context(tempfile.TemporaryDirectory())
        self._inboxes = {name: self.enter_context(kind()) for name, kind in self._kinds.items()}
        return self

    def got(self, name):
        return self._inboxes[name].got

    def listen_to(self, collector):
        for name, inbox in self._inboxes.items():
            collector.workers.repeat(name, CHECK_EVERY_S, notifier_for(inbox, collector.store, self._folder))

    @contextmanager
    def told_by(self, collector, recording):
        self.listen_to(collector)
        yield
        with suppress(AssertionError):  # The last incident's end is told a little after the last drill.
            wait_for(lambda: not self.misses(recording, collector.store), _END_WITHIN_S)

    def misses(self, recording, history):
        return [
            f"{name}: {miss}"
            for name, inbox in self._inboxes.items()
            for miss in misses(inbox.got, recording, history)
        ]

    def delays(self, recording, history):
        """From each incident's finding to its message, at every receiver."""
        return [
            each.time - first
            for inbox in self._inboxes.values()
            for _, first, own in _by_drill(inbox.got, recording, history)
            for each in own
        ]


def misses(got, recording, history):
    """An incident is told once and in time, apart from its getting worse, and its end is told too."""
    drills = list(_by_drill(got, recording, history))
    found = [
        f"{span.name} has {len(own)} messages in time"
        for span, _, own in drills
        if len(own) != bool(span.causes)
    ]
    in_time = [each for *_, own in drills for each in own]
    found += [f"stray {each.title}" for each in _beginnings(got) if each not in in_time]
    ends = sum("Over after" in each.title for each in got)
    recovered = sum(bool(span.causes) and span.name != "killed-scheduler" for span in recording.spans)
    return found + [f"{ends} ends for {recovered} recoveries"] * (ends != recovered)


def _beginnings(got):
    return [each for each in got if each.title.startswith(("Warning", "Critical"))]


def _by_drill(got, recording, history):
    """Each drill, the time of its first warning, and the messages that followed that in time."""
    warned = [
        event for event in history.events() if event.kind == "finding" and event.finding.severity != "info"
    ]
    for span in recording.spans:
        first = min((event.time for event in warned if span.start <= event.time < span.end), default=inf)
        yield span, first, [each for each in _beginnings(got) if first <= each.time <= first + DEADLINE_S]
