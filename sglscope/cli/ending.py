"""Keeps a thread that is stuck, in a name look-up or on a dead disk, from holding up the exit."""

import os
import threading


def exit_regardless(seconds: float, status: int = 0) -> None:
    last_resort = threading.Timer(seconds, os._exit, [status])
    last_resort.daemon = True
    last_resort.start()
