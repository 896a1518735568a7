"""Traffic recorded from real SGLang servers; see tests/data/README.md."""

import json
import lzma
from dataclasses import dataclass
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"


@dataclass(frozen=True)
class Recording:
    name: str

    def has(self, file):
        return self._path(file).exists()

    def bytes(self, file):
        return lzma.decompress(self._path(file).read_bytes())

    def json(self, file):
        return json.loads(self.bytes(file))

    def rows(self, file):
        return [json.loads(line) for line in self.bytes(file).splitlines()]

    @property
    def facts(self):
        return self.json("facts.json")

    def _path(self, file):
        return DATA / "recordings" / self.name / f"{file}.xz"


SERVERS = [Recording(path.name) for path in sorted((DATA / "recordings").glob("[0-9]*"))]
ROUTER = Recording("router-0.3.2")
