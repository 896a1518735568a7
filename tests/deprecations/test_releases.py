"""The reader of releases, on small wheels in the shapes that SGLang's have."""

import json
import lzma
from zipfile import ZipFile

from scripts.releases.changes import Changes
from scripts.releases.names import ModuleReader

OLD = {
    "srt/server_args": """
raise SystemExit("It was run.")
BACKENDS = ["a", "b"]
class ServerArgs:
    size: int = 1
    backend: str = "a"
    @staticmethod
    def add_cli_args(parser):
        parser.add_argument("--old-size", dest="size", type=int, help="A sentence of SGLang's.")
        parser.add_argument("--backend", choices=BACKENDS + ["c"])
        parser.add_argument("--fast", action="store_true")
""",
    "srt/utils": 'def port(): ...\nos.getenv("SGLANG_A")\nGauge("sglang:wait", "A sentence of SGLang\'s.")',
    "bench": 'def main(): ...\nif __name__ == "__main__": main()',
}
NEW = {
    "srt/server_args": """
REMOVED_FLAGS = {"--fast": "use --backend b instead of --fast"}
class ServerArgs:
    size: A[int, "A sentence of SGLang's."] = 1
    backend: A[Literal["a", "b"], Arg(help="")] = "a"
    @staticmethod
    def add_cli_args(parser):
        for flag, advice in REMOVED_FLAGS.items():
            parser.add_argument(flag, error_message=advice)
""",
    "srt/utils": 'Gauge("sglang:wait_seconds", "A sentence of SGLang\'s.")',
    "srt/network": "def port(): ...",
    "benchmark/traffic": OLD["bench"],
}


def test_the_differences_are_read_with_their_replacements_and_without_any_sentence(tmp_path):
    changes = Changes(ModuleReader())
    for release, modules in (("1.0.0", OLD), ("2.0.0", NEW)):
        with ZipFile(tmp_path / release, "w") as wheel:
            for name, text in modules.items():
                wheel.writestr(f"sglang/{name}.py", text)
        changes.add(release, tmp_path / release)
    text = lzma.decompress(changes.packed()).decode()
    data = json.loads(text)

    def latest(kind, name):
        return data[kind][name]["2.0.0"]

    assert latest("flags", "--old-size") == {"state": "gone", "use": "--size"}
    assert latest("flags", "--fast") == {"state": "refused", "takes": "?", "use": "--backend b"}
    assert [each["choices"] for each in data["flags"]["--backend"].values()] == [["a", "b", "c"], ["a", "b"]]
    assert latest("variables", "SGLANG_A") == {"state": "gone"}
    assert latest("metrics", "sglang:wait") == {"state": "gone", "use": "sglang:wait_seconds"}
    assert latest("modules", "sglang.bench") == {"state": "gone", "use": "sglang.benchmark.traffic"}
    assert latest("names", "sglang.srt.utils") == {"sglang.srt.network": "port"}
    assert "sentence" not in text
