import pytest

from sglscope.sources.prometheus import open_prometheus
from sglscope.storage.prometheus.nodes import Nodes
from tests.support.prometheus import prometheus
from tests.support.scraped import open_metrics


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ({"x": 0, "y": 8}, {"y": "x"}),
        ({"llm-0": 0, "llm-0-1": 8, "llm-1": 0, "llm-1-1": 8}, {"llm-0-1": "llm-0", "llm-1-1": "llm-1"}),
        ({"a-0": 0, "a-1": 8, "b-0": 0, "b-1": 8}, {"a-1": "a-0", "b-1": "b-0"}),
        ({"x": 0, "y": 0, "z": 8}, {}),
    ],
)
def test_a_later_node_goes_to_its_first_node_unless_that_is_in_doubt(pods, expected):
    nodes = Nodes()
    for pod, first_rank in pods.items():
        for rank in (first_rank + 4, first_rank):
            nodes.add(pod, {"job": "sglang", "pod": pod, "tp_rank": str(rank)})
    assert nodes.pair() == expected


@pytest.mark.outside
def test_the_ranks_of_two_nodes_are_one_server():
    times = range(1_767_225_600, 1_767_225_700, 10)
    series = []
    for rank in range(4):
        node = {"job": "sglang", "instance": f"node-{rank // 2}:30000"}
        series += [(node | {"__name__": "up"}, [(at, 1) for at in times])] * (rank % 2)
        labels = node | {"__name__": "sglang:num_running_reqs", "dp_rank": str(rank), "tp_rank": str(rank)}
        series.append((labels, [(at, rank) for at in times]))
    with (
        prometheus(past=open_metrics(*series)) as url,
        open_prometheus(url, start=times[0], end=times[-1]) as history,
    ):
        assert [info.name for info in history.targets()] == ["node-0:30000"]
        assert history.series("node-0:30000", ["num_running_reqs"]).values[0, -1].tolist() == [0, 1, 2, 3]
