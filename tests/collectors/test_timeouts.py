import asyncio
import gc

from sglscope.collectors.failures import PollError
from sglscope.collectors.http import Connection
from sglscope.model.targets import Target
from tests.support.scripted_server import ScriptedServer, reply


def test_a_target_answers_again_whenever_its_timeouts_struck():
    struck = []

    async def time_out_after(turns, connection):
        """The loop's clock jumps, as it does for a process that was starved."""
        loop = asyncio.get_running_loop()
        request = asyncio.create_task(connection.get("/", timeout_s=60, max_bytes=10))
        for _ in range(turns):
            await asyncio.sleep(0)
        loop.time = lambda clock=loop.time: clock() + 100
        try:
            await request
        except PollError:
            struck.append(turns)

    async def try_every_moment(url):
        for turns in range(1, 25):
            connection = Connection(Target("a", url))
            for _ in range(6):
                await time_out_after(turns, connection)
            assert await connection.get("/", timeout_s=10, max_bytes=10) == b"ok"
            await connection.close()

    with ScriptedServer({"/": reply(b"ok")}) as server:
        asyncio.run(try_every_moment(server.url))
    assert len(set(struck)) > 1
    gc.collect()
