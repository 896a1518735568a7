"""How a simulated server was launched: its release, and a 70B model in FP8 on four GPUs per rank."""

import re
from typing import Literal

import msgspec

Release = tuple[int, int, int]
Role = Literal["null", "prefill", "decode"]

OLDEST: Release = (0, 5, 7)
MODEL_NAME = "llama-3.3-70b-instruct"
MODEL_PATH = f"/models/{MODEL_NAME}"
ACCELERATOR = "NVIDIA H100 80GB HBM3"
GPUS_PER_RANK = 4
WEIGHT_GB = 17.2
GRAPH_GB = 1.4

KV_CAPACITY = 327_680
KV_BYTES_PER_TOKEN = 327_680
KV_GB_PER_GPU = KV_CAPACITY * KV_BYTES_PER_TOKEN / GPUS_PER_RANK / 2**30
MAX_RUNNING = 64
MAX_QUEUED = 256
PREFILL_BATCH_TOKENS = 8192
DRAFT_TOKENS = 4
LORA_SLOTS = 8


def parse_release(text: str) -> Release:
    match = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)(\.post\d+)?", text)
    if not match:
        raise ValueError(f"{text!r} is not a release number such as 1.0.1")
    release = (int(match[1]), int(match[2]), int(match[3]))
    if release < OLDEST:
        raise ValueError(f"the oldest release that can be simulated is {'.'.join(map(str, OLDEST))}")
    return release


class Ports(msgspec.Struct, frozen=True):
    """A server's ports. Rank r publishes on `events + r` and replays on `replay + r`."""

    http: int = 30000
    events: int = 5557
    replay: int = 6557


class Settings(msgspec.Struct, frozen=True):
    """The flags that a server was launched with."""

    role: Role
    ranks: int
    page_size: int
    metrics: bool
    kv_events: bool
    replay_batches: int  # zero means that there is no replay socket
    speculative: bool
    lora: bool
    graph_batch: int  # the largest batch that has a CUDA graph
    mamba_slots: int | None  # only a hybrid model has them
    api_key: str | None
