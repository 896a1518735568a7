"""Tornado servers inside a test."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets


@contextmanager
def on_a_loop(manager):
    """Holds an asynchronous context manager open, on an event loop in another thread."""
    opened, closing = Future(), Future()

    async def run():
        async with manager as value:
            opened.set_result(value)
            await asyncio.wrap_future(closing)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(asyncio.run, run())
        running.add_done_callback(lambda _: opened.done() or opened.set_exception(running.exception()))
        try:
            yield opened.result()
        finally:
            closing.set_result(None)
        running.result()


@asynccontextmanager
async def listening(app):
    """Gives the port."""
    server, (listener,) = HTTPServer(app), bind_sockets(0, "127.0.0.1")
    server.add_socket(listener)
    yield listener.getsockname()[1]
    server.stop()
    await server.close_all_connections()
