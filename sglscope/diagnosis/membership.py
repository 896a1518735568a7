"""Records which deployment each server and router belongs to, so that a file keeps what was judged."""

from dataclasses import replace

from sglscope.model.deployments import Deployment, group, source_of
from sglscope.model.messages import message
from sglscope.model.records import METRICS_SOURCE, TargetInfo
from sglscope.storage.memory import Store


class Membership:
    """Keeps a store's deployments up to date. A shard sees too few servers to judge one with no router."""

    def __init__(self, store: Store, is_shard: bool) -> None:
        self._store, self._is_shard = store, is_shard

    def update(self, now: float) -> list[Deployment]:
        subjects = {info.name: info for info in self._store.subjects()}
        current = [each for each in group(list(subjects.values())) if self._is_in_use(each, now)]
        for deployment in current:
            members = (*deployment.servers, *deployment.routers)
            # The deployments that share a router find it under the name that they would have together.
            whole = str(source_of(members[-1])) if deployment.shares_routers else deployment.name
            for info in members:
                name = deployment.name if info.kind == "server" else whole
                if info.deployment != name:
                    self._store.update_target(info.name, deployment=name)
            known = subjects.get(deployment.name)
            if known is None or (known.kind, known.state) == ("deployment", "departed"):
                self._store.put_target(_record(deployment.name, whole))
        kinds = {info.kind: info.name for info in subjects.values() if info.state != "departed"}
        self._store.set_problem("nodes", None if "server" in kinds else _lone_node(kinds.get("node")))
        names = {each.name for each in current}
        for info in subjects.values():
            if info.kind == "deployment" and info.state != "departed" and info.name not in names:
                self._store.update_target(info.name, state="departed", detail=message("departed"))
        return [replace(each, info=self._store.target(each.name)) for each in current]

    def _is_in_use(self, deployment: Deployment, now: float) -> bool:
        """One that has lost all of its servers is an outage at first, and later counts as taken down."""
        if any(info.state != "departed" for info in deployment.routers):
            return True
        if self._is_shard or deployment.present:
            return not self._is_shard
        last = max(deployment.servers, key=lambda info: info.last_reply or 0, default=None)
        if last is None or deployment.routers or last.source == METRICS_SOURCE:
            return False  # The user has stopped watching its router, or Prometheus has stopped scraping it.
        return now - (last.last_reply or 0) < self._store.origin.starting_s


def _lone_node(name: str | None) -> str | None:
    return (
        name and f"{name} is a later node of a server on several nodes. Give the address of its first node."
    )


def _record(name: str, whole: str) -> TargetInfo:
    return TargetInfo(
        name, "", {}, "up", None, metrics_detail=None, kv_detail=None, kind="deployment", deployment=whole
    )
