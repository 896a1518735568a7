import time
from itertools import pairwise
from types import SimpleNamespace

import pytest

from sglscope.common import clock

DAY = 86_400


@pytest.fixture
def machine(monkeypatch):
    """A machine whose system clock is `step` seconds off, and a Clock that was started on it."""
    machine = SimpleNamespace(uptime=0, step=0)
    monkeypatch.setattr(clock, "_monotonic", lambda: machine.uptime)
    monkeypatch.setattr(time, "time", lambda: 1000 + machine.uptime + machine.step)
    machine.clock = clock.Clock()

    def after(seconds):
        for _ in range(seconds):
            machine.uptime += 1
            now = machine.clock.now()
        return now

    machine.after = after
    return machine


@pytest.mark.parametrize(("step", "said"), [(50 * DAY, "ahead of"), (-600, "10 min behind")])
def test_a_step_that_is_taken_back_changes_no_time_and_is_shown_meanwhile(machine, step, said):
    machine.step = step
    assert (machine.after(20), said in machine.clock.problem()) == (1020, True)
    machine.step = 0
    assert (machine.after(20), machine.clock.problem()) == (1040, None)


def test_a_step_forward_that_lasts_is_followed(machine):
    machine.step = DAY
    assert machine.after(300) == 1300
    assert (machine.after(1), machine.clock.problem()) == (1301 + DAY, None)


def test_a_step_back_that_lasts_is_absorbed_without_running_backward(machine):
    machine.step = -30
    times = [machine.after(1) for _ in range(3400)]
    assert all(0.989 < later - earlier < 1.001 for earlier, later in pairwise(times))
    assert (times[-1], machine.clock.problem()) == (pytest.approx(time.time(), abs=1e-6), None)
