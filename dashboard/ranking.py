"""Which ranks need a look first."""

from itertools import repeat

import numpy as np

from sglscope.dashboard.scope import Scope


def worst_first(scope: Scope) -> list[int]:
    """Places in `scope.ranks`. The keys are coarse, so that rows seldom swap under the pointer."""
    loads = scope.latest()
    weights = {rank: 2 if severity == "critical" else 1 for rank, severity in scope.severities.items()}
    severity = np.fromiter(map(weights.get, scope.ranks, repeat(0)), np.int8, len(scope.ranks))
    departed = {target.name for target in scope.targets if target.state == "departed"}
    gone = (
        np.array([rank.target in departed for rank in scope.ranks]) if departed else np.zeros_like(severity)
    )
    mute = np.isnan(loads["num_running_reqs"]) | (loads["heartbeat_age_s"] >= scope.history.origin.silent_s)
    queue = np.floor(np.log2(1 + np.nan_to_num(loads["num_waiting_reqs"]).clip(0)))
    usage = np.floor(np.nan_to_num(loads["token_usage"]) * 10)
    order: list[int] = np.lexsort((-usage, -queue, -severity, ~mute, gone)).tolist()
    return order
