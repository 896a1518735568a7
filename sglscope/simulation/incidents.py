"""What can happen to a simulated fleet: other traffic, or a fault of a server or a rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from sglscope.simulation.linked_ranks import DecodeRank, LinkedRank
from sglscope.simulation.workload import SYSTEM_PROMPTS, Request, Segment, Workload

if TYPE_CHECKING:
    from sglscope.simulation.fleet import Fleet

Incident = Callable[["Fleet"], None]

# Long outputs outgrow the room that was kept for them, which is what forces retractions.
LONG_PROMPTS = Workload(
    requests_per_s=1.5, own_tokens=(4500, 8500), output_tokens=(2000, 9000), queue_limit=(8, 24)
)
MANY_SHORT_PROMPTS = Workload(requests_per_s=5.0, own_tokens=(300, 900), queue_limit=(10, 30))
BATCH_JOB = Workload(requests_per_s=5.0, output_tokens=(20, 100))
STICKY_TENANT = Workload(
    requests_per_s=12.0, own_tokens=(2000, 5000), output_tokens=(40, 180), queue_limit=(14, 40)
)
DATED_PROMPTS = Workload(prefixes=((Segment(1 << 24, 512),),), own_tokens=(2500, 6000))
# Cycling through slightly more documents than the cache holds is the worst case for LRU eviction.
CYCLING_DOCUMENTS = Workload(
    requests_per_s=0.75,
    prefixes=tuple(
        (prompt, Segment((1 << 28) + (number << 16), 4096, prompt.end))
        for number, (prompt,) in enumerate(SYSTEM_PROMPTS * 9)
    ),
    prefixes_take_turns=True,
    own_tokens=(200, 600),
    output_tokens=(100, 500),
)
MANY_ADAPTERS = Workload(
    requests_per_s=4.0,
    prefixes=SYSTEM_PROMPTS + tuple((Segment((1 << 25) + (number << 16), 4096),) for number in range(16)),
    own_tokens=(300, 900),
    output_tokens=(200, 800),
    queue_limit=(10, 20),
)
IMAGE_CAPTIONS = Workload(requests_per_s=5.0, output_tokens=(20, 60), queue_limit=(1, 1))
NO_TRAFFIC = Workload(requests_per_s=0)
VIDEO_STEP_S = 70.0


class LegacyCaller(NamedTuple):
    """A client that calls a legacy route at a fixed interval."""

    address: str
    route: str
    every_s: float
    server_index: int


OLD_ROUTER = LegacyCaller("10.0.3.17", "/get_load", every_s=30, server_index=0)
OLD_INVENTORY_JOB = LegacyCaller("10.0.8.4", "/get_server_info", every_s=60, server_index=-1)


def switch_all(workload: Workload) -> Incident:
    def switch(fleet: Fleet) -> None:
        for server in fleet.servers:
            server.switch(workload)

    return switch


def crash(fleet: Fleet) -> None:
    fleet.affected.stop()


def freeze(fleet: Fleet) -> None:
    fleet.affected_rank.freeze()


def hide(fleet: Fleet) -> None:
    fleet.affected_rank.reported = False


def stall(fleet: Fleet) -> None:
    for server in fleet.servers:
        server.switch(replace(server.workload, queue_limit=(16, 16)))
        for rank in server.ranks:
            rank.stalled = True


def stick_to_one_rank(fleet: Fleet) -> None:
    fleet.affected_rank.arrivals.switch(STICKY_TENANT, fleet.now)


def stop_transfers(fleet: Fleet) -> None:
    for server in fleet.servers:
        server.switch(replace(server.workload, queue_limit=(9, 9)))
        for rank in server.ranks:
            if isinstance(rank, LinkedRank):
                rank.link_is_up = False


def leak(fleet: Fleet) -> None:
    rank = fleet.affected_rank
    leaked = rank.pool.used_tokens
    rank.arrivals.switch(NO_TRAFFIC, fleet.now)
    rank.drain()
    rank.pool.grow(leaked, fleet.now)


def lose_batches(fleet: Fleet) -> None:
    if fleet.affected.kv_streams:
        fleet.affected.kv_streams[fleet.affected_rank_number].drop_one_in = 8


def start_old_router(fleet: Fleet) -> None:
    fleet.add_caller(OLD_ROUTER)


def pause(fleet: Fleet) -> None:
    fleet.affected.pause()


def restart_and_compile(fleet: Fleet) -> None:
    fleet.affected.boot(fleet.affected.version, fleet.now)
    for rank in fleet.affected.ranks:
        rank.freeze()


def encode_videos(fleet: Fleet) -> None:
    server = fleet.affected

    def begin_step() -> None:
        # A rank reports nothing until its step has ended, and then catches up with the clock.
        for rank in server.ranks:
            rank.submit(Request(fleet.now, SYSTEM_PROMPTS[0], own_tokens=3000, output_tokens=100))
            rank.freeze()
        fleet.schedule(fleet.now + VIDEO_STEP_S + 1, end_step)

    def end_step() -> None:
        for rank in server.ranks:
            rank.frozen = False
        fleet.schedule(fleet.now + 4, begin_step)

    server.switch(NO_TRAFFIC)
    for rank in server.ranks:
        rank.drain()
        rank.encoder_s = VIDEO_STEP_S
    begin_step()


def outgrow_graphs(fleet: Fleet) -> None:
    fleet.affected.switch(replace(MANY_SHORT_PROMPTS, queue_limit=(2, 2)))


def throttle(fleet: Fleet) -> None:
    fleet.affected.switch(replace(fleet.affected.workload, queue_limit=(8, 8)))
    fleet.affected_rank.step_slowdown = 5.0


def encode_images(fleet: Fleet) -> None:
    fleet.affected.switch(IMAGE_CAPTIONS)
    for rank in fleet.affected.ranks:
        rank.encoder_s = 0.8


def reject_drafts(fleet: Fleet) -> None:
    # With less traffic the slower requests still fit, so that nothing else goes wrong.
    fleet.affected.switch(Workload(requests_per_s=0.35))
    for rank in fleet.affected.ranks:
        rank.drafts_fit = False


def slow_links(fleet: Fleet) -> None:
    for server in fleet.servers:
        for rank in server.ranks:
            if isinstance(rank, LinkedRank):
                rank.link_gb_per_s = 0.8


def fail_requests(fleet: Fleet) -> None:
    fleet.affected.frontend.fail_one_in = 2


def shorten_timeout(fleet: Fleet) -> None:
    for rank in fleet.affected.ranks:
        rank.client_timeout_s = 15.0


def delay_detokenizer(fleet: Fleet) -> None:
    fleet.affected.frontend.lag_s = 5.0


def saturate_tokenizer(fleet: Fleet) -> None:
    delay_detokenizer(fleet)
    fleet.affected.frontend.cores = 1.0


def queue_prefills(fleet: Fleet) -> None:
    for server in fleet.servers:
        for rank in server.ranks:
            if isinstance(rank, DecodeRank):
                rank.prefill_queue_s = 15.0


def lose_aborts(fleet: Fleet) -> None:
    fleet.affected.switch(NO_TRAFFIC)
    fleet.affected_rank.orphan(2, output_tokens=115_000)


def overload_router(fleet: Fleet) -> None:
    fleet.router.queued = 100
    fleet.router.refusals[429, "admission_queue_full"] = 1.5 * fleet.spec.total_ranks


def open_breakers(fleet: Fleet) -> None:
    fleet.router.refusals[503, "no_available_workers"] = fleet.spec.total_ranks
    for server in fleet.servers:
        fleet.router.open_breakers.add(server.name)
        server.switch(NO_TRAFFIC)
