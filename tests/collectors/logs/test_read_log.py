import gzip
import os
import sys
import tracemalloc
from pathlib import Path

import pytest

from sglscope.collectors.logs.files import expand
from sglscope.collectors.logs.whole import ServerLog
from sglscope.common.errors import InputError
from sglscope.deprecations.table import ROUTES
from tests.collectors.logs.log_forms import PACKED, access

LOG = (access(caller="10.0.0.1") + access(caller="10.0.0.2")).rstrip().encode()


def read(path, on_progress=lambda _: None):
    calls = []
    (log := ServerLog(ROUTES, None, calls.extend)).read([str(path)], on_progress)
    return [call.caller for call in calls], log


def callers(*arguments):
    return read(*arguments)[0]


def test_a_file_is_read_to_its_last_byte_and_progress_adds_up_to_its_size(tmp_path):
    path, steps = tmp_path / "server.log", []
    path.write_bytes(gzip.compress(b"noise\n" * 400_000 + LOG, compresslevel=0))
    assert callers(path, steps.append) == ["10.0.0.1", "10.0.0.2"]
    assert len(steps) > 1
    assert sum(steps) == path.stat().st_size


@pytest.mark.parametrize("name", ["-", "/dev/fd/{}"])
def test_pipes(name, monkeypatch):
    reader, writer = os.pipe()
    os.write(writer, LOG)
    os.close(writer)
    with os.fdopen(reader) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert callers(name.format(reader)) == ["10.0.0.1", "10.0.0.2"]


@pytest.mark.parametrize(("name", "cause"), [("missing.log", "no such file"), (".", "is a directory")])
def test_a_path_that_is_no_file_says_why(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        callers(tmp_path / name)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read anything")
def test_a_forbidden_file_says_why(tmp_path):
    (tmp_path / "server.log").touch(mode=0)
    with pytest.raises(InputError, match="permission is denied"):
        callers(tmp_path / "server.log")


@pytest.mark.parametrize("form", PACKED)
def test_a_compressed_log_is_told_by_its_content(tmp_path, form):
    (tmp_path / "server.log").write_bytes(PACKED[form](LOG.decode()))
    found, log = read(tmp_path / "server.log")
    assert (found, log.evidence.damaged_files) == (["10.0.0.1", "10.0.0.2"], 0)


@pytest.mark.parametrize("ending", [b"", bytes(8)], ids=["cut short", "corrupt"])
def test_a_damaged_file_gives_what_it_has_and_is_counted(tmp_path, ending):
    (tmp_path / "server.log").write_bytes(gzip.compress(LOG)[:-8] + ending)
    found, log = read(tmp_path / "server.log")
    assert (found, log.evidence.damaged_files) == (["10.0.0.1", "10.0.0.2"], 1)


def test_a_gzip_bomb_is_read_in_little_memory(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"x" * 50_000_000, 1) + gzip.compress(b"\n" + LOG))
    tracemalloc.start()
    try:
        found, log = read(tmp_path / "a.gz")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(found), log.garbled_lines, peak < 10_000_000) == (2, 1, True)


def test_other_compression_is_refused_with_the_cure(tmp_path):
    (tmp_path / "server.log").write_bytes(b"PK\x03\x04\x14\x00")
    with pytest.raises(InputError, match=r"server\.log.*unzip -p"):
        callers(tmp_path / "server.log")


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("~/*.log", ["a.log", "b[1].log"]),
        ("~/b[1].log", ["b[1].log"]),
        ("~/**/c.log", ["old.log/c.log"]),
        ("~/*.txt", ["*.txt"]),
    ],
)
def test_expand(tmp_path, monkeypatch, pattern, names):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "old.log").mkdir()
    for name in ("b[1].log", "a.log", "old.log/c.log"):
        (tmp_path / name).touch()
    assert list(map(Path, expand(pattern))) == [tmp_path / name for name in names]
