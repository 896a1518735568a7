"""Draws a report in a process of its own, which ends with its parent."""

import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress

from sglscope.collectors.errors import InputError
from sglscope.dashboard.choice import Choice
from sglscope.dashboard.report import report_html


def report_html_apart(data: bytes, redacted: bool, look: Choice) -> str:
    # Not multiprocessing, which would run the user's script again in the child.
    command = [sys.executable, "-P", "-m", __name__]
    pipe, answer = subprocess.PIPE, b""
    # A session of its own, since Ctrl-C is for the parent.
    with (
        suppress(BrokenPipeError),
        subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as child,
    ):
        assert child.stdin
        assert child.stdout
        pickle.dump((data, redacted, look), child.stdin)
        child.stdin.flush()
        answer = child.stdout.read()
    if child.returncode:
        raise InputError(
            f"The process that draws the snapshot ended with status {child.returncode}. "
            "If memory ran out, choose a shorter time or fewer servers."
        )
    outcome: str | InputError = pickle.loads(answer)
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def _answer_parent() -> None:
    try:
        request = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the parent has ended already
        return
    threading.Thread(target=_end_with_parent, daemon=True).start()
    outcome: str | InputError
    try:
        outcome = report_html(*request)
    except InputError as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)
    sys.stdout.flush()
    os._exit(0)  # freeing every object would only keep the parent waiting


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    _answer_parent()
