"""Groups servers into deployments. A deployment is the servers that serve the same users."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from sglscope.model.records import TargetInfo

# These labels name a server's deployment, the most binding first. Discovery sets the last two.
DEPLOYMENT_LABEL, DNS_LABEL, ROUTER_LABEL = _NAMING_LABELS = ("deployment", "dns", "router")

_UNNAMED_PAIR = "prefill-decode"


@dataclass(frozen=True)
class Deployment:
    """Some servers, with the routers in front of them. Those that have departed are among them."""

    name: str
    servers: tuple[TargetInfo, ...]
    routers: tuple[TargetInfo, ...] = ()
    shares_routers: bool = False  # Whether its routers serve other models too.
    info: TargetInfo | None = None  # What its verdict and findings are recorded under, if it has any.

    @property
    def server_names(self) -> list[str]:
        return [info.name for info in self.servers]

    @property
    def measured(self) -> list[str]:
        """The targets of its Measurement. A router does not count its responses by model."""
        return [*(info.name for info in self.routers if not self.shares_routers), *self.server_names]

    @property
    def subjects(self) -> list[str]:
        """All the names under which something about it is recorded."""
        return list(dict.fromkeys([self.name, *(info.name for info in (*self.routers, *self.servers))]))

    @property
    def present(self) -> list[TargetInfo]:
        return [info for info in self.servers if info.state != "departed"]

    @property
    def is_judged(self) -> bool:
        """Whether it has a verdict of its own. A lone server has none."""
        return self.info is not None and self.info.state != "departed"


def deployments_of(subjects: Sequence[TargetInfo]) -> list[Deployment]:
    """The deployments as they were recorded. A server that is in none is a deployment of one."""
    if not any(info.deployment for info in subjects):  # An older file names none.
        grouped = group(subjects)
        names = {name for each in grouped for name in each.server_names}
        return grouped + _alone(info for info in subjects if info.name not in names)
    servers, routers = (defaultdict[str, list[TargetInfo]](list) for _ in range(2))
    for info in subjects:
        if info.deployment and info.kind in ("server", "router"):
            (servers if info.kind == "server" else routers)[info.deployment].append(info)
    recorded = [
        Deployment(
            info.name,
            tuple(servers.pop(info.name, ())),
            tuple(routers.get(info.deployment, ())),
            shares_routers=info.deployment != info.name,
            info=info,
        )
        for info in subjects
        if info.deployment and (info.kind == "deployment" or _stands_for_deployment(info, subjects))
    ]
    # A snapshot may hold a server without its deployment.
    return recorded + _alone(info for info in subjects if not info.deployment or info.deployment in servers)


def covered(deployments: Sequence[Deployment], servers: Collection[str]) -> list[Deployment]:
    """The deployments with a verdict of their own, all of whose present servers are among these."""
    names = set(servers)
    is_all = all(names.issuperset(info.name for info in each.present) for each in deployments)
    return [
        each
        for each in deployments
        if each.is_judged
        and (is_all or (names & {*each.server_names} and names >= {info.name for info in each.present}))
    ]


def _stands_for_deployment(info: TargetInfo, subjects: Sequence[TargetInfo]) -> bool:
    """A deployment that has its router's name shares that router's record, unless it is split by model."""
    return (info.kind, info.deployment) == ("router", info.name) and not any(
        (each.kind, each.deployment) == ("deployment", info.name) and each.state != "departed"
        for each in subjects
    )


def _alone(subjects: Iterable[TargetInfo]) -> list[Deployment]:
    return [Deployment(info.name, (info,)) for info in subjects if info.kind == "server"]


def group(subjects: Sequence[TargetInfo]) -> list[Deployment]:
    """Works out the deployments that have a router or more than one server."""
    members: dict[str, list[TargetInfo]] = defaultdict(list)
    for info in subjects:
        if info.kind in ("server", "router") and (source := source_of(info)):
            members[source].append(info)
    taken = {info.name for info in subjects if info.kind in ("server", "node")}
    members = {f"{name} (all)" if name in taken else name: infos for name, infos in members.items()}
    deployments = [each for name, infos in members.items() for each in _by_model(name, infos)]
    return [each for each in deployments if each.routers or (len(each.servers) > 1 and _is_whole(each))]


def source_of(info: TargetInfo) -> str | None:
    """What makes a server or a router a member of a deployment. It is the deployment's name, too."""
    for label in _NAMING_LABELS:
        if name := info.labels.get(label):
            return name
    if info.kind == "router":
        return info.name
    return info.found_by or (_UNNAMED_PAIR if info.role else None)


def _is_whole(deployment: Deployment) -> bool:
    """Servers that have only their role in common are a deployment only if both sides are among them."""
    return (
        not deployment.name.startswith(_UNNAMED_PAIR) or len({info.role for info in deployment.servers}) > 1
    )


def _by_model(name: str, members: list[TargetInfo]) -> list[Deployment]:
    servers = [info for info in members if info.kind == "server"]
    routers = tuple(info for info in members if info.kind == "router")
    models = Counter(info.model for info in servers if info.model and info.state != "departed")
    if len(models) < 2 or any(DEPLOYMENT_LABEL in info.labels for info in members):
        return [Deployment(name, tuple(servers), routers)]
    # A server that has yet to answer is most likely one of the largest group.
    by_model, ((commonest, _),) = defaultdict(list), models.most_common(1)
    for info in servers:
        by_model[info.model or commonest].append(info)
    return [Deployment(f"{name}/{model}", tuple(by_model[model]), routers, True) for model in models]
