"""Works out a server's load per rank as SGLang's data-parallel balancer sees it."""

from collections.abc import Sequence
from math import isnan

from msgspec import Struct

from sglscope.model.catalog import LOADS
from sglscope.model.records import TargetInfo
from sglscope.storage.history import History


class RankBudget(Struct, frozen=True):
    """The requests and tokens that the balancer counts against one rank."""

    dp_rank: int
    requests: int  # running + waiting
    total_tokens: int | None
    used_tokens: int | None


class Balance(Struct, frozen=True):
    """How evenly a server's ranks are loaded. A skew is the largest load over the mean, so 1 is even."""

    ranks: tuple[RankBudget, ...]
    method: str | None  # the server's --load-balance-method
    request_skew: float | None
    token_skew: float | None
    next_by_requests: int
    next_by_tokens: int | None
    next_by_used_tokens: int | None
    used_tokens_mislead: bool  # they point to a rank that has more demand than another


def balance(history: History, info: TargetInfo, at: float | None = None) -> Balance | None:
    """None if no rank reports. A silent rank counts with its last figures, as the balancer can pick it."""
    sample = history.latest(info.name, LOADS, at)
    if sample is None:
        return None
    requests = sample["num_running_reqs"] + sample["num_waiting_reqs"]
    columns = (row.tolist() for row in (requests, sample["num_total_tokens"], sample["num_used_tokens"]))
    ranks = tuple(
        RankBudget(rank, int(count), _whole(total), _whole(used))
        for rank, count, total, used in zip(sample.keys, *columns, strict=True)
        if not isnan(count)
    )
    if not ranks:
        return None

    by_tokens = by_used = None
    if all(rank.total_tokens is not None for rank in ranks):
        by_tokens = min(ranks, key=lambda rank: (rank.total_tokens, rank.requests))
    if all(rank.used_tokens is not None for rank in ranks):
        by_used = min(ranks, key=lambda rank: (rank.used_tokens, rank.requests))
    method = info.settings.get("load_balance_method")
    return Balance(
        ranks=ranks,
        method=method if isinstance(method, str) else None,
        request_skew=_skew([rank.requests for rank in ranks]),
        token_skew=_skew([rank.total_tokens or 0 for rank in ranks]) if by_tokens else None,
        next_by_requests=min(ranks, key=lambda rank: rank.requests).dp_rank,
        next_by_tokens=by_tokens.dp_rank if by_tokens else None,
        next_by_used_tokens=by_used.dp_rank if by_used else None,
        used_tokens_mislead=bool(by_tokens and by_used and by_used.total_tokens != by_tokens.total_tokens),
    )


def _whole(value: float) -> int | None:
    return None if isnan(value) else int(value)


def _skew(budgets: Sequence[int]) -> float:
    total = sum(budgets)
    return max(budgets) * len(budgets) / total if total > 0 else 1.0
