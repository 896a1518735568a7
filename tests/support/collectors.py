"""What the tests of discovery ask of a collector."""

from tests.support.waiting import wait_for


def states(collector):
    return {info.url: info.state for info in collector.store.targets()}


def wait_for_states(collector, up=(), departed=()):
    """Until these servers, given by anything with a `url`, are all the targets that there are."""
    wanted = {server.url: "up" for server in up} | {server.url: "departed" for server in departed}
    wait_for(lambda: states(collector) == wanted)


def problem(collector):
    return wait_for(lambda: " ".join(collector.store.origin.problems))
