"""Joins the logs of the nodes of one server."""

from collections import defaultdict
from collections.abc import Mapping
from math import inf

from sglscope.collectors.logs.whole import FullServerLog
from sglscope.sglang.logs.lifecycle import LoggedError, LoggedStack, Mark, Record, Retraction, Start

_SIGNS_OF_TROUBLE = ("compiling", "soft-watchdog", "dump")


def join_nodes(
    logs: Mapping[str, FullServerLog], servers: dict[str, dict[str, str]]
) -> dict[str, FullServerLog]:
    """Give the writers of later nodes to the server of their first node. Returns each server's own log.

    `servers` has, for each log, the server of each of its writers.
    """
    nodes = defaultdict[object, list[tuple[str, str, Start]]](list)
    for name, log in logs.items():
        for writer in servers[name]:
            starts = [each for each in log.records.get(writer, ()) if isinstance(each, Start)]
            if starts and starts[-1].rendezvous and starts[-1].info.settings.get("nnodes") not in (None, 1):
                nodes[starts[-1].rendezvous].append((name, writer, starts[-1]))
    log_of = {server: logs[name] for name, each in servers.items() for server in each.values()}
    for members in nodes.values():
        firsts = [member for member in members if not member[2].node]
        if len(firsts) != 1:  # Several servers can have the same address, each in a network of its own.
            continue
        ((first_name, first_writer, _),) = firsts
        first, server = logs[first_name], servers[first_name][first_writer]
        for name, writer, _ in (member for member in members if member[2].node):
            first.records[first_writer] += filter(_adds_to_first_node, logs[name].records.pop(writer))
            follower = servers[name][writer]
            servers[name] = {each: server if its == follower else its for each, its in servers[name].items()}
            if follower != server:
                del log_of[follower]
            if logs[name] not in log_of.values():
                first.last_time, logs[name].last_time = max(first.last_time, logs[name].last_time), -inf
    return log_of


def _adds_to_first_node(record: Record) -> bool:
    """The first node logs the same start and the same stages."""
    is_trouble = isinstance(record, Mark) and record.kind in _SIGNS_OF_TROUBLE
    return is_trouble or isinstance(record, LoggedError | LoggedStack | Retraction)
