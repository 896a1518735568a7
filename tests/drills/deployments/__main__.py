"""`python -m tests.drills.deployments [SESSION...]` stages the drills, and prints their score."""

import asyncio
import socket
import subprocess
import sys

from tests.drills.deployments import stage
from tests.drills.deployments.plan import SESSIONS
from tests.drills.deployments.recording import Recording
from tests.drills.deployments.score import scores
from tests.drills.messages import Inboxes
from tests.drills.options import read_options
from tests.real.servers import SCRIPTS
from tests.support.receivers import Webhook


def in_own_network():
    """Mooncake listens on all interfaces without authentication, so only loopback may exist."""
    subprocess.run([SCRIPTS / "install.sh", "1.0.1"], check=True)
    subprocess.run([SCRIPTS / "install-extras.sh"], check=True)
    again = [sys.executable, "-m", __package__, *sys.argv[1:]]
    return subprocess.call(["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *again])


def run(session, options):
    path = options.out / f"{session.name}.json.xz"
    if options.again:
        return scores(session, recording := Recording.load(path), recording.play())
    with Inboxes({"webhook": Webhook}) as inboxes:
        recording, store = asyncio.run(stage.run(session, options.seed, inboxes))
    recording.save(path)
    return scores(session, recording, store, inboxes.got("webhook"))


def main():
    names = [session.name for session in SESSIONS]
    options = read_options(__doc__, names)
    if not options.again and [name for _, name in socket.if_nameindex()] != ["lo"]:
        return in_own_network()
    print("| Drill | Findings | Critical after | Requests | Failures | Misses |\n" + "| --- " * 6 + "|")
    missed = []
    for session in (each for each in SESSIONS if each.name in (options.sessions or names)):
        for score in run(session, options):
            missed += (misses := score.misses + score.miscounts)
            found = ", ".join(f"`{each.rule}` ({each.severity})" for each in score.findings)
            delay = "" if score.delay_s is None else f"{score.delay_s:.0f} s"
            counts = (f"{ours} for {theirs}" for ours, theirs in score.counts.values())
            print(
                f"| {' | '.join([score.drill.name, found, delay, *counts, '; '.join(misses)])} |", flush=True
            )
    return 1 if missed else 0


sys.exit(main())
