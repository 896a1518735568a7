"""A webhook, a mail server and a real Alertmanager on loopback. Each has a `url`, and lists what it `got`."""

import email
import email.policy
import json
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
from aiosmtpd.controller import Controller

from tests.support.programs import CACHE, program
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_patiently

SECRET = "s3cr3t-t0ken"


class Got(NamedTuple):
    time: float
    title: str
    body: str


class Webhook(ScriptedServer):
    def __init__(self, clock=time.time):
        super().__init__({f"/{SECRET}": self._take})
        self.got, self.status, self.delay_s, self._clock = [], 200, 0, clock
        self.url = f"json://127.0.0.1:{self.port}/{SECRET}"

    @property
    def titles(self):
        return [each.title for each in self.got]

    def read(self, sent):
        return [(sent["title"], sent["message"])]

    def _take(self, peer):
        if self.status == 200:
            self.got += [Got(self._clock(), *each) for each in self.read(json.loads(self.requests[-1].body))]
        peer.pause(self.delay_s)
        reply(status=self.status)(peer)


class _Mailbox:
    def __init__(self, port):
        self.got, self.url = [], f"mailto://127.0.0.1:{port}?from=sglscope@example.com&to=on-call@example.com"
        self.unknown, self.recipients = set(), []

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.unknown:
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.recipients += envelope.rcpt_tos
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.got.append(Got(time.time(), mail["Subject"], mail.get_body(("plain",)).get_content()))
        return "250 OK"


@contextmanager
def mail_server():
    mailbox = _Mailbox(port := _free_port())
    controller = Controller(
        mailbox, hostname="127.0.0.1", port=port, server_hostname="localhost", ready_timeout=60
    )
    controller.start()
    try:
        yield mailbox
    finally:
        controller.stop()


class _BehindAlertmanager(Webhook):
    """What Alertmanager passes on. The title of an alert that it has resolved begins with "Resolved"."""

    def read(self, sent):
        return [
            (
                "Resolved. " * (alert["status"] == "resolved") + alert["annotations"]["summary"],
                alert["annotations"]["description"],
            )
            for alert in sent["alerts"]
        ]

    def firing(self):
        return httpx.get(f"{self.api}/api/v2/alerts", trust_env=False).json()


@contextmanager
def alertmanager():
    address = f"127.0.0.1:{_free_port()}"
    with _BehindAlertmanager() as hook, tempfile.TemporaryDirectory(prefix="sglscope-alerts-") as folder:
        route = {"receiver": "hook", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"}
        receiver = {"name": "hook", "webhook_configs": [{"url": hook.url.replace("json", "http")}]}
        config, log = Path(folder, "config.yml"), Path(folder, "log")
        config.write_text(json.dumps({"route": route, "receivers": [receiver]}))
        options = [f"--config.file={config}", f"--storage.path={folder}", f"--web.listen-address={address}"]
        with log.open("wb") as output:
            path, root = _alertmanager_in(Path(folder))
            command = [path, *options, "--cluster.listen-address="]
            process = subprocess.Popen(command, cwd=root, stdout=output, stderr=output)
        try:
            wait_patiently(lambda: process.poll() is not None or "Listening on" in log.read_text())
            assert process.poll() is None, log.read_text()
            hook.url, hook.api = f"alertmanager://{address}", f"http://{address}"
            yield hook
        finally:
            process.kill()
            process.wait()


def _alertmanager_in(folder):
    """The program, and where to run it. Debian's looks for its templates where an install would put them."""
    found = Path(shutil.which("alertmanager") or program("prometheus-alertmanager"))
    if not found.is_relative_to(CACHE):
        return found, folder
    copy = folder / found.name
    copy.write_bytes(
        found.read_bytes().replace(b"/usr/share/prometheus/alert", b"usr//share/prometheus/alert")
    )
    copy.chmod(0o700)
    return copy, found.parents[2]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
