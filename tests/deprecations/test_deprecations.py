import json

import pytest

from sglscope.deprecations.table import LEGACY, ROUTES
from sglscope.sglang import facts
from sglscope.sglang.logs.extractors import LogDecoder
from sglscope.sglang.releases import RELEASES, parse_release
from tests.support.recordings import SERVERS, Recording

MESSAGES = "sglang.srt.managers.io_struct"
BY_NAME = {legacy.name: legacy for legacy in LEGACY}


def test_removal_counts_from_its_release_on():
    releases = [(0, 5, 20), (0, 5, 21), (1, 0, 1)]
    assert [ROUTES["/get_load"].breaks_in(release) for release in releases] == [False, True, True]


def test_what_is_only_deprecated_breaks_nothing():
    assert not ROUTES["/get_server_info"].breaks_in((9, 0, 0))


@pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)
def test_real_servers_answer_and_warn_as_the_table_says(recording):
    release = parse_release(recording.name)
    decoder = LogDecoder(ROUTES)
    calls = decoder.feed(recording.bytes("server.log"))
    assert calls
    for call in calls:
        legacy = ROUTES[call.route]
        assert (call.status == 404) == legacy.breaks_in(release)
        assert (call.route in decoder.warnings) == (call.status == 200 and legacy.deprecated_in <= release)


def test_the_written_migrations_agree_with_the_releases():
    for legacy in LEGACY:
        # These two answer only 404 for a while before they go.
        if legacy.kind == "route" and "weight_version" not in legacy.name:
            gone = [since for since, fact in facts.timelines("routes")[legacy.name].items() if not fact.works]
            assert gone == [legacy.removed_in] * bool(legacy.removed_in)
        elif legacy.kind == "import":
            lost = (each for each in RELEASES if facts.lost_name(MESSAGES, legacy.name, each) is not None)
            assert next(lost) == legacy.removed_in


def first_reply(name, file):
    return next(json.loads(row["body"]) for row in Recording(name).rows(file) if row["status"] == 200)


def test_every_field_of_real_legacy_replies_is_mapped():
    assert dict(ROUTES["/get_load"].fields).keys() == first_reply("0.5.20", "get_load.jsonl")[0].keys()
    assert (
        dict(BY_NAME["aggregate"].fields).keys() == first_reply("0.5.12", "loads.jsonl")["aggregate"].keys()
    )
