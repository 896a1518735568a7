"""Real SGLang and its routers, on CPU, for the length of a `with` block."""

import os
import random
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tests.real.traffic import call
from tests.support.waiting import wait_for

SCRIPTS = Path(__file__).parent / "scripts"
HOME = Path(os.environ.get("REAL_SGLANG_HOME", "~/.cache/real-sglang")).expanduser()
START_TIMEOUT_S = 400
STOP_TIMEOUT_S = 15
PORTS_PER_SERVER = 30  # see scripts/serve.sh


@dataclass(frozen=True)
class Server:
    port: int
    log_path: Path  # standard output and error; deleted when the server has stopped
    process: psutil.Popen

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def is_ready(self):
        return b"fired up and ready to roll" in self.log_path.read_bytes()

    def scheduler_pid(self, rank=0):
        """Stop this process with SIGSTOP to hang the rank."""
        titles = {child.pid: "".join(child.cmdline()[:1]) for child in self.process.children(recursive=True)}
        schedulers = {pid: title for pid, title in titles.items() if title.startswith("sglang::scheduler")}
        (pid,) = (
            pid
            for pid, title in schedulers.items()
            if f"DP{rank}" in title.split("_") or (rank == 0 and "_DP" not in title)
        )
        return pid


@contextmanager
def launched(version="1.0.1", *flags, port=None, env=None):
    """A server that is still starting: two DP ranks from 0.5.16, one before. `flags` override serve.sh's."""
    subprocess.run([SCRIPTS / "install.sh", version], check=True)
    port = port or free_ports()
    with _running([SCRIPTS / "serve.sh", version, str(port), *flags], port, env) as server:
        yield server


@contextmanager
def sglang(version="1.0.1", *flags, port=None):
    """As `launched`, once it has warmed up."""
    with launched(version, *flags, port=port) as server:
        wait_until(server, server.is_ready)
        yield server


@contextmanager
def router(*worker_ports, flags=(), port=None):
    """sglang-router, once it has registered every worker. `--policy power_of_two` needs two of them."""
    port = port or free_ports()
    urls = [f"http://127.0.0.1:{worker}" for worker in worker_ports]

    def knows_workers():
        with suppress(httpx.HTTPError):
            workers = call(port, "/workers").raise_for_status().json()["workers"]
            return {worker["url"].partition("@")[0] for worker in workers if worker["is_healthy"]} == {*urls}
        return False

    with _running([SCRIPTS / "router.sh", str(port), "--worker-urls", *urls, *flags], port) as server:
        wait_until(server, knows_workers)
        yield server


@contextmanager
def smg(*flags, port):
    """smg, while it starts. Its metrics are on its default port, so it needs a network of its own."""
    subprocess.run([SCRIPTS / "install-extras.sh"], check=True)
    command = [HOME / "extras/bin/smg", "launch", "--host", "127.0.0.1", "--port", str(port)]
    with _running(
        [*command, "--prometheus-host", "127.0.0.1", *flags], port, {"HF_HUB_OFFLINE": "1"}
    ) as server:
        yield server


def pd_side(role, *flags, port):
    """A prefill or a decode server, while it starts. The bootstrap port is five above its own."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Mooncake listens on all interfaces"
    subprocess.run([SCRIPTS / "install-extras.sh"], check=True)
    of_role = {
        "prefill": ("--disaggregation-bootstrap-port", str(port + 5)),
        "decode": ("--disaggregation-decode-retraction-backup", "cpu_tensor"),  # The default needs CUDA.
    }
    flags = (
        "--disaggregation-mode",
        role,
        "--disaggregation-transfer-backend",
        "mooncake",
        *of_role[role],
        *flags,
    )
    env = {"EXTRA_PACKAGES": str(HOME / "extras/mooncake"), "MC_FORCE_TCP": "1", "MOONCAKE_PROTOCOL": "tcp"}
    return launched("1.0.1", *flags, port=port, env=env)


@contextmanager
def _running(command, port, env=None):
    with tempfile.TemporaryDirectory(prefix="sglscope-real-") as folder:
        log_path = Path(folder, "server.log")
        with log_path.open("wb") as log:
            # SGLang signals its parent and its process group when it fails, so it gets a session of its own.
            process = psutil.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                env=os.environ | (env or {}),
            )
        try:
            yield Server(port, log_path, process)
        finally:
            _stop(process)


def wait_until(server, is_ready):
    try:
        wait_for(lambda: server.process.poll() is not None or is_ready(), START_TIMEOUT_S)
        assert server.process.poll() is None, "the server ended while it started"
    except AssertionError as error:
        error.add_note(server.log_path.read_text(errors="replace")[-4000:])
        raise


def model_folder(version):
    subprocess.run([SCRIPTS / "install.sh", version], check=True)
    return HOME / version / "tiny"


def kill(server):
    """End all of its processes at once, as the kernel or an orchestrator does."""
    _tell([server.process, *server.process.children(recursive=True)], psutil.Process.kill)


def _stop(process):
    """Ask first, so that SGLang removes its shared memory; then kill what is left."""
    children = []
    with suppress(psutil.NoSuchProcess):
        children = process.children(recursive=True)
    _tell([process, *children], psutil.Process.resume)
    _tell([process], psutil.Process.terminate)
    psutil.wait_procs([process], STOP_TIMEOUT_S)
    _tell([process, *children], psutil.Process.kill)
    process.wait()


def _tell(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


def free_ports():
    """The first of a free run, below the ports that the kernel gives to outgoing connections."""
    for first in random.sample(range(20_000, 29_000, PORTS_PER_SERVER), 50):
        with suppress(OSError), ExitStack() as probes:
            for port in range(first, first + PORTS_PER_SERVER):
                probes.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise AssertionError("no free ports")
