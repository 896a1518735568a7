import re
import sys
import tomllib
from importlib.metadata import version

import pytest

from tests.support.source import ROOT, imported_names, syntax_trees

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DISTRIBUTIONS = {
    "dateutil": "python-dateutil",
    "google": "protobuf",
    "grpc": "grpcio",
    "yaml": "pyyaml",
    "zmq": "pyzmq",
}


def by_name(requirements):
    return {re.match(r"[\w-]+", each)[0]: each for each in requirements}


def imported_distributions(tree):
    tops = {name.partition(".")[0] for name in imported_names(tree)} - {*sys.stdlib_module_names, "sglscope"}
    return {DISTRIBUTIONS.get(top, top.replace("_", "-")) for top in tops}


def test_the_declared_packages_are_the_imported_ones():
    imported = set().union(*map(imported_distributions, syntax_trees().values()))
    assert imported == by_name([*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["grpc"]]).keys()


@pytest.mark.parametrize("name", ["bokeh", "holoviews", "panel", "param"])
def test_a_drawing_library_is_held_below_its_next_minor_release(name):
    bound = re.search(r",<(\d+)\.(\d+)$", by_name(PROJECT["dependencies"])[name])
    assert bound
    assert tuple(map(int, version(name).split(".")[:2])) < tuple(map(int, bound.groups()))
