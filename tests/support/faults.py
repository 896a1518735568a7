"""Ways for a ScriptedServer to answer `/v1/loads` badly. To refuse connections, stop it."""

import gzip
import socket
import struct
import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tests.support.replies import loads_body, rank
from tests.support.scripted_server import reply

MIB = 1 << 20


class Fault(NamedTuple):
    behaviour: Callable
    state: str  # that the target must show
    detail: str  # part of what it must say


def healthy(clock_offset_s=0):
    """Two live ranks, on a host whose clock can be off."""

    def body():
        now = time.time() + clock_offset_s
        return loads_body(rank(0, timestamp=now), rank(1, timestamp=now), sent_at=now)

    return reply(body)


def reset(peer):
    peer.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.rfile.close()
    peer.connection.close()
    peer.close_connection = True


def half_open(peer):
    peer.rfile.read()  # until the client gives up


def dripping(peer):
    peer.send_head(200, {"Content-Length": 1000})
    for _ in range(1000):
        peer.wfile.write(b" ")
        if not peer.pause(0.05):
            return


def endless(peer):
    """Far past every limit on a body."""
    peer.send_head(200, {"Transfer-Encoding": "chunked"})
    chunk = b"%x\r\n%b\r\n" % (MIB, b" " * MIB)
    for _ in range(1024):
        peer.wfile.write(chunk)


def cut_off(peer):
    peer.send_head(200, {"Content-Length": 1000})
    peer.wfile.write(b'{"loads": [')
    peer.close_connection = True


def oversized(peer):
    peer.send_head(200, {"Content-Length": 1 << 40})
    half_open(peer)


def not_http(peer):
    peer.wfile.write(b"\x00\x00\x12\x04 not HTTP\r\n\r\n")
    peer.close_connection = True


@cache
def _bomb():
    return gzip.compress(bytes(64 * MIB), compresslevel=1)


def _bad(body, detail, **more):
    return Fault(reply(body, **more), "bad-reply", detail)


_GZIP = {"Content-Encoding": "gzip"}

FAULTS = {
    "reset": Fault(reset, "unreachable", "without an HTTP reply"),
    "not HTTP": Fault(not_http, "unreachable", "without an HTTP reply"),
    "bad gateway": Fault(reply(status=502), "unreachable", "a proxy answered"),
    "half-open": Fault(half_open, "timeout", "gave no reply"),
    "dripping": Fault(dripping, "timeout", "gave no reply"),
    "endless": Fault(endless, "bad-reply", "over the limit of 8 MiB"),
    "oversized": Fault(oversized, "bad-reply", "over the limit of 8 MiB"),
    "cut off": Fault(cut_off, "bad-reply", "a truncated body"),
    "compression bomb": _bad(_bomb, "over the limit of 8 MiB", headers=_GZIP),
    "gzip cut short": _bad(gzip.compress(loads_body())[:-20], "a truncated body", headers=_GZIP),
    "redirect": _bad(b"", "redirects", status=302, headers={"Location": "/elsewhere"}),
    "empty": _bad(b"", "an empty body"),
    "truncated": _bad(loads_body()[:-30], "truncated JSON"),
    "HTML": _bad(b"<!DOCTYPE html><title>Sign in</title>", "an HTML page"),
    "null": _bad(b"null", "`null`"),
    "wrong types": _bad(loads_body(rank(num_running_reqs="3")), "without a number"),
    "NaN": _bad(loads_body(rank(token_usage=float("nan"))), "malformed JSON"),
    "duplicate ranks": _bad(loads_body(rank(1), rank(1)), "rank 1 twice"),
    "a million ranks": _bad(lambda: b'{"loads": [%b{}]}' % (b"{}," * 1_000_000), "which is the limit"),
    "deep nesting": _bad(b"[" * 100_000, "nested too deeply"),
}

# The reply can be read, so the target is up; these figures are unknown.
IMPLAUSIBLE = reply(loads_body(rank(num_waiting_reqs=-5, num_used_tokens=10**30, token_usage=1e300)))
