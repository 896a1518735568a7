"""Keeps failures, states and events as codes with named values, and puts them into words."""

from contextlib import suppress
from typing import Any

from msgspec import Struct, ValidationError, convert
from msgspec.structs import asdict, replace

# Stored files name these codes and their values, so neither may be renamed.
WORDS = {
    # Why a request failed.
    "refused": "Connection refused: nothing listens on this port. "
    "Start SGLang or wait for it to load, and check its --host and --port.",
    "no-reply": "The port is open, but {route} gave no reply in {seconds:g} s. "
    "The server may be hung or overloaded: check its log, or raise --timeout.",
    "unreadable": "{route} answered with {what}. If that lasts, check that this is SGLang's own HTTP port.",
    "proxy-failed": "The proxy is down, refused us, or is not an HTTP proxy. "
    "Check HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY.",
    "dns-silent": "DNS gave no answer. Check this machine's resolver.",
    "dns-unknown": "DNS does not know this host name. Check its spelling.",
    "tls-certificate": "The TLS certificate was not accepted ({reason}). "
    "Give its authority with --ca-file, and use the name that it was issued for.",
    "tls-handshake": "The TLS handshake failed. If the server has no TLS, use http://.",
    "connect-timeout": "Connecting timed out. Check the host, the network and any firewall.",
    "connect-failed": "Could not connect. Check the address and the network.",
    "bad-address": "This is not a valid address. Check it for a typing error.",
    "bad-options": "{reason}",
    "hung-up": "The connection ended without an HTTP reply. The server may have stopped; "
    "if it speaks TLS, use https://.",
    "key-unprintable": "The key holds a line break or another unprintable character. Copy it again.",
    "key-refused": "HTTP {status}. The key was not accepted. "
    "Give the server's --api-key; its admin key does not work here.",
    "key-needed": "HTTP {status}. The server needs a key. "
    "Set SGLANG_API_KEY, or pass --api-key or --api-key-file.",
    "router-key-needed": "{route} needs the key of the router's control plane. "
    "Set SGLSCOPE_ROUTER_KEY, or pass --router-key or --router-key-file.",
    "router-key-refused": "{route} did not accept the router key. "
    "Give a key of the router's control plane that has the admin role.",
    "behind-proxy": "HTTP {status}: a proxy answered, and the server behind it is down or starting.",
    "redirect": "{route} redirects (HTTP {status}), which is not followed. Give the final URL.",
    "http-error": "{route} answered HTTP {status}. Check the server's log.",
    "grpc-unavailable": "No gRPC connection. Check the address, and the scheme: http:// unless the server "
    "runs in gRPC mode, and grpcs:// with --ca-file if it has TLS.",
    "grpc-key": "gRPC {status}. Give the server's key with --api-key.",
    "grpc-unimplemented": "{route} answered {status}. It needs --grpc-mode and SGLang 0.5.8 or later. "
    "With --grpc-port, give the HTTP port.",
    "grpc-error": "{route} answered {status}. Check the server's log.",
    "not-sglang": "Neither /v1/loads nor /get_load exists here, and /metrics has none of SGLang's series, "
    "so this is not an SGLang server. Check the port and any path prefix.",
    "no-legacy-route": "This release has no /get_load to read instead.",
    "router": "This is a router, which has no /v1/loads. "
    "Give the addresses of its workers, listed at /workers.",
    "workers-not-sglang": "Skipped {count} of the workers of {url} for running {runtimes}, not SGLang.",
    "workers-without-address": "Skipped {count} of the workers of {url} for having no HTTP or gRPC address, "
    "as with ipc://.",
    "loads-500": "/v1/loads keeps answering HTTP 500. The known cause is SGLang before 0.5.16 with "
    "--enable-metrics and a newer FastAPI: install 'fastapi<0.137' there, or upgrade SGLang. "
    "Until then, --legacy-on-error reads /get_load instead.",
    "router-metrics-unseen": "The router's own counts cannot be seen, so requests may be failing there. "
    "Give the address of its metrics with --metrics-url, as in http://router:29000/metrics, "
    "or its log with --log.",
    "router-metrics-failed": "The router's own counts cannot be read at {url}, "
    "so requests may be failing there.",
    "elsewhere": "At {url}:",
    # The state of a target.
    "not-polled": "Waiting for the first reply.",
    "not-scraped": "Not read yet.",
    "no-server-info": "Waiting for /server_info.",
    "loading": "The server answers, but no rank has a KV pool yet. It is probably loading the model.",
    "on-legacy-route": "/v1/loads is not available, so the legacy /get_load is read. "
    "It has no token usage, capacity or heartbeat; SGLang 0.5.16 and later report them all.",
    "metrics-only": "Only /metrics is read. It has no demand in tokens and no settings, "
    "and before SGLang 1.0 no heartbeat and no cap on running requests. /v1/loads has them.",
    "settings-unseen": "Launch settings and KV events are not known from /metrics.",
    "scrape-failed": "Prometheus cannot scrape this server. Its page of targets says why. "
    "Check the process and its address.",
    "no-longer-scraped": "Prometheus has no newer scrape of this server.",
    "impossible-figures": "The reply has a negative or huge number in {fields}. That is shown as unknown.",
    "metrics-off": "The server runs without --enable-metrics.",
    "one-listener": "Only rank {rank} of {ranks} can be seen. Each rank of the Rust front end has its own "
    "port, and this address goes through a proxy or a tunnel. Give its own address, or one for each rank.",
    "listeners-apart": "Only rank {rank} is shown here, because other listeners of this server are targets "
    "too. Give just one of them to see the server whole.",
    "other-nodes": "Other nodes hold {ranks} of this server's ranks. Give one address on each node.",
    "listener-failed": "Rank {rank} cannot be read at {url}.",
    "metrics-on-first-listener": "Only the first listener of the Rust front end has /metrics. "
    "Give its address as this target's metrics_url.",
    "metrics-of-other-target": "The metrics of all this server's ranks are shown under {url}.",
    "follower-node": "This is a later node of a server on several nodes. Its first node speaks for it.",
    "departed": "It is no longer among the targets. Its history is kept until that ages out.",
    "not-recorded": "No longer watched.",
    "not-exported": "No collector exports it any more.",
    "no-collector": "Prometheus gets nothing from the collector of this server, so its state is unknown.",
    # The limits of a verdict on what users get.
    "not-judged": "No verdict was recorded for this time.",
    "mostly-failed": "{failed:,} of its {requests:,} requests failed, but they were too few to judge.",
    "not-watched": "sglscope was not watching at this time.",
    "no-router": "No router is watched, so requests that fail before they reach a server are not seen.",
    "only-router": "Only the router is seen, so slow answers and errors within a stream are not.",
    "loss-unjudged": "A replica is lost, and only a router's counts could show whether users feel that.",
    "no-figures": "There are no fresh figures from this server.",
    "too-early": "It has not been watched for long enough to tell.",
    "queue-unjudged": "Requests are waiting, and it is not yet known for how long.",
    "wait-unknown": "Requests are waiting. To tell for how long takes --enable-metrics or SGLang 0.5.17.",
    "wait-estimated": "The wait is estimated from /v1/loads. "
    "Failures and real latencies can be seen only with --enable-metrics.",
    "failures-unseen": "This server does not count its HTTP responses, so failures cannot be seen.",
    "no-heartbeat": "It reports requests, but none has ended lately, and /metrics cannot show "
    "whether it hangs.",
    # The state of KV events.
    "kv-off": "The server publishes no KV events. "
    'Start it with --kv-events-config \'{{"publisher": "zmq", "bind": true, '
    '"endpoint": "tcp://127.0.0.1:5557", "replay_endpoint": "tcp://127.0.0.1:6557"}}\', '
    "and run sglscope on the same host. The events hold users' token ids, so keep them off the network.",
    "kv-not-tcp": "The server publishes KV events on a local socket. Name it with --kv-endpoint.",
    "kv-turned-off": "KV events are turned off by --no-kv-events.",
    "kv-connects-out": "The server connects to {endpoint} instead of listening. Run sglscope on that host "
    'with --kv-bind, or from SGLang 0.5.22 on add "bind": true to --kv-events-config.',
    "kv-loopback-only": "The server publishes KV events only to its own host, on port {port}. "
    "Run sglscope there and give it the server as localhost, or tunnel the HTTP and KV ports with SSH.",
    "kv-listening": "Listening on {endpoint}; the server has not connected yet.",
    "kv-no-publisher": "No publisher at {endpoint}. "
    "Open that port to this host only; for a rank on another node, use --kv-endpoint.",
    "kv-cannot-listen": "Cannot listen on {endpoint}: {reason}.",
    "kv-cannot-connect": "Cannot connect to {endpoint}: {reason}.",
    "kv-joined-late": "Joined late, so older blocks are not counted. "
    "This is normal; the count fills in over time.",
    "kv-lost": "Batches were lost, so the count may be off until the cache is next cleared.",
    "kv-unreadable": "Some events could not be read, "
    "so the count may be off until the cache is next cleared.",
    "kv-replaying": "Replaying the batches that the server still has.",
    "kv-interrupted": "The stream was interrupted. The next batch will show whether any were missed.",
    "kv-miscounts": "The events of this release do not add up to what its cache holds. From 0.5.7 they do.",
    "kv-sampled": "To stay within the memory budget, one block in {one_in} is tracked "
    "and the figures are scaled up.",
    "kv-hashes-collide": "Up to SGLang 0.5.5 different prefixes can share a hash, "
    "so caches cannot be compared.",
    "kv-not-connected": "No rank's KV events are connected.",
    "kv-alone": "No other rank of this model is connected.",
    "kv-empty": "Nothing is cached yet.",
    "kv-not-exported": "Prometheus holds no eviction ages and no rank × rank map; "
    "a server's peers are its shard's.",
    # Why a log shows no calls. Redaction replaces a value named `path` by an alias.
    "log-missing": "Cannot read {path}: there is no such file. Check the path.",
    "log-directory": "Cannot read {path}: it is a directory. "
    "Name the files in it, or give a glob such as '*.log'.",
    "log-denied": "Cannot read {path}: permission is denied. "
    "Run as a user who may read it, or pipe it in and give - as the log.",
    "log-ended": "Cannot read {path}: it has ended, so new calls go unseen. "
    "Pipe in a command that goes on, such as `kubectl logs -f`.",
    "log-overlong": "Cannot read {path}: a line in it is too long, and was skipped. The rest is read.",
    "log-unreadable": "Cannot read {path}: {reason}.",
    "log-crashed": "Stopped following {path} after {error}, and went on. Calls may be missing.",
    "log-too-many": "{path} matches {files} files, and only the newest {most} are followed. "
    "Narrow the pattern.",
    "log-being-read": "The log is being read.",
    "log-no-access-line": "The log has no access line, so it cannot show who calls. SGLang writes those "
    "lines to standard output, not to standard error, so capture both. It writes none if --log-level-http "
    "(by default, --log-level) is warning or above, none with --enable-http2, and none for paths in "
    "--uvicorn-access-log-exclude-prefixes. The Rust frontend's format is not known. "
    "The log of an nginx in front of the server will also do.",
    "log-stopped": "This log has stopped: its last access line is from {time}. Check that the server still "
    "writes to this file, and that --log-timezone is right.",
    "log-folded": "Some access lines were folded into a count, so callers may be missing. "
    "Under Ray, set RAY_DEDUP_LOGS=0; in syslog or journald, turn off the reduction of repeated lines.",
    "log-filtered": "--uvicorn-access-log-exclude-prefixes keeps the calls of {routes} out of the log.",
    "log-unmatched": "SGLang warns of calls of {routes} that have no access line, "
    "so their caller is unknown. Those lines are filtered out, or went to another file.",
    "log-joined": "Its log is joined with those of other servers, and their legacy calls are all listed "
    "under {server}. Give each server's log by itself to tell them apart.",
    # What a server that is read from its log lacks.
    "from-log": "Read from its log.",
    "log-zone-assumed": "Its times name no zone, and were taken to be in {zone}; --log-timezone "
    "changes that.",
    "log-steps": "It has one point in {seconds:g} s; a shorter range, with --from and --to, has more.",
    "log-garbled": "Lines that were cut or garbled, and so left out: {lines:,}.",
    "log-damaged": "Compressed files that were damaged, and so read only in part: {files}.",
    "log-one-node": "The server has {nodes} nodes, and the ranks of the others log there. "
    "Token counts and rates are scaled to the whole server.",
    "log-batches-folded": "Ray folded {lines:,} batch lines into a count without their figures, so the "
    "totals are too low and some ranks are missing. RAY_DEDUP_LOGS=0 keeps them.",
    "log-backwards": "Its time runs backwards after {time} UTC. The lines were put in order of time, so "
    "if a clock was set back, the two stretches with the same times are added together.",
    "log-several-servers": "The log holds {servers} servers on different ports, whose lines cannot be told "
    "apart. Their figures are mixed, and findings may be wrong: give each server a log of its own.",
    "log-untimed": "No line has a time, so the log is dated by its file.",
    "log-ahead": "It ends in the future: check --log-timezone, and this machine's clock and the server's.",
    "log-future": "Lines dated more than a year ahead were left out.",
    "log-no-start": "The log does not reach back to the server's start.",
    "log-no-metrics": "A log's latencies are estimates. Measured ones come from /metrics: "
    "watch the server, or open a Prometheus that scrapes it.",
    "log-no-kv": "A log has no KV events. To see the cache, watch the server.",
    "judged-from-log": "A log shows queues and errors, but only estimates of latency, and not every "
    "stream that was cut off.",
    "not-ready": "Its ranks stand still and /ready answers 503, as it does in a pause.",
    "log-quiet": "It logs no batch, so it is idle or has stopped.",
    # Events.
    "joined": "Joined",
    "started": "Started",
    "stopped": "Told to stop",
    "ready": "Ready after {after}: {stages}",
    "failure": "{text}",  # Its `kind` is a row of the table of known failures.
    "no-shutdown": "(its log had broken off {seconds:,} s earlier, with no shutdown)",
    "running": "Now runs",
    "settings-changed": "with {changes}",
    "deploy-worse": "Worse after the {what}.",  # Each verdict also has the values `deployed` and `changes`.
    "deploy-better": "Better after the {what}.",
    "deploy-alike": "Alike after the {what}.",
    "deploy-unknown": "Cannot tell whether the {what} made a difference.",
    "deploy-changes": "It changed {changes}.",
    "deploy-no-changes": "No change of release or flags was seen.",
    "deploy-itl-mean-s": "Time per token: {change}.",  # Each figure also has `before` and `after`.
    "deploy-ttft-mean-s": "Time to first token: {change}.",
    "deploy-output-tokens-per-s": "Output tokens at saturation: {change}.",
    "deploy-failed-share": "Failed requests: {change}.",
    "deploy-against-before": "That is against its own time before, under a like load.",
    "deploy-against-peers": "That is against replicas without the change, under a like load.",
    "deploy-little-before": "Too little of its traffic before was seen.",
    "deploy-little-after": "It has had too little traffic since.",
    "deploy-unlike": "The batch sizes or prompt lengths differ too much for a full comparison.",
    "deploy-noisy": "The difference could be chance.",
    "deploy-mixed": "One figure is better, and another is worse.",
    "recovered": "Answers again",
    "restarted": "Restarted",
    "restarted-as": "Restarted as {version}",
    "retracted": "{requests} retracted",
    "cache-cleared": "Cache cleared",
    "silenced": "No message is sent about {rule} until {until}: {reason}",
    "unsilenced": "Messages about {rule} are sent again",
    "still-silenced": "A silence of {rule} has ended, but another still holds back messages: {reason}",
    "not-running": "sglscope was not running.",
    "running-again": "sglscope runs again",
}


class Message(Struct, frozen=True, omit_defaults=True):
    """Something that sglscope has to say. Programs go by its `code` and `values`, and `str` gives words."""

    code: str
    values: dict[str, str | int | float] = {}
    then: "Message | str | None" = None  # A second message that follows this one.

    def __str__(self) -> str:
        return WORDS[self.code].format_map(self.values) + (f" {self.then}" if self.then else "")

    def __hash__(self) -> int:
        return hash((self.code, *self.values.values()))

    def followed_by(self, other: "Text | None") -> "Message":
        return replace(self, then=other)


# A plain string is words that were stored without a code. They can be shown, but tell a program nothing.
Text = Message | str


def message(code: str, **values: str | float) -> Message:
    return Message(code, values)


def code_of(text: Text | None) -> str | None:
    return text.code if isinstance(text, Message) else None


def in_words(record: Struct) -> dict[str, Any]:
    """A record's fields for a file or an export: each message in words, and all of them again in `codes`."""
    fields = asdict(record)
    codes = {name: value for name, value in fields.items() if isinstance(value, Message)}
    return fields | {name: str(value) for name, value in codes.items()} | {"codes": codes or None}


def from_words(fields: dict[str, Any]) -> dict[str, Any]:
    """Undo `in_words`. Where this release does not know a code, the stored words are kept."""
    codes = fields.pop("codes", None)
    for name, coded in codes.items() if isinstance(codes, dict) else ():
        with suppress(ValidationError, LookupError, ValueError):
            str(found := convert(coded, Message))
            fields[name] = found
    return fields
