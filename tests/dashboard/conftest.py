import pytest

from tests.support.playing import simulated


@pytest.fixture(scope="session")
def incident():
    """Twelve ranks. gpu-b's rank 1 has been swamped for a minute, and two old clients call."""
    return simulated(150, scenario="default", release="0.5.20", incident_at_s=90).store


@pytest.fixture(scope="session")
def crowd():
    """512 ranks, of which gpu-ab's rank 1 is swamped."""
    spec = {"servers": 64, "ranks": 8, "kv_events": False, "metrics": False}
    return simulated(80, scenario="imbalance", incident_at_s=10, **spec).store
