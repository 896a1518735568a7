import pytest

from sglscope.model.records import Finding
from sglscope.simulation import fleet as offline
from sglscope.simulation.scenarios import FleetSpec
from tests.support.playing import played


@pytest.mark.slow
def test_a_cold_cache_is_found_with_the_short_retention_of_a_headless_collector():
    spec = FleetSpec(1, 2, scenario="cache-cold", incident_at_s=400, kv_events=False)
    store = played(offline.play(spec, 560), retention_s=180, minute_retention_s=1020).store
    assert "cache-cold" in {finding.rule for finding in store.table(Finding)}
