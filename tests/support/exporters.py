"""The real node exporter, and replies like those of the DCGM exporter, written from its list of fields."""

import socket
import subprocess
from contextlib import contextmanager

from tests.support.programs import program

FIELDS = {
    "DCGM_FI_DEV_SM_CLOCK": ("gauge", 1980),
    "DCGM_FI_DEV_MEM_CLOCK": ("gauge", 2619),
    "DCGM_FI_DEV_GPU_TEMP": ("gauge", 58),
    "DCGM_FI_DEV_POWER_USAGE": ("gauge", 512.25),
    "DCGM_FI_DEV_GPU_UTIL": ("gauge", 96),
    "DCGM_FI_DEV_XID_ERRORS": ("gauge", 0),
    "DCGM_FI_DEV_PCIE_REPLAY_COUNTER": ("counter", 3),
}


def dcgm_body(gpus=2, **changed):
    """A keyword such as `SM_CLOCK={1: 600}` sets a field of some GPUs."""
    lines = []
    for name, (kind, usual) in FIELDS.items():
        lines += [f"# HELP {name} A field of DCGM.", f"# TYPE {name} {kind}"]
        for gpu in range(gpus):
            labels = f'gpu="{gpu}",UUID="GPU-5c1e{gpu}",device="nvidia{gpu}",Hostname="rack7-n3"'
            lines.append(
                f"{name}{{{labels}}} {changed.get(name.removeprefix('DCGM_FI_DEV_'), {}).get(gpu, usual)}"
            )
    return "\n".join([*lines, ""]).encode()


@contextmanager
def node_exporter():
    """Yields its port on loopback."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [program("prometheus-node-exporter"), f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield port
        finally:
            process.terminate()
