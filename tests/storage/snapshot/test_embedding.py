import gzip
import os
import re

import pytest

from sglscope.common.errors import InputError
from sglscope.common.files import write_atomically
from sglscope.sources.files import open_history
from sglscope.storage.formats import SNAPSHOT_BYTES
from sglscope.storage.snapshot.embedding import MEDIA_TYPE, embed, extract

DATA = bytes(range(256)) * 3
PAGE = f"<!doctype html>\n<title>Störung</title>\n<script>let a = 1</script>\n{embed(DATA)}\n<p>…</p>"
SAVED = {
    "as written": PAGE.encode(),
    **{name: PAGE.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    "CRLF": PAGE.replace("\n", "\r\n").encode(),
    "one line": PAGE.replace("\n", "").encode(),
    "indented": PAGE.replace("\n", "\n\t  ").encode(),
    "wrapped": re.sub(r"(\w{30})", "\\1\n", PAGE).replace("<script type", "<script\ntype").encode(),
    "other markup": PAGE.replace("<script type", "<SCRIPT id=x TYPE").replace('"', "'").encode(),
    "gzip": gzip.compress(PAGE.encode("utf-16")),
    "quoted in a note": f"<p title='<script type={MEDIA_TYPE}>AAAA'></p>{PAGE}".encode(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_the_data_survives_saving_the_page_again(tmp_path, saved):
    (tmp_path / "x").write_bytes(SAVED[saved])
    assert extract(tmp_path / "x") == DATA


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is not an sglscope snapshot"),
        (b"<html>Hello</html>", "is not an sglscope snapshot"),
        (PAGE.encode()[:500], "is damaged"),
        (PAGE.replace("AAEC", "A!EC").encode(), "is damaged"),
        (gzip.compress(PAGE.encode())[:-20], "compressed data is cut short"),
    ],
    ids=["empty", "another page", "cut short", "edited", "half a gzip"],
)
def test_a_file_that_is_no_whole_snapshot_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "x.html").write_bytes(content)
    with pytest.raises(InputError, match=f"x.html.*{cause}"):
        open_history(tmp_path / "x.html")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent", "No such file"), (".", "is not a recording"), ("x.parquet", "give the whole folder")],
)
def test_other_paths_are_refused_with_the_cause(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        open_history(tmp_path / name)


@pytest.mark.slow
def test_a_file_past_the_limit_is_refused(tmp_path):
    (tmp_path / "x").touch()
    os.truncate(tmp_path / "x", SNAPSHOT_BYTES + 1)
    with pytest.raises(InputError, match="256 MiB"):
        extract(tmp_path / "x")


def test_writing_replaces_what_a_link_points_to_and_leaves_nothing_else(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "link").symlink_to("real")
    write_atomically(tmp_path / "link", "né")
    assert (tmp_path / "real").read_bytes() == b"n\xc3\xa9"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "real"]


@pytest.mark.parametrize(("name", "cause"), [("absent/x", "No such file"), (".", "not a file")])
def test_a_path_that_cannot_be_written_is_refused_with_the_cause(tmp_path, name, cause):
    with pytest.raises(InputError, match=f"Cannot write .*{cause}"):
        write_atomically(tmp_path / name, b"")
