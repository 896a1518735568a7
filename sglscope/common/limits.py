"""Sets the limits on what a server or a user can make us hold, which docs/configuration.md lists."""

MIB = 1 << 20

LOADS_BYTES = 8 * MIB
SERVER_INFO_BYTES = 32 * MIB
METRICS_BYTES = 64 * MIB
EXPORTER_BYTES = 8 * MIB
KV_FRAME_BYTES = 64 * MIB
CONFIG_BYTES = 4 * MIB  # a file_sd file too
KV_MEMORY_BYTES = 256 * MIB  # by default
PROMETHEUS_BYTES = 512 * MIB  # one reply
PROMETHEUS_CACHE_BYTES = 512 * MIB

TARGETS = 4096  # in one process
DISCOVERED = 65_536  # in one file or one router's list, before sharding
SCRAPED_SERVERS = 256  # Read from a Prometheus that scrapes SGLang itself.
DEPARTED = 1024  # With more departed targets, the oldest lose their history early.
RANKS_PER_TARGET = 1024
EXPORTERS_PER_TARGET = 32
KV_TIERS_PER_RANK = 16
HISTOGRAM_BUCKETS = 512
CALLERS_PER_TARGET = 1000
REQUESTS = 100_000  # With more, some are kept one by one and the rest as sums.
SNAPSHOT_SAMPLES, THINNED_SNAPSHOT_SAMPLES = 250_000, 120_000  # Polls times ranks.
SNAPSHOT_MINUTES = 1_000_000  # Minutes times ranks.
SNAPSHOT_REQUESTS = 20_000
OPEN_REQUESTS = 20_000  # Of one target. With more, the oldest count as unfinished.
CLIENTS = 1000  # In those sums.
LARGE_FLEET = 32  # With more servers, each is judged and remembered less often.
FAMILY_TARGETS = 16  # With more targets, a family of /metrics is kept only once it is asked for.
SERIES_PER_FAMILY, SERIES_PER_TARGET, FAMILIES = 2000, 10_000, 1000
SNAPSHOT_FAMILY_VALUES = 4_000_000
STATES = 4096  # Past states of one table of one target.
EVENTS = 20_000
NOTES = SILENCES = 1000
RECEIVERS = 32
TIMELINE_NOTE_CHARS = 500
TEXT_CHARS = 200  # a model name, a release or a User-Agent
