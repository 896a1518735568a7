"""A finding that suspects hardware shows what moved on the machine."""

from dataclasses import replace
from unittest.mock import patch

from sglscope.collectors.exporters import _decode
from sglscope.insights.changes import changes
from sglscope.model.exporters import exporters_of
from sglscope.model.targets import Target
from sglscope.storage.findings import findings_between
from sglscope.watching.collector import Collector
from tests.diagnosis.scripts import START
from tests.diagnosis.traffic import Second, incident
from tests.support.exporters import dcgm_body

ONSET_S = 120
EXPORTERS = exporters_of(Target("a", "http://a.invalid", exporters=("http://{host}:9400",)))


def with_dcgm(second, body_at):
    """The store of a server with an incident, whose DCGM exporter gives `body_at` the seconds since then."""
    evaluate = Collector.evaluate

    def scrape_and_evaluate(collector, now):
        if (t := round(now - START)) % 10 == 0:
            scrape = _decode(EXPORTERS, [body_at(t - ONSET_S)], lambda _: True)
            collector.writers["a"].families.add_exported(now + 1e-3, scrape)
        evaluate(collector, now)

    with patch.object(Collector, "evaluate", scrape_and_evaluate):
        return incident(second, seconds=50, healthy_s=ONSET_S)


def throttled(t):
    changed = {"SM_CLOCK": {1: 510}, "GPU_TEMP": {1: 91}} if t >= 0 else {}
    return dcgm_body(PCIE_REPLAY_COUNTER={0: 200 + t}, **changed)


def test_slow_steps_show_the_clock_and_the_temperature_but_no_count_that_always_grew():
    (found,) = findings_between(with_dcgm({"step_s": 0.1}, throttled))
    assert found.message.endswith(
        "On its machine, the SM clock of GPU 1 fell from 1,980 to 510 MHz and the temperature of GPU 1 rose "
        "from 58 to 91 °C."
    )


def test_slow_steps_on_a_calm_machine_say_so():
    (found,) = findings_between(with_dcgm({"step_s": 0.1}, lambda _: dcgm_body()))
    assert found.message.endswith("No clock, temperature or error count of its machine moved with it.")


def test_a_hang_shows_the_errors_and_not_the_clocks_of_idle_gpus():
    def body_at(t):
        failed = {"XID_ERRORS": {1: 79}, "SM_CLOCK": {0: 345, 1: 345}, "PCIE_REPLAY_COUNTER": {1: 43}}
        return dcgm_body(**failed if t >= 0 else {})

    (found,) = findings_between(with_dcgm(lambda _: replace(Second(), frozen=True), body_at))
    assert found.rule == "rank-silent"
    assert found.message.endswith("GPU 1 reported XID error 79 and GPU 1 had PCIe retries (40 more).")


def test_what_moved_has_the_machine_beside_the_server():
    found = changes(with_dcgm({"step_s": 0.1}, throttled), START + ONSET_S, START + ONSET_S + 50).rows
    of_machine = {(each.metric, each.labels, each.before, each.during) for each in found if each.labels}
    assert of_machine == {
        ("DCGM_FI_DEV_SM_CLOCK", "gpu=1", 1980, 510),
        ("DCGM_FI_DEV_GPU_TEMP", "gpu=1", 58, 91),
    }
    assert "est_step_time_ms" in {each.metric for each in found}
