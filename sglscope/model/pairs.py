"""Says on which side of a prefill and decode pair a request is counted, since it passes through both."""

from collections.abc import Sequence

from sglscope.model.records import TargetInfo


def answering(targets: Sequence[TargetInfo]) -> list[str]:
    """The servers that count requests, output and latencies. That is decode, unless only prefill is seen."""
    return _without("prefill", "decode", targets)


def prefilling(targets: Sequence[TargetInfo]) -> list[str]:
    """The servers that count prompt tokens."""
    return _without("decode", "prefill", targets)


def _without(role: str, other_role: str, targets: Sequence[TargetInfo]) -> list[str]:
    paired = {info.model for info in targets if info.role == other_role}
    return [
        info.name
        for info in targets
        if not (info.role == role and paired and (info.model is None or paired & {info.model, None}))
    ]
