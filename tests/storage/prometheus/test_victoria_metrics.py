"""A real VictoriaMetrics, which holds back its newest data."""

import time
from contextlib import suppress

import numpy as np
import pytest

from sglscope.common.errors import InputError
from sglscope.model.catalog import LOADS
from sglscope.model.records import TargetInfo
from sglscope.model.samples import Sample
from sglscope.server.exporter import render
from sglscope.sources.prometheus import open_prometheus
from sglscope.storage.memory import Store
from tests.support.prometheus import victoria_metrics
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_patiently

pytestmark = pytest.mark.outside

HELD_BACK_S = 12


def test_its_present_is_fresh_and_each_value_stands_at_its_own_time():
    store, began = Store(), time.time()
    store.put_target(TargetInfo("a", "http://a", state="up"))

    def metrics():
        sample = Sample.unknown(LOADS, time.time())
        sample["num_running_reqs"] = round(sample.time - began)
        store.append("a", sample)
        store.update_target("a", last_reply=sample.time)
        return render(store)

    def opened():
        with suppress(InputError):
            return open_prometheus(url)

    with (
        ScriptedServer({"/metrics": reply(metrics)}) as shard,
        victoria_metrics(shard.port, HELD_BACK_S) as url,
        wait_patiently(opened) as history,
    ):
        wait_patiently(lambda: len(history.series("a", ["num_running_reqs"])) >= 2)
        series = history.series("a", ["num_running_reqs"])
        assert np.nanmax(abs(series.times - began - series["num_running_reqs"][:, 0])) < HELD_BACK_S / 2
        assert history.latest("a", LOADS) is not None
        assert history.now() - history.targets()[0].last_reply < history.origin.interval_s + HELD_BACK_S / 2
        assert "s behind" in history.origin.note
