import pytest

from sglscope.insights.balance import RankBudget, balance
from tests.diagnosis.scripts import REFUSED, START, rank, script, watch


def balance_of(*ranks):
    store = watch(script(lambda t: list(ranks), 0))
    return balance(store, store.target("a"))


def test_each_method_picks_by_its_own_budget():
    found = balance_of(rank(0, 2, 1, 0.1, prompt=70_000), rank(0, 9, 0, 0.2), rank(0, 3, 0, 0.5))
    assert found.ranks[0] == RankBudget(dp_rank=0, requests=3, total_tokens=80_000, used_tokens=10_000)
    assert (found.next_by_requests, found.next_by_tokens, found.next_by_used_tokens) == (0, 1, 0)
    assert found.used_tokens_mislead
    assert (found.request_skew, found.token_skew) == pytest.approx((1.8, 1.6))
    assert found.method == "round_robin"


def test_requests_break_a_tie_of_tokens():
    found = balance_of(rank(0, running=5), rank(0, running=4))
    assert found.next_by_tokens == 1
    assert not found.used_tokens_mislead


def test_an_idle_server_is_even():
    found = balance_of(rank(0, 0, usage=0), rank(0, 0, usage=0))
    assert (found.request_skew, found.token_skew) == (1, 1)


def test_a_budget_that_the_release_lacks_is_unknown():
    found = balance_of(*[rank(0, without=["num_total_tokens"])] * 2)
    assert (found.ranks[0].total_tokens, found.token_skew, found.next_by_tokens) == (None, None, None)
    assert not found.used_tokens_mislead


def test_a_server_that_is_down_has_a_balance_only_in_the_past():
    store = watch(script(lambda t: [rank(t)] if t < 2 else REFUSED, 3))
    assert balance(store, store.target("a")) is None
    assert balance(store, store.target("a"), at=START + 1).next_by_requests == 0
