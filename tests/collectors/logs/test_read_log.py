import bz2
import gzip
import lzma
import os
import sys
from pathlib import Path

import pytest

from sglscope.collectors.logs.files import expand, read_log
from sglscope.common.errors import InputError
from sglscope.deprecations.table import ROUTES
from sglscope.sglang.logs.extractors import LogDecoder
from tests.collectors.logs.log_forms import access

LOG = (access(caller="10.0.0.1") + access(caller="10.0.0.2")).rstrip().encode()


def callers(path, on_progress=None):
    return [call.caller for call in read_log(str(path), LogDecoder(ROUTES), on_progress)]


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


@pytest.mark.parametrize(
    ("data", "cure"),
    [
        (b"\x28\xb5\x2f\xfd\x04\x58", "zstd -dc"),
        (b"PK\x03\x04\x14\x00", "unzip -p"),
        (lzma.compress(LOG), "xz -dc"),
        (bz2.compress(LOG), "bzip2 -dc"),
    ],
    ids=["zstd", "zip", "xz", "bzip2"],
)
def test_other_compression_is_refused_with_the_cure(tmp_path, data, cure):
    (tmp_path / "server.log").write_bytes(data)
    with pytest.raises(InputError, match=rf"server\.log.*{cure}"):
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
