"""axe-core, which checks a page's accessibility. It is fetched once with npm."""

import subprocess
import tarfile
import tempfile
from functools import cache
from pathlib import Path

from sglscope.common.files import write_atomically
from tests.support.programs import CACHE

_RELEASE = "4.14.1"
_SERIOUS = """async () => (await axe.run(document, { resultTypes: ["violations"] })).violations
  .filter(({ impact }) => ["serious", "critical"].includes(impact))
  .flatMap(({ id, nodes }) => nodes.slice(0, 3).map(({ html, any }) => [id, html, any[0]?.message]))"""


def serious_violations(page):
    if page.evaluate("typeof axe") == "undefined":
        page.evaluate(_script())
    return page.evaluate(_SERIOUS)


@cache
def _script():
    if not (path := CACHE / f"axe-{_RELEASE}.js").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["npm", "pack", "--silent", f"axe-core@{_RELEASE}"], cwd=folder, check=True)
            with tarfile.open(next(Path(folder).glob("*.tgz"))) as package:
                write_atomically(path, package.extractfile("package/axe.min.js").read())
    return path.read_text(encoding="utf-8")
