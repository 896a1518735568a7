import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer
import yaml

from sglscope.cli import app
from tests.docs import metrics_page

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_metrics_page_follows_the_catalog():
    assert metrics_page.PATH.read_text(encoding="utf-8") == metrics_page.page()


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    links = {page: re.findall(r'(?:\]\(|src(?:set)?=")(?!http)([^)"#]+)', page.read_text()) for page in PAGES}
    assert [
        (page.name, link) for page in PAGES for link in links[page] if not (page.parent / link).exists()
    ] == []
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links[PAGES[0]])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_in_the_docs_has_the_flags_that_it_is_given(page):
    commands = typer.main.get_command(app).commands
    text = page.read_text().replace("\\\n", " ")
    for name, rest in re.findall(rf"sglscope ({'|'.join(commands)})\b((?:'[^'\n]*'|[^\n`|&#])*)", text):
        known = {"--help", *(flag for parameter in commands[name].params for flag in parameter.opts)}
        assert {word.partition("=")[0] for word in shlex.split(rest) if re.match(r"--?[a-z]", word)} <= known


def test_the_conda_environment_has_the_dependencies_of_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {*project["dependencies"], *project["optional-dependencies"]["notebook"]}
    listed = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    listed += listed.pop()["pip"]
    assert wanted <= {each.replace(" ", "").replace("_", "-") for each in listed if isinstance(each, str)}
