"""The real command on a terminal of a given width."""

import os
import pty
import re
import subprocess
import termios
from contextlib import suppress

from tests.support.processes import COMMAND


def on_terminal(columns, *arguments):
    """What was shown, without colours."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, columns))
    environment = os.environ | {"TERM": "xterm", "COLUMNS": str(columns)}
    with subprocess.Popen(
        [*COMMAND, *arguments], stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a terminal says that the other side has gone
            while chunk := os.read(ours, 65_536):
                shown += chunk
    os.close(ours)
    return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown.decode())
