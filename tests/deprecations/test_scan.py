import json
import os

import pytest

from sglscope.common.errors import InputError
from sglscope.deprecations.files import MAX_FILE_BYTES
from sglscope.deprecations.scan import MAX_TEXT_CHARS, Use, scan
from sglscope.deprecations.table import ROUTES, Legacy

CALL = 'requests.get(url + "/get_load")'
SOURCE = f'"""Polls http://gpu-a/get_load."""\n# café\nif True:\n    {CALL}\n'


def write(path, text=SOURCE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def notebook(*cells):
    output = {"output_type": "stream", "text": [CALL], "metadata": {"source": [CALL]}}
    return {
        "metadata": {"source": CALL},
        "cells": [{"cell_type": kind, "outputs": [output], "source": source} for kind, source in cells],
    }


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_sources_read_alike_however_they_are_saved(tmp_path, encoding, line_break):
    path = tmp_path / "poll.py"
    path.write_bytes(SOURCE.replace("\n", line_break).encode(encoding))
    assert scan([tmp_path]).uses == [Use(str(path), 4, ROUTES["/get_load"], CALL, None)]


@pytest.mark.parametrize("extra", ["\x1b[2J", "\x1a", "\0" * 100])
def test_control_codes_do_not_hide_a_source(tmp_path, extra):
    assert [use.text for use in scan([write(tmp_path / "poll.py", SOURCE + extra)]).uses] == [CALL]


def test_only_the_code_of_a_notebook_counts_and_lines_are_those_of_the_file(tmp_path):
    cells = notebook(
        ("markdown", [CALL]),
        ("code", []),
        ("code", ["# /get_load\n", "\n", 'meta = out["meta_info"]\n', "!curl {url}/get_load"]),
        ("code", "x = 1\nmeta['num_waiting_reqs']"),
    )
    text = json.dumps(cells, indent=1)
    uses = scan([write(tmp_path / "load.ipynb", text)]).uses
    assert [(use.cell, use.text) for use in uses] == [
        (3, "!curl {url}/get_load"),
        (4, "meta['num_waiting_reqs']"),
    ]
    assert all(use.text in text.splitlines()[use.line - 1] for use in uses)


def test_what_is_not_the_users_own_is_passed_over(tmp_path):
    for folder in (".git", "web/node_modules", "py311/lib", "conda/lib", "conda/conda-meta", "env"):
        write(tmp_path / folder / "poll.py")
    write(tmp_path / "py311/pyvenv.cfg", "")
    write(tmp_path / "README.md")
    result = scan([tmp_path])
    assert ([use.path for use in result.uses], result.files) == ([str(tmp_path / "env/poll.py")], 1)


def test_what_is_named_outright_is_scanned(tmp_path):
    write(tmp_path / "venv/pyvenv.cfg", "")
    write(tmp_path / "venv/lib/poll.py")
    assert len(scan([tmp_path / "venv", write(tmp_path / "poll.txt", CALL)]).uses) == 2


def test_a_file_reached_twice_counts_once(tmp_path):
    path = write(tmp_path / "src/poll.py")
    (tmp_path / "src/alias.py").symlink_to(path)
    (tmp_path / "src/loop").symlink_to(tmp_path)
    result = scan([tmp_path, path])
    assert (len(result.uses), result.files, result.skipped) == (1, 1, [])


def test_a_missing_path_is_an_error(tmp_path):
    with pytest.raises(InputError, match="nowhere: there is no such file"):
        scan([tmp_path, tmp_path / "nowhere"])


def test_whatever_cannot_be_read_is_listed_with_the_reason(tmp_path):
    root = tmp_path / "src"
    write(root / "cut.ipynb", '{"cells": [')
    write(root / "old.ipynb", '{"worksheets": []}')
    write(root / "video.ts", "G@\x11\x10\0B")
    os.truncate(write(root / "huge.json"), MAX_FILE_BYTES + 1)
    os.mkfifo(root / "pipe.py")
    (root / "gone.py").symlink_to("nowhere")
    (root / "elsewhere").symlink_to(write(tmp_path / "other/poll.py").parent)
    result = scan([root])
    assert {path.rpartition("/")[2]: reason[:14] for path, reason in result.skipped} == {
        "cut.ipynb": "not valid JSON",
        "old.ipynb": "not a notebook",
        "video.ts": "not text",
        "huge.json": "larger than 64",
        "pipe.py": "not a regular ",
        "gone.py": "no such file o",
        "elsewhere": "a link to a fo",
    }
    assert result.files == 0


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read anything")
def test_forbidden_files_and_folders_are_listed(tmp_path):
    (tmp_path / "poll.py").touch(mode=0)
    (tmp_path / "private").mkdir(mode=0o300)
    skipped = scan([tmp_path]).skipped
    (tmp_path / "private").rmdir()
    assert [reason for _, reason in skipped] == ["permission denied"] * 2


def test_a_minified_line_is_shown_around_the_use(tmp_path):
    padding = "a={b};" * 5000
    (use,) = scan([write(tmp_path / "app.js", f'{padding}fetch("/get_load");{padding}')]).uses
    assert len(use.text) == MAX_TEXT_CHARS
    assert 'fetch("/get_load")' in use.text


def test_keys_are_not_shown(tmp_path):
    line = 'curl -H "Authorization: Bearer sk-123" http://me:hunter2@gpu-a/get_load'
    (use,) = scan([write(tmp_path / "poll.sh", line)]).uses
    assert use.text == 'curl -H "Authorization: Bearer ***" http://me:***@gpu-a/get_load'


def test_a_table_of_the_users_own(tmp_path):
    ours = Legacy("/v1/old", "route", "/v2/new", None, None, "Call /v2/new.")
    path = write(tmp_path / "poll.py", SOURCE + 'get(f"{url}/v1/old")')
    assert [(use.line, use.legacy) for use in scan([path], [ours]).uses] == [(5, ours)]


@pytest.mark.parametrize(
    "line",
    [
        'get(url + "/get_load", api_key="hunter2")',
        'get(url + "/get_load", headers={"X-API-Key": "hunter2"})',
        'run("poll --password hunter2 http://gpu-a/get_load")',
    ],
)
def test_a_named_secret_on_the_line_is_not_shown(tmp_path, line):
    (tmp_path / "a.py").write_text(line)
    (use,) = scan([tmp_path]).uses
    assert use.text == line.replace("hunter2", "***")
