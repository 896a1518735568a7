"""Small stores with a clock that the test moves, and ways to compare them."""

from math import inf

from pandas.testing import assert_frame_equal

from sglscope.api.frames import sample_frame
from sglscope.diagnosis.rules import describe
from sglscope.model.catalog import BUILT_IN, LOADS
from sglscope.model.records import Event, Finding, TargetInfo
from sglscope.model.samples import Sample
from sglscope.storage.memory import Store
from sglscope.storage.recording.recorder import Recorder
from sglscope.storage.snapshot.archive import pack
from sglscope.storage.snapshot.redaction import Redactor
from sglscope.storage.snapshot.unpacking import unpack
from sglscope.storage.tables import SampleTable

T0 = 1_767_225_600.0  # 2026-01-01, UTC


class Harness(Store):
    """`tick` polls each target once a second; `num_running_reqs` is the number of seconds since T0."""

    def __init__(self, names=("a",), at=0, **retention):
        super().__init__(clock=lambda: self.time, **retention)
        self.time = T0 + at
        for name in names:
            self.put_target(TargetInfo(name, f"http://{name}.invalid:30000", state="up", detail=None))

    def tick(self, count=1, ranks=(0, 1), step_s=1):
        for _ in range(count):
            self.time += step_s
            for info in self.targets():
                sample = Sample.unknown(LOADS, self.time, ranks)
                sample["num_running_reqs"] = self.time - T0
                self.append(info.name, sample)
        return self

    def find(self, rule, message="Stuck."):
        finding = Finding("a", rule, "warning", (1,), self.time, message, "Restart it.")
        self.add_event(Event(self.time, "a", "finding", message, (1,), finding))
        self.put_rows(Finding, "a", [*self.table(Finding), finding])
        return finding


def recorder_of(store, folder, max_bytes=1 << 30, max_age_s=1e6, detail_s=inf):
    recorder = Recorder(store, folder, max_bytes, max_age_s, detail_s)
    recorder.restore()
    return recorder


def record(store, folder, flushes, seconds=5, **limits):
    recorder = recorder_of(store, folder, **limits)
    for _ in range(flushes):
        store.tick(seconds)
        recorder.flush()
    recorder.close()
    return store


def packed(history, start=-inf, end=inf, redact=False, **options):
    return pack(history, start, end, redactor=Redactor(history, describe) if redact else None, **options)


def repacked(history, *span, **options):
    return unpack(packed(history, *span, **options), "x.html")


def seconds_in(history, target="a"):
    """The values that `Harness.tick` gave rank 0, with None for a gap."""
    series = history.series(target, ["num_running_reqs"])
    return [None if value != value else int(value) for value in series.values[0, :, :1].flat]


def frame(history, group=LOADS):
    return sample_frame(history, SampleTable(group))


def minute_frame(history, group=LOADS):
    return sample_frame(history, SampleTable(group, per_minute=True))


def assert_same_frames(left, right, groups=None):
    for group in groups or BUILT_IN.groups.values():
        for build in (frame, minute_frame):
            one, other = build(left, group), build(right, group)
            if not one.equals(other):  # It compares labels, types and values too, but explains nothing.
                assert_frame_equal(one, other, check_exact=True)
