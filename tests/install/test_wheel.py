"""The wheel, built from the sdist and installed outside the checkout. Run with `make wheel`."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.dashboard.pages import drawn
from tests.support import processes
from tests.support.browser import visiting
from tests.support.waiting import wait_patiently

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The `bin` folder of a new environment that has the wheel and no extra."""
    folder = tmp_path_factory.mktemp("install")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    venv.create(folder / "env")
    # Compiling every module of every dependency would take longer than the rest of the installation.
    pip = [sys.executable, "-m", "pip", "--python", folder / "env/bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", wheel], check=True)
    return folder / "env/bin"


def test_it_has_one_top_level_name_and_its_types(installed):
    (packages,) = installed.parent.glob("lib/*/site-packages")
    (record,) = packages.glob("sglscope-*.dist-info/RECORD")
    names = {line.split("/")[0] for line in record.read_text().splitlines()}
    assert names == {"..", "sglscope", record.parent.name}
    assert (packages / "sglscope/py.typed").exists()
    for folder in ("collectors", "dashboard"):
        sources = (path for path in (CHECKOUT / folder).rglob("*.*") if path.suffix != ".pyc")
        assert [
            path for path in sources if not (packages / "sglscope" / path.relative_to(CHECKOUT)).exists()
        ] == []


def test_its_demo_serves_a_working_page_and_writes_a_snapshot(installed, browser, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "COMMAND", [installed / "sglscope"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dashboard.py").write_text("raise SystemExit('a user module was imported')")
    with processes.serving("demo", "--history", "4m") as demo, visiting(browser, demo.url) as visit:
        expect(visit.page.locator(".finding").first).to_contain_text("gpu-b rank 1")
        first = wait_patiently(lambda: drawn(visit.page)["Running requests"])
        wait_patiently(
            lambda: len(drawn(visit.page)["Running requests"]["gpu-a · 0"]) > len(first["gpu-a · 0"])
        )
        processes.run("snapshot", demo.url, "-o", "demo.html").check_returncode()
    with visiting(browser, (tmp_path / "demo.html").as_uri(), offline=True) as report:
        wait_patiently(lambda: len(drawn(report.page)["Running requests"]) == 12)
    assert visit.errors == visit.strays == report.errors == report.requests == []
