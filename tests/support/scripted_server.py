"""An HTTP server on loopback that does as it is told. tests/support/faults.py has ways to misbehave."""

import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    target: str  # the path with its query
    headers: dict[str, str]
    body: bytes = b""


def reply(body=b"", status=200, headers=None):
    """A behaviour, which is a function of a Peer. `body` can be a function, which is called each time."""

    def behave(peer):
        content = body() if callable(body) else body
        peer.send_head(status, {"Content-Length": len(content), **(headers or {})})
        peer.wfile.write(content)

    return behave


def tunnel_to(server):
    """A proxy's answer to CONNECT."""

    def behave(peer):
        with socket.create_connection(("127.0.0.1", server.port)) as upstream:
            peer.send_head(200, {})
            other_end = {peer.connection: upstream, upstream: peer.connection}
            while data := (source := select.select(other_end, [], [])[0][0]).recv(65536):
                other_end[source].sendall(data)

    return behave


class ScriptedServer:
    """`routes` maps a path to a behaviour, and can be changed at any time. Other paths are a 404."""

    def __init__(self, routes=None, tls=None, port=0):
        self.routes = dict(routes or {})
        self.requests = []
        self._tls = tls
        # Bound and never listening, this keeps the port ours while connections are refused.
        self._placeholder = socket.socket()
        self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        try:
            self._placeholder.bind(("127.0.0.1", port))
        except OSError:
            self._placeholder.close()
            raise
        self.port = self._placeholder.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._listener = None
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._placeholder.close()

    def calls(self, path):
        return sum(request.target.partition("?")[0] == path for request in self.requests)

    def start(self):
        self._listener = _Listener(self)
        if self._tls:
            self._listener.socket = self._tls.wrap_socket(
                self._listener.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=self._listener.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        """End every connection, and refuse new ones until `start`."""
        listener, self._listener = self._listener, None
        if listener:
            listener.stopping.set()
            listener.shutdown()
            listener.server_close()
            for connection in list(listener.connections):
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)


class _Listener(ThreadingHTTPServer):
    allow_reuse_port = True

    def __init__(self, script):
        self.script = script
        self.stopping = threading.Event()
        self.connections = set()
        super().__init__(("127.0.0.1", script.port), Peer)

    def process_request(self, request, client_address):
        self.connections.add(request)
        super().process_request(request, client_address)

    def close_request(self, request):
        self.connections.discard(request)
        super().close_request(request)


class Peer(BaseHTTPRequestHandler):
    """One client's connection, as a behaviour sees it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def send_head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def pause(self, seconds):
        """Returns whether the server is still running."""
        return not self.server.stopping.wait(seconds)

    def handle(self):
        with suppress(OSError):  # clients are meant to give up on us
            if self.rfile.peek(1).startswith((b"G", b"C", b"P")):
                super().handle()
            else:  # a TLS handshake, say, which uvicorn also refuses at once
                self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    def do_GET(self, body=b""):
        script = self.server.script
        script.requests.append(Request(self.path, dict(self.headers), body))
        script.routes.get(self.path.partition("?")[0], reply(b'{"detail":"Not Found"}', 404))(self)

    do_CONNECT = do_GET

    def do_POST(self):
        self.do_GET(self.rfile.read(int(self.headers.get("Content-Length", 0))))

    def log_message(self, *_):
        pass
