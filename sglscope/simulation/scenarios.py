"""Declares what to simulate: the size of a fleet, and the scenario that happens to it."""

import math
from dataclasses import dataclass

import msgspec

from sglscope.simulation import incidents
from sglscope.simulation.incidents import Incident, LegacyCaller
from sglscope.simulation.settings import MAX_RUNNING, parse_release
from sglscope.simulation.workload import Workload

INCIDENT_AGE_S = 180.0
INCIDENT_DELAY_S = 5.0
LIGHT_TRAFFIC = 0.4  # requests a second, at which even a burst hardly takes a batch to 40


@dataclass(frozen=True)
class Scenario:
    """The kind of fleet to run, and the incident that happens to it."""

    description: str
    incident: Incident | None = None
    callers: tuple[LegacyCaller, ...] = ()  # these call from the start, and an incident can add more
    disaggregated: bool = False
    speculative: bool = False
    lora: bool = False
    requests_per_s: float = Workload().requests_per_s  # for each rank, until the incident
    graph_batch: int = MAX_RUNNING
    mamba_slots: int | None = None
    affected_has_replay: bool = True
    needs_router: bool = False
    oldest_release: str = "0.5.7"  # it takes the place of an older one, which could not show the incident


SCENARIOS: dict[str, Scenario] = {
    "default": Scenario(
        "One rank is swamped while the others have room, and two old clients call legacy routes.",
        incidents.stick_to_one_rank,
        callers=(incidents.OLD_ROUTER, incidents.OLD_INVENTORY_JOB),
    ),
    "healthy": Scenario("Waves and bursts of traffic, and nothing wrong."),
    "pd": Scenario("Healthy prefill and decode servers.", disaggregated=True),
    "speculative": Scenario(
        "Healthy servers with speculative decoding and LoRA adapters.", speculative=True, lora=True
    ),
    "unreachable": Scenario("One server dies and refuses connections.", incidents.crash),
    "rank-silent": Scenario("One scheduler hangs while its server goes on answering.", incidents.freeze),
    "rank-missing": Scenario("One rank drops out of its server's replies.", incidents.hide),
    "no-progress": Scenario("Every scheduler is alive and has work, but none takes a step.", incidents.stall),
    "kv-exhausted": Scenario(
        "Long prompts fill the KV memory and force retractions.", incidents.switch_all(incidents.LONG_PROMPTS)
    ),
    "slots-full": Scenario(
        "Short prompts take every request slot.", incidents.switch_all(incidents.MANY_SHORT_PROMPTS)
    ),
    "backlog": Scenario(
        "A batch job outruns prefill until requests are refused.", incidents.switch_all(incidents.BATCH_JOB)
    ),
    "imbalance": Scenario(
        "A busy tenant sticks to one rank while the others have room.", incidents.stick_to_one_rank
    ),
    "pd-stuck": Scenario(
        "KV transfers from prefill to decode stop.", incidents.stop_transfers, disaggregated=True
    ),
    "kv-leak": Scenario("One rank loses its requests but keeps their memory.", incidents.leak),
    "cache-cold": Scenario(
        "A date in the system prompt defeats the prefix cache.", incidents.switch_all(incidents.DATED_PROMPTS)
    ),
    "cache-thrash": Scenario(
        "Documents are evicted just before they are needed again.",
        incidents.switch_all(incidents.CYCLING_DOCUMENTS),
    ),
    "kv-events-unreliable": Scenario(
        "One rank loses KV event batches, and its server has no replay socket.",
        incidents.lose_batches,
        affected_has_replay=False,
    ),
    "legacy-caller": Scenario("An old router starts to poll /get_load.", incidents.start_old_router),
    "paused": Scenario("One server is paused for a weight update.", incidents.pause),
    "starting": Scenario("One server restarts and compiles its kernels.", incidents.restart_and_compile),
    "long-step": Scenario(
        "One server gets videos, each a prefill step of over a minute.", incidents.encode_videos
    ),
    "cuda-graphs": Scenario(
        "One server's batches outgrow its CUDA graphs.",
        incidents.outgrow_graphs,
        requests_per_s=LIGHT_TRAFFIC,
        graph_batch=48,
    ),
    "slow-steps": Scenario("The GPUs of one rank are throttled.", incidents.throttle),
    "prefill-starves-decode": Scenario(
        "Prompts with images leave one server little time to decode.", incidents.encode_images
    ),
    "speculation-wasted": Scenario(
        "One server gets traffic that its draft model cannot predict.",
        incidents.reject_drafts,
        speculative=True,
    ),
    "slow-transfer": Scenario(
        "KV transfers fall back from RDMA to TCP.", incidents.slow_links, disaggregated=True
    ),
    "pd-waiting": Scenario(
        "Decode servers wait 15 seconds for each request's KV.", incidents.queue_prefills, disaggregated=True
    ),
    "front-end-busy": Scenario("One server's tokenizer runs out of CPU.", incidents.saturate_tokenizer),
    "mamba-full": Scenario(
        "Short prompts take every state slot of a hybrid model.",
        incidents.switch_all(incidents.MANY_SHORT_PROMPTS),
        requests_per_s=LIGHT_TRAFFIC,
        mamba_slots=40,
    ),
    "adapters-full": Scenario(
        "Requests ask for three times as many LoRA adapters as fit.",
        incidents.switch_all(incidents.MANY_ADAPTERS),
        lora=True,
    ),
    "requests-fail": Scenario("One server answers every other request with 500.", incidents.fail_requests),
    "clients-give-up": Scenario(
        "A proxy cuts one server's answers off after 15 seconds.", incidents.shorten_timeout
    ),
    "unexplained": Scenario(
        "One server's detokenizer lags, which no figure shows.", incidents.delay_detokenizer
    ),
    "router-overloaded": Scenario(
        "A batch job overflows the router's own limit.", incidents.overload_router, needs_router=True
    ),
    "breakers-open": Scenario(
        "The router's circuit breakers open, although all servers run.",
        incidents.open_breakers,
        needs_router=True,
    ),
    "orphaned-work": Scenario(
        "A server's traffic ends, but two requests whose clients left run on.",
        incidents.lose_aborts,
        oldest_release="1.0.1",
    ),
}


class FleetSpec(msgspec.Struct, frozen=True):
    """The size, release and scenario of a fleet to simulate."""

    servers: int = 3
    ranks: int = 4  # in each server
    release: str = "1.0.1"
    scenario: str = "healthy"
    seed: int = 1
    history_s: float = 0.0
    metrics: bool = True
    kv_events: bool = True
    api_key: str | None = None
    incident_at_s: float | None = None  # counted from the start of the history
    router: bool = False

    def __post_init__(self) -> None:
        parse_release(self.release)
        if self.scenario not in SCENARIOS:
            raise ValueError(f"no scenario is named {self.scenario!r}; choose from {', '.join(SCENARIOS)}")
        if self.servers < 1 or self.ranks < 1:
            raise ValueError("a fleet needs at least one server and one rank")
        if not 0 <= self.history_s < math.inf:
            raise ValueError("the length of the history must be zero or more seconds")

    @property
    def has_router(self) -> bool:
        return self.router or SCENARIOS[self.scenario].needs_router

    @property
    def total_ranks(self) -> int:
        return self.servers * self.ranks

    @property
    def is_large(self) -> bool:
        """Whether to simulate in less detail, in order to keep up with the clock."""
        return self.total_ranks > 32

    @property
    def onset_s(self) -> float:
        """When the incident begins, counted from the start of the history."""
        if self.incident_at_s is not None:
            return self.incident_at_s
        if self.history_s == 0:
            return INCIDENT_DELAY_S
        return max(self.history_s - INCIDENT_AGE_S, self.history_s / 4)
