"""Runs in SGLang's own Python. It tries launch flags and imports, and starts no server.

usage: try_names.py CASES.json RESULTS.json
"""

import argparse
import contextlib
import importlib
import io
import json
import sys
from pathlib import Path

from sglang.srt.server_args import ServerArgs

parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)


def parses(flags):
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            parser.parse_args(["--model-path", "m", *flags])
    except SystemExit:
        return False
    return True


def imports(module, names):
    """Whether each name can be imported. None if the module needs something that this machine lacks."""
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        return dict.fromkeys(names, False) if f"{module}.".startswith(f"{error.name}.") else None
    except Exception:
        return None
    return {name: has(module, name) for name in names}


def has(module, name):
    try:
        return hasattr(__import__(module, fromlist=[name]), name)
    except Exception:
        return None


cases = json.loads(Path(sys.argv[1]).read_text())
results = {
    "flags": [parses(flags) for flags in cases.get("flags", ())],
    "imports": {module: imports(module, names) for module, names in cases.get("imports", {}).items()},
}
Path(sys.argv[2]).write_text(json.dumps(results))
