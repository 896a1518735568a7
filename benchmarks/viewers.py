"""Viewers without a browser, which would take the cores that are being measured."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import httpx
from tornado.websocket import WebSocketClientConnection, websocket_connect


class Viewer:
    """Speaks just enough of Bokeh's protocol to be sent all that a browser is."""

    def __init__(self, socket: WebSocketClientConnection) -> None:
        self._socket = socket
        self._model_id = ""
        self.query: str | None = None  # as the server last reported it

    async def load(self) -> None:
        await self._socket.read_message()  # Bokeh is not ready to listen before it has spoken
        await self._send("PULL-DOC-REQ", {})
        while not self._model_id:
            frame = await self._socket.read_message()
            assert frame is not None, "the server closed the connection"
            if isinstance(frame, str) and (shell := re.search(r'ReactiveESM",\s*"id":\s*"(\w+)"', frame)):
                self._model_id = shell[1]
        await self.tell({"seen": 10**9})

    async def tell(self, message: dict) -> None:
        values = [
            ["model", {"id": self._model_id}],
            ["data", {"type": "map", "entries": list(message.items())}],
        ]
        data = {"type": "event", "name": "data_event", "values": {"type": "map", "entries": values}}
        await self._send(
            "PATCH-DOC", {"events": [{"kind": "MessageSent", "msg_type": "bokeh_event", "msg_data": data}]}
        )

    async def read(self) -> None:
        while (frame := await self._socket.read_message()) is not None:
            if isinstance(frame, str) and (
                query := re.search(r'"attr":\s*"address",\s*"new":\s*"{\\"query\\": \\"(.*?)\\"', frame)
            ):
                self.query = query[1]

    async def _send(self, kind: str, content: dict) -> None:
        for part in ({"msgid": "1", "msgtype": kind}, {}, content):
            await self._socket.write_message(json.dumps(part))


@asynccontextmanager
async def viewing(url: str, query: str = "") -> AsyncIterator[Viewer]:
    async with httpx.AsyncClient(trust_env=False, timeout=120) as client:
        token = re.search(r'"token":\s*"(.*?)"', (await client.get(f"{url}?{query}")).text)[1]
    socket = await websocket_connect(
        url.replace("http", "ws") + "ws", subprotocols=["bokeh", token], max_message_size=1 << 28
    )
    viewer = Viewer(socket)
    await asyncio.wait_for(viewer.load(), 120)
    reading = asyncio.create_task(viewer.read())
    try:
        yield viewer
    finally:
        socket.close()
        reading.cancel()
        with suppress(asyncio.CancelledError):
            await reading
