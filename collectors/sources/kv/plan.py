"""Works out where each rank of a target publishes."""

from dataclasses import dataclass, field

from sglscope.collectors.protocol.server_info import ServerInfo
from sglscope.collectors.targets import Target

_OFF = 'The server publishes no KV events. Start it with --kv-events-config \'{"publisher": "zmq"}\'.'
_NOT_TCP = "The server publishes KV events on a local socket. Name it with --kv-endpoint."
_TURNED_OFF = "KV events are turned off by --no-kv-events."


@dataclass(frozen=True, slots=True)
class Feed:
    """One rank's sockets."""

    events: str
    replay: str | None
    topic: str
    bind: bool
    silence: str  # what to say while nothing is connected


@dataclass(frozen=True, slots=True)
class Plan:
    feeds: dict[int, Feed] = field(default_factory=dict)
    detail: str | None = None  # why there are none
    replay_on_join: bool = True


def plan_feeds(target: Target, info: ServerInfo | None) -> Plan:
    """We connect only to the target's own host or where the user says, whatever the server advertises."""
    if not target.kv_events:
        return Plan(detail=_TURNED_OFF)
    publisher = info.kv_publisher if info else None
    topic = publisher.topic if publisher else ""
    replay_port = publisher.replay_port if publisher else None

    def replay(host: str, rank: int) -> str | None:
        return f"tcp://{host}:{replay_port + rank}" if replay_port else None

    feeds = {}
    if info and publisher and publisher.port:
        for rank in range(info.rank_count):
            bind = target.kv_bind and not publisher.binds
            events = f"tcp://{publisher.host if bind else target.host}:{publisher.port + rank}"
            silence = _silence(events, bind)
            if not publisher.binds and not bind:
                silence = (
                    f"The server connects to tcp://{publisher.host}:{publisher.port + rank} instead of "
                    "listening. Run sglscope on that host with --kv-bind, or give the server the endpoint "
                    f"tcp://*:{publisher.port}."
                )
            feeds[rank] = Feed(events, replay(target.host, rank), topic, bind, silence)
    for rank, given in target.kv_endpoints.items():
        own_host = target.kv_bind or not given.events.startswith("tcp://")
        host = target.host if own_host else given.events.removeprefix("tcp://").rpartition(":")[0]
        silence = _silence(given.events, target.kv_bind)
        feeds[rank] = Feed(given.events, given.replay or replay(host, rank), topic, target.kv_bind, silence)
    if feeds:
        return Plan(feeds, None, target.kv_replay_on_join)
    return Plan(detail="Waiting for /server_info." if info is None else _NOT_TCP if publisher else _OFF)


def _silence(endpoint: str, bind: bool) -> str:
    if bind:
        return f"Listening on {endpoint}; the server has not connected yet."
    return f"No publisher at {endpoint}. Open that port; for a rank on another node, use --kv-endpoint."
