"""Real nginx, unprivileged and on loopback. `python -m tests.support.nginx` fetches it if there is none."""

import re
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support.programs import program
from tests.support.waiting import wait_patiently

_UPGRADING = Path(__file__).parents[2] / "docs" / "upgrading.md"
_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log access.log;
    {temporary_folders}
    server {{
        listen 127.0.0.1:{port};
        {locations}
    }}
}}
"""
_TEMPORARY_FOLDERS = " ".join(
    f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
)


class Nginx(NamedTuple):
    port: int
    url: str  # with no slash at the end
    access_log: Path  # in the combined format


@contextmanager
def nginx(locations):
    """`locations` is the inside of a `server` block."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="sglscope-nginx-") as name:
        folder = Path(name)
        config, errors = folder / "nginx.conf", folder / "error.log"
        config.write_text(
            _CONFIG.format(port=port, locations=locations, temporary_folders=_TEMPORARY_FOLDERS)
        )
        process = subprocess.Popen([program("nginx"), "-p", folder, "-c", config, "-e", errors])
        try:
            wait_patiently(lambda: process.poll() is not None or (folder / "nginx.pid").exists())
            assert process.poll() is None, errors.read_text()
            yield Nginx(port, f"http://127.0.0.1:{port}", folder / "access.log")
        finally:
            process.kill()
            process.wait()


def documented_bridge_rule(bridge_port, target):
    """The rule in docs/upgrading.md, for this bridge and the target of this name."""
    (rule,) = re.findall(r"```nginx\n(.*?)```", _UPGRADING.read_text(), re.DOTALL)
    return rule.replace(":5007/gpu-a/", f":{bridge_port}/{target}/")


if __name__ == "__main__":
    program("nginx")
