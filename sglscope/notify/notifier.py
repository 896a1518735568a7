"""Sends each receiver the messages that are due, from a thread of its own, and remembers what it sent."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import inf

from sglscope.model.records import Finding, Silence
from sglscope.notify import silences
from sglscope.notify.alerts import Alert, Alerts, LastSent, UpdateKind
from sglscope.notify.formatting import Notification, NotificationFormatter
from sglscope.notify.receivers import DeliveryError, Receiver
from sglscope.notify.state import SavedSilences, StateFolder
from sglscope.storage.findings import active_findings
from sglscope.storage.memory import Store
from sglscope.watching.collector import Collector

log = logging.getLogger(__name__)

CHECK_EVERY_S = 1.0
_FIRST_RETRY_S, _LONGEST_RETRY_S = 2, 30
_UNANSWERED_RETRY_S = 300
_FINISH_WITHIN_S = 3600  # Recipients who still refuse a message after this long are given up on.
_SAVE_EVERY_S = 60  # While an alert goes on, so that a restart knows roughly when it was last seen.


@dataclass
class _Delivery:
    """The attempts to deliver one message."""

    notification: Notification
    began: float
    reached: set[object] = field(default_factory=set)  # The recipients who have it already.
    error: DeliveryError | None = None
    unanswered: int = 0
    retry_at: float = -inf
    retry_s: float = _FIRST_RETRY_S

    @property
    def may_have_arrived(self) -> bool:
        return self.error is None or bool(self.reached or self.unanswered)


class Sender:
    """Keeps one receiver up to date. `observe` is quick, and `send_due` waits for the service."""

    def __init__(
        self, store: Store, receiver: Receiver, formatter: NotificationFormatter, folder: StateFolder
    ) -> None:
        self._store, self._receiver, self._formatter = store, receiver, formatter
        self._file = folder.alerts(receiver.url)
        self._alerts = Alerts(store, receiver.min_severity, self._file.read())
        self._lock = threading.Lock()  # For the alerts, which both threads use.
        self._unfinished: dict[str, _Delivery] = {}  # By alert, the last message if someone may lack it.
        self._renewed_at: dict[str, float] = {}
        self._saved_at = -inf

    def observe(self, findings: Sequence[Finding], now: float) -> None:
        with self._lock:
            self._alerts.update(findings, now)

    def send_due(self) -> None:
        """Each alert is tried on its own, so a message that is refused holds up no other."""
        now = self._store.now()
        for alert in list(self._alerts.open):
            self._send_update(alert)
        open_ids = {alert.id for alert in self._alerts.open}
        self._renewed_at = {name: time for name, time in self._renewed_at.items() if name in open_ids}
        for name, delivery in list(self._unfinished.items()):
            if not delivery.may_have_arrived:
                # While its alert is open, the present state is sent instead.
                is_finished = name not in open_ids
            else:
                is_finished = self._finish(delivery, now)
            if is_finished:
                del self._unfinished[name]
        self._report_failures()
        if open_ids and now >= self._saved_at + _SAVE_EVERY_S:
            self._save(now)

    def _send_update(self, alert: Alert) -> None:
        now, last = self._store.now(), self._unfinished.get(alert.id)
        failed = last if last and not last.may_have_arrived else None
        if failed and now < failed.retry_at:
            return
        with self._lock:
            if not alert.members:
                return
            kind, targets = self._alerts.due(alert, now), alert.targets
            if kind is None and not self._needs_renewal(alert, now):
                if failed:
                    del self._unfinished[alert.id]
                return
            notification = self._formatter.format(alert, kind or "begun", now, self._alerts.started)
        if kind is None and alert.sent:
            notification = replace(notification, labels=alert.sent.labels)
        delivery = self._unfinished[alert.id] = _Delivery(notification, now)
        delivery.retry_s = failed.retry_s if failed else _FIRST_RETRY_S
        self._attempt(delivery)
        if delivery.may_have_arrived:
            self._renewed_at[alert.id] = now
            if kind:
                self._note_sent(
                    alert, kind, LastSent(now, notification.severity, targets, notification.labels)
                )
                log.info("Sent to notify %s: %s", self._receiver, notification.title)

    def _needs_renewal(self, alert: Alert, now: float) -> bool:
        every_s = self._receiver.renews_every_s
        return bool(every_s and alert.sent and now >= self._renewed_at.get(alert.id, -inf) + every_s)

    def _note_sent(self, alert: Alert, kind: UpdateKind, sent: LastSent) -> None:
        with self._lock:
            if kind == "over":
                # A finding that came back during the delivery opens a new alert at the next look.
                self._alerts.close(alert, sent.time)
            elif alert.sent and kind != "worse":
                # It keeps the worst severity that was sent, so that one that goes up and down is sent once.
                alert.sent = LastSent(sent.time, alert.sent.severity, sent.targets, sent.labels)
            else:
                alert.sent = sent
        self._save(sent.time)

    def _finish(self, delivery: _Delivery, now: float) -> bool:
        """Try again for the recipients who may lack a message. Returns whether that has ended."""
        # A service that gave no answer may well have passed the message on, so it gets one more try only.
        if delivery.error and delivery.unanswered < 2 and now >= delivery.retry_at:
            self._attempt(delivery)
        return delivery.error is None or now >= delivery.began + _FINISH_WITHIN_S

    def _attempt(self, delivery: _Delivery) -> None:
        try:
            self._receiver.send(delivery.notification, delivery.reached)
            delivery.error = None
        except DeliveryError as error:
            is_in_doubt = error.is_unanswered and not self._receiver.merges_repeats
            delivery.error = error
            delivery.unanswered += is_in_doubt
            delivery.retry_at = self._store.now() + (_UNANSWERED_RETRY_S if is_in_doubt else delivery.retry_s)
            delivery.retry_s = min(2 * delivery.retry_s, _LONGEST_RETRY_S)

    def _save(self, now: float) -> None:
        self._saved_at = now
        with self._lock:
            self._file.write(self._alerts.saved())

    def _report_failures(self) -> None:
        problem = None
        if failed := next(iter(self._unfinished.values()), None):
            whom = " for some of its recipients" * bool(failed.reached)
            then = "It may not have arrived." if failed.unanswered else "It is being tried again."
            problem = f"A message to notify {self._receiver} failed{whom}: {failed.error}. {then}"
        if self._store.set_problem(f"notify {self._receiver.number}", problem) and problem:
            log.warning("%s", problem)


class SilenceKeeper:
    """Brings back the silences of the last run, adds those of the config, and saves each change."""

    def __init__(self, store: Store, configured: Sequence[Silence], folder: StateFolder) -> None:
        self._store, self._folder = store, folder
        self._saved = folder.silences.read().silences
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
            self._folder.silences.write(SavedSilences(silences=kept))
            self._saved = kept


def start_notifying(
    collector: Collector, receivers: Sequence[Receiver], formatter: NotificationFormatter
) -> None:
    store, workers, settings = collector.store, collector.workers, collector.settings
    configured = silences.configured(store, settings.silences, formatter.zone)
    folder = StateFolder(store, settings)
    senders = [Sender(store, receiver, formatter, folder) for receiver in receivers]

    def observe() -> None:
        """All receivers see the same findings at the same moments, so they give an incident one identity."""
        now, findings = store.now(), active_findings(store)
        for sender in senders:
            sender.observe(findings, now)

    workers.repeat("silences", CHECK_EVERY_S / 4, SilenceKeeper(store, configured, folder).check)
    workers.repeat("alerts", CHECK_EVERY_S, observe)
    for receiver, sender in zip(receivers, senders, strict=True):
        workers.repeat(f"notifier {receiver.number}", CHECK_EVERY_S / 2, sender.send_due)
