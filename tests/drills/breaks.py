"""Breaks real SGLang in many ways, and checks what the report on each log says."""

import json
import re
import shutil
import signal
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

import sglscope
from tests.real import servers
from tests.real.traffic import EOS, client
from tests.support.waiting import wait_for

RELEASE = "1.0.1"
PROMPT, KEY = "marker-of-a-prompt", "marker-of-a-key"


@dataclass
class Break:
    """`cause` and `remedy` are patterns. `mend` turns the remedy's match into flags that have to work."""

    name: str
    stage: str
    cause: str
    remedy: str
    flags: str = ""  # {model} is a copy of the model's folder, and {spare} a free port.
    env: dict = field(default_factory=dict)
    prepare: Callable = lambda model: None
    act: Callable = lambda server: None
    mend: Callable = lambda found: ""


def config(**changes):
    def edit(model):
        path = model / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def logged(server, text):
    wait_for(lambda: text.encode() in server.log_path.read_bytes(), servers.START_TIMEOUT_S)


def generate(server, seconds=2.0, **options):
    """One request. A broken server is expected not to answer it."""
    sampling = {"max_new_tokens": 100, "logit_bias": {str(EOS): -100}}
    with suppress(httpx.HTTPError), client(server.port, timeout=seconds) as http:
        http.post("/generate", json={"text": PROMPT, "sampling_params": sampling, **options})


def while_serving(action):
    def act(server):
        servers.wait_until(server, server.is_ready)
        generate(server, 30)
        action(server)

    return act


def signalled(number):
    return lambda server: psutil.Process(server.scheduler_pid()).send_signal(number)


def kill_while_loading(server):
    logged(server, "Init parallel ends")  # It then takes a second or more to load the weights.
    signalled(signal.SIGKILL)(server)


def take_the_port(server):
    """SGLang goes on to send its warm-up to the port's owner, and would wait two minutes for an answer."""
    with socket.create_server(("127.0.0.1", server.port)):
        logged(server, "address already in use")
        servers.kill(server)


def give_up_waiting(server):
    logged(server, "Init parallel begin")
    servers.kill(server)


def hold_a_step(server):
    with client(server.port) as http:
        headers = {"Authorization": f"Bearer {KEY}"}
        http.post("/slow_down", json={"forward_sleep_time": 120}, headers=headers).raise_for_status()
    generate(server)


def freeze(server):
    """Streams get their 200 at once, and then wait for five seconds each."""
    signalled(signal.SIGSTOP)(server)
    for _ in range(10):
        generate(server, 5, stream=True)
    servers.kill(server)


TWO_NODES = "--tp-size 2 --nnodes 2 --node-rank 0 --dist-init-addr 127.0.0.1:{spare}"
# On a CPU, SGLang measures the host's free memory, which varies by more than the tiny model's size.
LARGER_MODEL = '--json-model-override-args {"intermediate_size":600000}'
CRASH_AFTER = "SGLANG_TEST_CRASH_AFTER_STREAM_OUTPUTS"
BREAKS = [
    Break(
        *("misspelt-flag", "arguments", "does not know.*--max-runing-requests", r"did you mean (--[\w-]+)"),
        f"--max-runing-requests 4 --api-kye {KEY}",
        mend=lambda found: f"{found[1]} 4",
    ),
    Break(
        *("bad-value", "arguments", "--schedule-policy: invalid choice: 'fifo'.*fcfs", "one of the values"),
        "--schedule-policy fifo",
        mend=lambda _: "--schedule-policy fcfs",
    ),
    Break(
        *("removed-flag", "arguments", "has removed.*use --attn-dp-size", "Replace it"),
        "--enable-dp-attention",
        mend=lambda _: "--attn-dp-size 1",
    ),
    Break("no-model", "arguments", "no model at that path", "--model-path", "--model-path /no/such/model"),
    Break(
        *("bad-config", "arguments", "config.json is missing or damaged", "download that file again"),
        "--model-path {model}",
        prepare=lambda model: (model / "config.json").write_text('{"model_type": "llama",'),
    ),
    Break(
        *("long-context", "arguments", "longer than the model's own", r"(--context-length) to (\d+)"),
        "--context-length 99999",
        mend=lambda found: f"{found[1]} {found[2]}",
    ),
    Break(
        *(
            "odd-chunks",
            "arguments",
            "must be divisible by page_size",
            "--chunked-prefill-size or --page-size",
        ),
        "--chunked-prefill-size 500",
        mend=lambda _: "--chunked-prefill-size 496",
    ),
    Break("bad-template", "arguments", "nor a file", "--chat-template", "--chat-template no-such-template"),
    Break(
        "absent-node",
        "process-group",
        "reach each other",
        "--dist-init-addr",
        f"{TWO_NODES} --dist-timeout 3",
    ),
    Break(
        "stuck-start", "process-group", "never became ready", "other ranks", TWO_NODES, act=give_up_waiting
    ),
    Break("killed-start", "weights", "SIGKILL", "memory limit", act=kill_while_loading),
    Break(
        *("no-weights", "weights", "weight files are missing", "--load-format"),
        "--load-format auto",
        mend=lambda _: "--load-format dummy",
    ),
    Break(
        *("damaged-weights", "weights", "damaged or cut short", "Download the weights again"),
        "--model-path {model} --load-format auto",
        prepare=lambda model: (model / "model.safetensors").write_bytes(b"version 1\n" * 20),
    ),
    Break(
        # No machine has the address space for this, so the allocation fails at once.
        *("huge-weights", "weights", "weights do not fit", "--tp-size"),
        "--model-path {model}",
        prepare=config(intermediate_size=10**13),
    ),
    Break(
        *("no-pool", "kv-pool", "No memory was left", r"(--mem-fraction-static) above ([\d.]+\d)"),
        f"--mem-fraction-static 0.0001 {LARGER_MODEL.replace('{', '{{').replace('}', '}}')}",
        mend=lambda found: f"{found[1]} {float(found[2]) + 0.05:.3f} {LARGER_MODEL}",
    ),
    Break("port-taken", "listening", r"Port \d+ is already in use", "another --port", act=take_the_port),
    Break(
        "warm-up-raises", "warm-up", "RuntimeError in _trigger_crash", "first request", env={CRASH_AFTER: "1"}
    ),
    Break(
        *("scheduler-raises", "serving", r"RuntimeError in _trigger_crash.*crash_dump_\S+pkl", "Restart it"),
        "--crash-dump-folder {model}",
        env={CRASH_AFTER: "40"},
        act=while_serving(lambda server: None),
    ),
    Break("killed", "serving", "SIGKILL", "memory limit", act=while_serving(signalled(signal.SIGKILL))),
    Break(
        "segfault", "serving", "segmentation fault", "core file", act=while_serving(signalled(signal.SIGSEGV))
    ),
    Break(
        *("watchdog", "serving", "took no step for 10 s", "py-spy"),
        f"--watchdog-timeout 10 --admin-api-key {KEY}",
        act=while_serving(hold_a_step),
    ),
    Break("frozen", "serving", "no batch followed", "py-spy", act=while_serving(freeze)),
]


def stage(broken, path):
    with tempfile.TemporaryDirectory() as folder:
        model = Path(shutil.copytree(servers.model_folder(RELEASE), Path(folder, "model")))
        broken.prepare(model)
        flags = broken.flags.format(model=model, spare=servers.free_ports()).split()
        with servers.launched(RELEASE, "--dp-size", "1", *flags, env=broken.env) as server:
            try:
                broken.act(server)
                wait_for(lambda: server.process.poll() is not None, servers.START_TIMEOUT_S)
            finally:
                shutil.copy(server.log_path, path)


def judge(broken, path):
    """What the report misses, and the flags that its remedy leads to."""
    report = sglscope.read(path).report().as_dict()
    found = [each for each in report["findings"] if each["severity"] != "info"]
    if len(found) != 1:
        return [f"{len(found)} findings"], ""
    (found,), (start,) = found, report["starts"]
    remedy = re.search(broken.remedy, found["remedy"])
    checks = {
        "the cause": re.search(broken.cause, found["message"]),
        "the remedy": remedy,
        "the stage": broken.stage == ("serving" if start["ready"] else start["stages"][-1]["name"]),
        "the line": found["log"] or broken.name == "frozen",
        "a secret": not re.search(f"{PROMPT}|{KEY}", json.dumps(report)),
    }
    return [name for name, holds in checks.items() if not holds], broken.mend(remedy) if remedy else ""


def run(names, folder, again=False):
    """Prints a row for each break, and returns the misses. `again` judges the logs of the last run."""
    folder.mkdir(parents=True, exist_ok=True)
    print("| Break | Stage | Misses |\n| --- | --- | --- |")
    missed, mended = [], []
    for broken in (each for each in BREAKS if each.name in names or not names):
        path = folder / f"{broken.name}.log"
        if not again:
            stage(broken, path)
        misses, flags = judge(broken, path)
        print(f"| {broken.name} | {broken.stage} | {', '.join(misses)} |", flush=True)
        missed, mended = missed + misses, mended + flags.split()
    # Without its broken flag, each launch is the same one. So a single launch tries all the remedies.
    if not again:
        with servers.sglang(RELEASE, "--dp-size", "1", *mended) as server:
            shutil.copy(server.log_path, folder / "mended.log")
    report = sglscope.read(folder / "mended.log").report().as_dict()
    misses = [each["rule"] for each in report["findings"] if each["severity"] != "info"]
    misses += ["not ready"] * (not report["starts"][0]["ready"])
    print(f"| With the remedies: `{' '.join(mended)}` | ready | {', '.join(misses)} |")
    return missed + misses
