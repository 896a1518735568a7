"""Parses SGLang's release numbers, and tells which launch flags each release has."""

import lzma
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from sglscope.common.errors import InputError
from sglscope.model.records import Setting

Release = tuple[int, ...]  # A post release has a fourth number.

_NUMBER = re.compile(r"\s*v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(?!\d)(?:\.?post(\d{1,4}))?", re.IGNORECASE)
# The oldest release that is known to have the flag, for when /server_info has not been read.
_KNOWN_FROM: dict[str, Release] = {"soft_watchdog_timeout": (0, 5, 7)}
# The settings beside which a flag stops the launch, or is ignored.
_EXCLUDED_BY = {
    "enable_hierarchical_cache": ("disable_radix_cache",),
    "enable_mixed_chunk": ("speculative_algorithm", "disaggregation_mode"),
    "max_queued_requests": ("disaggregation_mode",),
}


def parse_release(text: str | None) -> Release | None:
    """Read "0.5.12", "v1.0" or "0.5.6.post2". Source builds call themselves 0.0.0, which tells nothing."""
    match = _NUMBER.match(text or "")
    if match is None:
        return None
    release = (int(match[1]), int(match[2]), int(match[3] or 0))
    return release if any(release) else None


def exact_release(text: str | None) -> Release | None:
    """As `parse_release`, but with the number of a post release, since those add and remove flags too."""
    match, release = _NUMBER.match(text or ""), parse_release(text)
    return (*release, int(match[4])) if match and release and match[4] else release


def named_release(text: str) -> Release:
    """A release as a user types it. Unlike a server's own version, it may have nothing after the number."""
    if _NUMBER.fullmatch(text.strip()) and (release := exact_release(text)):
        return release
    raise InputError(f"{text!r} is not a release of SGLang. Write one such as 0.5.21.")


def format_release(release: Release) -> str:
    return ".".join(map(str, release[:3])) + "".join(f".post{number}" for number in release[3:])


DATA_FILE = Path(__file__).with_name("releases.json.xz")  # `make releases` writes it.
SECTIONS = msgspec.json.decode(lzma.decompress(DATA_FILE.read_bytes()), type=dict[str, msgspec.Raw])
RELEASES = tuple(filter(None, map(exact_release, msgspec.json.decode(SECTIONS["releases"]))))
NEWEST = RELEASES[-1]
METRIC_NAMES = tuple(msgspec.json.decode(SECTIONS["metrics"], type=dict[str, msgspec.Raw]))  # Of any release.


def known_release(release: Release) -> Release | None:
    """The release itself, or the next if it was never published. None if it is outside those that we know."""
    return next(each for each in RELEASES if each >= release) if RELEASES[0] <= release <= NEWEST else None


def has_flag(name: str, settings: Mapping[str, Setting], version: str | None) -> bool:
    """Whether a server can be launched with this flag. Until its settings are read, its release decides."""
    if any(settings.get(other) not in (None, False, "null") for other in _EXCLUDED_BY.get(name, ())):
        return False
    if name == "kv_cache_dtype" and settings.get("device") not in (None, "cuda"):  # 8-bit needs a GPU.
        return False
    if settings:
        return name in settings
    return (parse_release(version) or (0, 0, 0)) >= _KNOWN_FROM.get(name, (0, 0, 0))


def as_launched(name: str, settings: Mapping[str, Setting]) -> Setting:
    """A setting as the user gave it. Under DP attention, SGLang scales two and reports the result."""
    value = settings.get(name, "")
    if name == "schedule_conservativeness" and isinstance(value, float) and has_dp_attention(settings):
        return round(value / 0.3, 6)
    if name == "chunked_prefill_size" and isinstance(value, int) and value > 0:
        return value * attention_ranks(settings)
    return value


def attention_ranks(settings: Mapping[str, Setting]) -> int:
    """How many ranks step together under DP attention, and share the chunk size and the request slots."""
    sizes = (
        settings.get("attn_dp_size"),
        settings.get("dp_size") if settings.get("enable_dp_attention") else 1,
    )
    return next((size for size in sizes if isinstance(size, int) and size > 1), 1)


def has_dp_attention(settings: Mapping[str, Setting]) -> bool:
    return bool(settings.get("enable_dp_attention")) or settings.get("attn_dp_size") not in (None, 1)


def pool_limit(settings: Mapping[str, Setting]) -> str:
    """The setting that decides the KV pool's size: --max-total-tokens caps what the memory would allow."""
    match [settings.get(name) for name in ("max_total_tokens", "max_total_num_tokens", "page_size")]:
        case [int(cap), int(size), page] if cap - size < (page if isinstance(page, int) else 1):
            return "max_total_tokens"
    return "mem_fraction_static"


def best_balance_method(version: str | None) -> str:
    """Before 0.5.8 the method that counts tokens, `minimum_tokens`, falls back to round robin."""
    release = parse_release(version)
    return "shortest_queue" if release and release < (0, 5, 8) else "total_tokens"


def polls_wait_for_schedulers(version: str | None) -> bool:
    """Whether one hung scheduler may hang the load route too."""
    return (parse_release(version) or (0, 0, 0)) <= (0, 5, 12)


def counts_streams_at_their_end(version: str | None) -> bool:
    """Whether the HTTP counters are known to treat a streamed response as open until its last token."""
    return (parse_release(version) or (0, 0, 0)) >= (1, 0, 0)


def pipeline_stages(settings: Mapping[str, Setting]) -> int:
    size = settings.get("pp_size")
    return size if isinstance(size, int) and size > 0 else 1
