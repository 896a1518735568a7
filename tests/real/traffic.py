"""Bounded, seeded requests to a server on loopback: `python -m tests.real.traffic PORT`."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

EOS = 257  # see scripts/make_model.py
SHARED_PREFIXES = 3


def client(port, source="127.0.0.1", timeout=5.0):
    """`source` is the loopback address that the server sees."""
    transport = httpx.HTTPTransport(local_address=source)
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=timeout)


def call(port, path, source="127.0.0.1"):
    with client(port, source) as server:
        return server.get(path)


def burst(port, seed=1, requests=80, concurrency=32, seconds=20.0):
    """Send at most `requests` requests, none later than `seconds` in, and return each reply's `meta_info`.

    Three in four prompts share one of a few prefixes; the rest are long and unique.
    Against the small pool of scripts/serve.sh this queues, evicts and retracts.
    """
    bodies = _bodies(random.Random(seed), requests)
    deadline = time.monotonic() + seconds

    def send(body):
        if time.monotonic() > deadline:
            return None
        return server.post("/generate", json=body).raise_for_status().json()["meta_info"]

    with client(port, timeout=180) as server, ThreadPoolExecutor(concurrency) as pool:
        return [meta_info for meta_info in pool.map(send, bodies) if meta_info]


def _bodies(rng, count):
    def tokens(fewest, most):
        return [rng.randrange(256) for _ in range(rng.randint(fewest, most))]

    prefixes = [tokens(250, 500) for _ in range(SHARED_PREFIXES)]
    for _ in range(count):
        prompt = rng.choice(prefixes) + tokens(20, 150) if rng.random() < 0.75 else tokens(700, 1400)
        # Not ignore_eos: 1.0.1 reserves the whole output for such requests and never retracts.
        sampling = {"max_new_tokens": rng.randint(60, 320), "logit_bias": {str(EOS): -100}}
        yield {"input_ids": prompt, "sampling_params": sampling}


if __name__ == "__main__":
    print(len(burst(int(sys.argv[1]))), "requests answered")
