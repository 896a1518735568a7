"""Is routing wasting the cache? What duplication between ranks suggests."""

from sglscope.collectors.series.records import KvSharing

_WASTEFUL = 0.2  # below this, the copies are about what a few common system prompts explain


def sharing_advice(sharing: KvSharing) -> str:
    """A sentence or two on the target's peers, or why there is no figure."""
    ratio = sharing.peer_duplicate_ratio
    if ratio is None:
        return sharing.detail or ""
    servers = f" on {sharing.peer_targets} servers" if sharing.peer_targets > 1 else ""
    copies = f"Across {sharing.peer_ranks} ranks{servers}, {ratio:.0%} of the cached tokens are extra copies"
    if ratio < _WASTEFUL:
        return f"{copies}. Cache-aware routing would free little."
    return (
        f"{copies}: requests with the same prefix reach different ranks. Cache-aware routing could free up "
        "to that much, though a prefix that most requests use belongs on every rank."
    )
