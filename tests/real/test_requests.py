"""A load test under `sglscope snapshot`, on real SGLang with its most verbose logging."""

import json
import sys

import pytest

import sglscope
from tests.drills.tuning import HEADER, MARKER
from tests.real.servers import launched, wait_until
from tests.support.processes import run

pytestmark = pytest.mark.real

LOAD_TEST = """
import asyncio, dataclasses, json, random, sys
from tests.drills.client import Client, steady
from tests.drills.tuning import PROMPT

async def main(port):
    async with Client([port]) as client:
        assert await client.command(port, "/slow_down", "admin", forward_sleep_time=0.02) == 200
        await client.command(port, "/generate", "", text=PROMPT, sampling_params={"max_new_tokens": 2})
        await client.offer(steady(2, sender=lambda _: "chat"), 15, rng := random.Random(1))
        await client.offer(steady(18, sender=lambda rng: "batch" if rng.random() < 0.85 else "chat"), 20, rng)
        await client.drain(120)
    print(json.dumps(list(map(dataclasses.asdict, client.requests))))

asyncio.run(main(int(sys.argv[1])))
"""


def test_a_followed_log_agrees_with_the_clients_and_names_the_one_that_floods(tmp_path):
    flags = ("--dp-size", "1", "--log-requests", "--log-requests-level", "3", "--log-level", "debug")
    with launched("1.0.1", "--admin-api-key", "admin", *flags, env=HEADER) as server:
        wait_until(server, server.is_ready)
        path, command = tmp_path / "run.html", (sys.executable, "-c", LOAD_TEST, server.port)
        done = run("snapshot", server.url, "--log", server.log_path, "-o", path, "--", *command)
        assert MARKER in server.log_path.read_text(errors="replace")
    assert done.returncode == 0, done.stderr
    fleet = sglscope.read(path)
    rows, sent = fleet.requests().set_index("id"), json.loads(done.stdout)
    for each in sent:
        row = rows.loc[each["id"]]
        assert (row.client, row.prompt_tokens, row.output_tokens) == (
            each["sender"],
            each["prompt_tokens"],
            each["tokens"],
        )
    # A busy machine can hold the client up, so a few may miss.
    is_close = [
        rows.e2e_s[each["id"]] == pytest.approx(each["last_token"] - each["sent"], rel=0.05, abs=0.05)
        for each in sent
    ]
    assert sum(is_close) >= 0.95 * len(sent) > 100
    assert fleet.findings().message.str.contains("The client batch sends").any()
    assert MARKER not in path.read_text() + rows.to_csv() + fleet.events().to_csv() + done.stderr
