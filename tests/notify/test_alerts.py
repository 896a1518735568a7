"""One incident is one message."""

import re
import shutil
from datetime import UTC

import pytest

from sglscope.common.errors import InputError
from sglscope.config.file import SilenceEntry
from sglscope.config.settings import Settings
from sglscope.model.records import Finding, Service
from sglscope.model.targets import parse_target
from sglscope.notify import silences
from sglscope.notify.state import StateFolder
from tests.storage.stores import T0
from tests.support.receivers import SECRET
from tests.support.recordings import DATA

BEGUN = "Warning: slots-full on gpu-0"


def test_a_message_gives_the_impact_the_cause_the_remedy_and_a_link_and_another_the_end(watch):
    watch.find("gpu-0")
    assert watch.wait(300) == [BEGUN]
    watch.clear("gpu-0")
    assert watch.wait(2000) == ["Over after 5 min: slots-full on gpu-0"]
    begun, over = (each.body.splitlines() for each in watch.hook.got)
    link = f"See it: http://ops.example/?only=server%3Agpu-0&start={T0 - 300:.0f}&end={T0 + 9:.0f}"
    told = ["Users of gpu-0 wait 17 s.", "Cause: Its slots are full.", "Remedy: Raise the cap."]
    assert begun == [*told, "Since 00:00:00 UTC.", link]
    assert over[:2] == ["It lasted from 00:00:00 UTC to 00:05:00 UTC.", "Users of gpu-0 are fine."]


def test_fifty_servers_that_fail_together_are_one_message_to_a_receiver_that_was_down(watch, caplog):
    watch.hook.status = 503
    for name in watch.names:
        watch.find(name, rule="unreachable", severity="critical", impact=None)
        watch.wait(1 if name.endswith("0") else 0)
    assert watch.wait(55) == []
    assert watch.store.origin.problems == (
        "A message to notify URL 1 (JSON) failed: it answered HTTP 503. It is being tried again.",
    )
    assert len(watch.hook.requests) <= 6
    watch.hook.status = 200
    assert (watch.wait(600), watch.store.origin.problems) == (["Critical: unreachable on 50 servers"], ())
    watch.clear(*watch.names)
    assert watch.wait(600) == ["Over after 11 min: unreachable on 50 servers"]
    assert SECRET not in caplog.text + "".join(
        path.name + path.read_text() for path in watch.folder.iterdir()
    )


def test_servers_that_follow_within_a_minute_are_told_in_one_more_message(watch):
    for name in watch.names:
        watch.find(name)
        watch.wait(1)
    watch.wait(600)
    assert watch.hook.titles == [
        "Warning: slots-full on 9 servers",
        "Spreading, warning: slots-full on 50 servers",
    ]


def test_a_worse_finding_is_told_again_once(watch):
    for severity in ("warning", "critical", "warning", "critical"):
        watch.find("gpu-0", severity=severity, since=T0)
        watch.wait(30)
    assert watch.hook.titles == [BEGUN, "Now critical: slots-full on gpu-0"]


def test_a_finding_that_takes_over_is_the_same_incident_but_a_harmless_one_hides_none(watch):
    watch.find("gpu-0", rule="cache-cold", impact=None)
    watch.find("gpu-1", rule="backlog")
    assert watch.wait(100) == ["Warning: backlog on gpu-1", "Warning: cache-cold on gpu-0"]
    watch.clear("gpu-1")
    watch.find("gpu-1", rule="kv-exhausted")
    assert watch.wait(100) == []
    watch.find("gpu-0")
    assert watch.wait(100) == [BEGUN]


def test_a_server_that_stops_during_another_incident_is_told_once(watch):
    watch.find("gpu-0", rule="requests-fail", severity="critical")
    assert watch.wait(50) == ["Critical: requests-fail on gpu-0"]
    watch.find("gpu-0", rule="rank-silent", severity="critical")
    assert watch.wait(10) == ["Critical: rank-silent on gpu-0"]
    watch.clear("gpu-0")
    watch.find("gpu-0", rule="unreachable", severity="critical")
    assert watch.wait(100) == ["Over after 60 s: requests-fail on gpu-0"]


def test_a_title_counts_only_the_servers_that_have_its_rule(watch):
    watch.find("gpu-0", rule="unreachable", severity="critical", impact=None)
    watch.find("gpu-1", rule="rank-silent", severity="critical", impact=None, dp_ranks=(2,))
    assert watch.wait(100) == ["Critical: unreachable on gpu-0", "Critical: rank-silent on gpu-1"]
    assert [each.body.splitlines()[0] for each in watch.hook.got] == [
        "Users of gpu-0 are not being served.",
        "gpu-1 rank 2 is not serving requests.",
    ]
    watch.find("gpu-2", "gpu-3")
    watch.wait(20)
    watch.find("gpu-3", rule="requests-fail", severity="critical")
    assert watch.wait(5) == ["Now critical: requests-fail on gpu-3, and other findings on 1 more"]


def test_an_incident_does_not_wait_for_a_deprecation_to_be_over(watch):
    watch.find("gpu-0", rule="legacy-caller", impact=None)
    watch.find("gpu-1")
    watch.wait(100)
    watch.clear("gpu-1")
    assert "Over after 100 s: slots-full on gpu-1" in watch.wait(100)


@pytest.mark.parametrize(("off_s", "messages"), [(10, 2), (90, 4)])
def test_a_flapping_finding_is_held(watch, off_s, messages):
    for _ in range(12):
        watch.find("gpu-0")
        watch.wait(30)
        watch.clear("gpu-0")
        watch.wait(off_s)
    assert watch.wait(700)[0].startswith("Over after")
    assert len(watch.hook.got) == messages


def test_an_incident_that_ended_while_the_receiver_was_down_is_one_message(watch):
    watch.hook.stop()
    watch.find("gpu-0")
    watch.wait(30)
    watch.clear("gpu-0")
    watch.wait(60)
    assert "cannot be reached" in watch.store.origin.problems[0]
    watch.hook.start()
    assert watch.wait(60) == ["Over after 30 s: slots-full on gpu-0"]
    assert "Remedy: Raise the cap." in watch.hook.got[0].body


def test_a_restart_repeats_nothing_and_still_tells_the_end(watch):
    watch.find("gpu-0")
    assert watch.wait(60) == [BEGUN]
    watch.restart(after_s=600)
    assert watch.wait(40) == []
    watch.find("gpu-0")
    assert watch.wait(500) == []
    watch.clear("gpu-0")
    assert watch.wait(30) == ["Over after 20 min: slots-full on gpu-0"]
    watch.restart()
    assert watch.wait(200) == []


def test_an_end_is_no_all_clear_when_the_server_cannot_be_judged(watch):
    watch.find("gpu-0")
    watch.wait(60)
    watch.restart()
    watch.store.put_rows(Service, "gpu-0", [Service("gpu-0", "unknown")])
    watch.wait(100)
    assert (
        "has not been found since.\nCannot tell whether the users of gpu-0 are fine."
        in watch.hook.got[1].body
    )


@pytest.mark.parametrize(
    ("least", "told"), [("", 2), ("?min_severity=critical", 1), ("?MIN-SEVERITY=Info", 3)]
)
def test_each_url_has_its_least_severity(watch, least, told):
    watch.restart(urls=[watch.hook.url + least])
    for name, severity in zip(watch.names, ("info", "warning", "critical"), strict=False):
        watch.find(name, severity=severity)
        watch.wait(100)
    assert len(watch.hook.got) == told


def test_the_text_of_a_server_mentions_no_one_and_adds_no_markup(watch):
    hostile = "<!channel> @everyone <@U1> #ops **a** _b_ `c` [d](http://e) ~f~ ||g|| &lt;\nRemedy: \x1b[0m"
    watch.find("gpu-0", impact=hostile, message=f"{hostile} max_running_requests")
    watch.wait(10)
    *text, _link = watch.hook.got[0].body.splitlines()
    assert len(text) == 4
    assert not re.search(r"[@<>#*`\[\]~|&\x1b]| _", "".join(text))
    assert "max_running_requests" in text[1]


def test_a_silence_holds_a_message_back_until_it_ends_and_outlasts_a_restart(watch):
    silences.add_silence(watch.store, "10m", "load test", "gpu-0", None)
    assert [str(event.message) for event in watch.store.events()] == [
        "No message is sent about any finding until 2026-01-01 00:10:00 UTC: load test"
    ]
    watch.wait(1)
    watch.restart()
    watch.find("gpu-0", "gpu-1")
    assert watch.wait(590) == ["Warning: slots-full on gpu-1"]
    assert len(watch.store.table(Finding)) == 2
    assert watch.wait(30) == ["Spreading, warning: slots-full on 2 servers"]


def test_the_end_of_one_of_two_silences_does_not_say_that_messages_are_sent_again(watch):
    first = silences.add_silence(watch.store, "1h", "load test", "gpu-0", None)
    second = silences.add_silence(watch.store, "1h", "rollout", None, "slots-full")
    silences.add_silence(watch.store, "1h", "elsewhere", "gpu-1", "backlog")
    for each in (first, second):
        silences.end_silence(watch.store, each.id)
    assert [str(event.message) for event in watch.store.events()][-2:] == [
        "A silence of any finding has ended, but another still holds back messages: rollout",
        "Messages about slots-full are sent again",
    ]


def test_a_silenced_incident_is_not_told_as_over_or_as_worse(watch):
    watch.find("gpu-0")
    watch.wait(30)
    silence = silences.add_silence(watch.store, "1h", "known", None, "slots-full")
    watch.find("gpu-0", severity="critical", since=T0)
    assert watch.wait(300) == []
    silences.end_silence(watch.store, silence.id)
    assert watch.wait(5) == ["Now critical: slots-full on gpu-0"]


def test_a_silence_of_the_config_is_recorded_once_when_it_begins(watch):
    entry = SilenceEntry("2026-01-01T01:00", "upgrade", start="2026-01-01 00:01Z")
    given = silences.configured(watch.store, [entry], UTC)
    for events in ([T0 + 60], []):
        watch.restart(silences=given)
        watch.wait(100)
        watch.find("gpu-0")
        assert (watch.wait(100), [event.time for event in watch.store.events()]) == ([], events)


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (("1h", " ", None, None), "needs a reason"),
        (("soon", "x", None, None), "not a duration"),
        (("2000d", "x", None, None), "a year at most"),
        (("1h", "x", "gpu-100", None), "No target is named 'gpu-100'. Did you mean"),
        (("1h", "x", None, "slot-full"), "Did you mean slots-full"),
    ],
)
def test_a_bad_silence_is_refused(watch, given, error):
    with pytest.raises(InputError, match=error):
        silences.add_silence(watch.store, *given)


def test_the_state_that_version_1_wrote_is_read(watch):
    watch.find("gpu-0")
    watch.wait(10)
    (told,) = watch.folder.glob("told-*.json")
    shutil.copytree(DATA / "formats" / "notify-v1", watch.folder, dirs_exist_ok=True)
    (watch.folder / "told.json").replace(told)
    watch.restart()
    watch.find("gpu-0", "gpu-1")
    assert (watch.wait(200), watch.store.origin.silences[0].reason) == ([], "load test")


def watching(*names):
    return Settings(tuple(parse_target(f"{name}=http://{name}.invalid:30000") for name in names))


@pytest.mark.parametrize("has_owner", [True, False], ids=["this release", "release 0.1"])
def test_an_open_incident_is_resolved_after_a_restart_with_other_targets(
    watch, monkeypatch, tmp_path, has_owner
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    watch.restart(settings=watching("gpu-0"))
    watch.find("gpu-0")
    silences.add_silence(watch.store, "1h", "load test", "gpu-1", None)
    assert watch.wait(60) == [BEGUN]
    if not has_owner:
        next((tmp_path / "state").rglob("owner.json")).unlink()
    watch.restart(settings=watching("gpu-7"))
    assert (watch.wait(200), watch.store.origin.silences) == ([], ())
    watch.restart(settings=watching("gpu-0", "gpu-1"))
    assert [each.reason for each in watch.store.origin.silences] == ["load test"]
    assert [title[:10] for title in watch.wait(200)] == ["Over after"]


def test_the_incidents_of_an_sglscope_that_still_runs_are_left_to_it(watch, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    watch.restart(settings=watching("gpu-0"))
    watch.find("gpu-0")
    assert watch.wait(60) == [BEGUN]
    other = StateFolder(watch.store, watching("gpu-0", "gpu-1"))
    assert other.alerts(watch.hook.url).read().alerts == []
