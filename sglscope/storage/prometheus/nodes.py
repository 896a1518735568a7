"""Works out which of the targets of a Prometheus are nodes of one server."""

import re
from collections.abc import Mapping
from typing import NamedTuple

TargetLabels = frozenset[tuple[str, str]]  # The labels that Prometheus gave to all the series of one target.

_SHARED_LABELS = ("job", "namespace", "cluster", "model_name", "engine_type")


class _Node(NamedTuple):
    shared: tuple[str | None, ...]
    pod: str
    lowest_rank: int


class Nodes:
    """Under DP attention each node exports its own ranks, and only the first node has TP rank 0."""

    def __init__(self) -> None:
        self.first_of: dict[TargetLabels, TargetLabels] = {}
        self._nodes: dict[TargetLabels, _Node] = {}
        self._paired: set[TargetLabels] = set()

    def add(self, target: TargetLabels, labels: Mapping[str, str]) -> None:
        """`labels` are those of one rank's series."""
        rank = int(labels["tp_rank"]) if re.fullmatch(r"[0-9]{1,6}", labels.get("tp_rank", "")) else 0
        node = _Node(tuple(map(labels.get, _SHARED_LABELS)), labels.get("pod", ""), rank)
        self._nodes[target] = min(node, self._nodes.get(target, node), key=lambda each: each.lowest_rank)

    def pair(self) -> dict[TargetLabels, TargetLabels]:
        """Finds the first node of each later node that is new. One that fits several stays on its own."""
        found = {}
        for target, node in self._nodes.items():
            if node.lowest_rank and target not in self._paired:
                firsts = [
                    t
                    for t, each in self._nodes.items()
                    if not each.lowest_rank and each.shared == node.shared
                ]
                # A LeaderWorkerSet names a worker pod after its leader, and a StatefulSet numbers from 0.
                stem = node.pod.rpartition("-")[0]
                named = [each for each in firsts if stem and self._nodes[each].pod in (stem, f"{stem}-0")]
                if len(named or firsts) == 1:
                    (found[target],) = named or firsts
        self._paired.update(self._nodes)
        self.first_of |= found
        return found

    def forget(self, target: TargetLabels) -> list[TargetLabels]:
        """Returns its later nodes, which are forgotten with it."""
        later = [node for node, first in self.first_of.items() if first == target]
        for each in (target, *later):
            self._nodes.pop(each, None)
            self.first_of.pop(each, None)
            self._paired.discard(each)
        return later
