import time

from sglscope.dashboard.app.page import Throttle


def test_updates_are_spaced_by_what_all_viewers_cost_together(monkeypatch):
    clocks = {"monotonic": 1e9, "thread_time": 0.0}
    for name in clocks:
        monkeypatch.setattr(time, name, lambda name=name: clocks[name])

    def updates_per_viewer(viewers, seconds=100):
        paces, updates = [Throttle() for _ in range(viewers)], 0
        for _ in range(2 * seconds):
            clocks["monotonic"] += 0.5
            for pace in filter(Throttle.allows_update, paces):
                with pace.updating():
                    clocks["thread_time"] += 0.02
                updates += 1
        return updates / viewers / seconds

    assert updates_per_viewer(1) == 2
    assert 0.4 < updates_per_viewer(10) < 0.7
