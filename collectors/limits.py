"""Every bound on what a server or a user can make us hold. docs/configuration.md lists them."""

MIB = 1 << 20

LOADS_BYTES = 8 * MIB
SERVER_INFO_BYTES = 32 * MIB
METRICS_BYTES = 64 * MIB
KV_FRAME_BYTES = 64 * MIB
CONFIG_BYTES = 4 * MIB

TARGETS = 4096
RANKS_PER_TARGET = 1024
KV_TIERS_PER_RANK = 16
HISTOGRAM_BUCKETS = 512
CALLERS_PER_TARGET = 1000
EVENTS = 20_000
TEXT_CHARS = 200  # a model name, a release or a User-Agent
