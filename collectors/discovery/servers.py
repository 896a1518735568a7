"""Turns what the user gave into the servers that this process polls, and keeps that list up to date."""

import asyncio
import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from sglscope.collectors.discovery import look_ups
from sglscope.collectors.discovery.look_ups import Discovered, DnsLookUp, FileLookUp, LookUp, RouterLookUp
from sglscope.collectors.failures import PollError
from sglscope.common import limits
from sglscope.common.errors import InputError, SglscopeError
from sglscope.model.deployments import ROUTER_LABEL
from sglscope.model.targets import PollSettings, Target, same_place, with_log_paths_filled
from sglscope.sglang.router import Worker

_PROBES_AT_ONCE = 64
_LONGEST_PROBE_PAUSE_S = 60.0


@dataclass(frozen=True)
class Probe:
    """Asks whether another shard's target is a router, since some of its workers would be ours."""

    target: Target


Job = LookUp | Probe


class Discovery:
    """Keeps the list of servers. Other threads than the polling one may call only `give` and `settled`."""

    def __init__(
        self,
        settings: PollSettings,
        set_problem: Callable[[str, str | None], object],
        on_listing: Callable[[RouterLookUp, Sequence[Worker] | PollError], None],
    ) -> None:
        """`on_listing` gets each list of a router's workers, or the reason why there was none."""
        self.jobs: Mapping[str, Job] = {}  # It is replaced, never changed, since other threads read it.
        self.routers: set[str] = set()  # This and `_servers` hold URLs.
        self._servers: set[str] = set()
        self._listed: set[str] = set()  # It holds the servers of every shard.
        self._settings, self._set_problem, self._on_listing = settings, set_problem, on_listing
        self._given: tuple[Target, ...] = ()
        self._files = {str(path): FileLookUp(path, settings.template) for path in settings.file_sd}
        self._found = {key: file.read() for key, file in self._files.items()}  # A bad file raises here.
        self._tried = set(self._files)
        self._probing = asyncio.Semaphore(_PROBES_AT_ONCE)
        self.changed = True
        if self._files and settings.template:
            _refuse_unshared(replace(settings.template, name=", ".join(self._files)))

    def give(self, targets: tuple[Target, ...]) -> None:
        for target in targets:
            if target.is_dns:
                _refuse_unshared(target)
        self._given, self.changed = targets, True

    def saw_router(self, target: Target) -> None:
        self.routers.add(target.url)
        self.changed = True

    def is_listed(self, url: str) -> bool:
        """Whether this process or another shard polls the URL as a target."""
        return same_place(url) in self._listed

    def settled(self) -> bool:
        return self._tried.issuperset(self.jobs) and not self.changed

    def share(self) -> list[Target]:
        """The servers to poll, according to the latest look-ups. This also updates `jobs`."""
        self.changed = False
        servers, jobs = self._expand()
        self._replace_jobs(jobs)
        self._listed = {same_place(server.url) for server in servers}

        ours = list(filter(self._is_ours, _with_unique_names(servers)))
        too_many = f"Only {limits.TARGETS:,} of {len(ours):,} targets are watched. Split them with --shard."
        self._set_problem("too many targets", too_many if len(ours) > limits.TARGETS else None)
        return list(map(with_log_paths_filled, ours[: limits.TARGETS]))

    def our_routers(self) -> list[Target]:
        """The routers that this process judges. One that lists the workers of another is labelled with it."""
        routers, owners = [], dict[str, str]()
        for url, job in self.jobs.items():
            if isinstance(job, RouterLookUp):
                router = job.router
                firsts = (owners.setdefault(worker.url, router.name) for worker in self._found.get(url, ()))
                if first := min(set(firsts) - {router.name}, default=None):
                    router = replace(router, labels={ROUTER_LABEL: first, **router.labels})
                routers += [router] * self._is_ours(router)
        return routers

    async def run(self, key: str, job: Job) -> None:
        """Run a job until it is cancelled."""
        if isinstance(job, Probe):
            await self._probe(key, job.target)
            await asyncio.Event().wait()
        else:
            while True:
                # A router that has stopped is an outage, so it is asked as often as a server is polled.
                is_urgent = not await self._look_up(key, job) and isinstance(job, RouterLookUp)
                pause_s = self._settings.discovery_interval_s
                await asyncio.sleep(min(pause_s, self._settings.interval_s) if is_urgent else pause_s)

    async def _look_up(self, key: str, look_up: LookUp) -> bool:
        """Returns whether it worked."""
        try:
            found = await look_up.find(self._settings.timeout_s)
        except SglscopeError as error:
            self.note_failure(key, error)
            return False
        self.note_found(key, found)
        return True

    def note_found(self, key: str, found: Discovered) -> None:
        self.changed |= found.targets != self._found.get(key)
        self._found[key], unshared = found.targets, None
        if isinstance(look_up := self.jobs.get(key), RouterLookUp):
            self._on_listing(look_up, found.workers)
            unshared = look_ups.not_inherited(look_up.router, is_router=True)
        notices = (unshared if found.targets else f"{key} lists no servers.", found.skipped)
        self._set_problem(key, " ".join(str(notice) for notice in notices if notice) or None)
        self._tried.add(key)

    def note_failure(self, key: str, error: SglscopeError) -> None:
        kept = " Its last list is kept." if self._found.get(key) else ""
        self._set_problem(key, f"Looking up {key} failed. {error}{kept}")
        if isinstance(look_up := self.jobs.get(key), RouterLookUp) and isinstance(error, PollError):
            self._on_listing(look_up, error)
        self._tried.add(key)

    async def _probe(self, key: str, target: Target) -> None:
        pause = self._settings.discovery_interval_s
        while True:
            try:
                async with self._probing:
                    found_router = await look_ups.is_router(target, self._settings.timeout_s)
            except PollError:  # The shard that polls the target reports the failure.
                self._tried.add(key)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PROBE_PAUSE_S)
            else:
                (self.routers if found_router else self._servers).add(target.url)
                self.changed = True
                return

    def _expand(self) -> tuple[list[Target], dict[str, Job]]:
        """The first mention of a URL wins, so a target that is given keeps its own name and options."""
        jobs: dict[str, Job] = dict(self._files)
        servers, urls = [], set()
        workers = {
            worker.url: worker for router in sorted(self.routers) for worker in self._found.get(router, ())
        }
        queue = deque(chain(self._given, *(self._found[key] for key in self._files)))
        while queue:
            target = queue.popleft()
            url = target.url
            if url in urls:
                continue
            urls.add(url)
            if target.is_dns or url in self.routers:
                jobs[url] = DnsLookUp(target) if target.is_dns else RouterLookUp(target)
                queue += self._found.get(url, ())
                continue
            if url in workers and ROUTER_LABEL not in target.labels:
                target = replace(target, labels={**workers[url].labels, **target.labels})
            servers.append(target)
            if not (url in self._servers or url in workers or target.is_grpc or self._is_ours(target)):
                jobs[f"probe of {url}"] = Probe(target)
        self.routers &= urls  # An address that returns may belong to another server by then.
        self._servers &= urls
        return servers, jobs

    def _replace_jobs(self, jobs: dict[str, Job]) -> None:
        for key in self.jobs.keys() - jobs.keys():
            self._found.pop(key, None)
            self._tried.discard(key)
            self._set_problem(key, None)
        # A job that is unchanged stays the same object, and so keeps running.
        self.jobs = {key: self.jobs[key] if self.jobs.get(key) == job else job for key, job in jobs.items()}

    def _is_ours(self, target: Target) -> bool:
        """The shard depends on the URL alone, so that no target moves when another joins or leaves."""
        if self._settings.shard is None:
            return True
        index, count = self._settings.shard
        return int.from_bytes(hashlib.sha256(target.url.encode()).digest()[:8]) % count == index


def _with_unique_names(targets: Iterable[Target]) -> Iterator[Target]:
    names: set[str] = set()
    for target in targets:
        yield replace(target, name=target.url) if target.name in names else target
        names.add(target.name)


def _refuse_unshared(parent: Target) -> None:
    if refusal := look_ups.not_inherited(parent):
        raise InputError(refusal)
