"""Logs for the tests: recorded ones, and lines in the shapes that SGLang's source gives them."""

import re
from datetime import UTC, datetime

import sglscope

START = datetime(2026, 1, 5, 10, 0, tzinfo=UTC).timestamp()
KEY, PROMPT = "sk-very-secret", "the secret prompt"


def line(t, text, tags=""):
    return f"[{datetime.fromtimestamp(START + t, UTC):%F %T}{tags and ' ' + tags}] {text}\n"


def launch(t, slots=8, dp_size=1):
    settings = f"api_key='{KEY}', chat_template='a, tp_size=9', tp_size=1, dp_size={dp_size}"
    settings += f", max_running_requests={slots}, mem_fraction_static=0.9, chunked_prefill_size=8192"
    limits = f"max_total_num_tokens=100000, chunked_prefill_size=8192, max_running_requests={slots}"
    return line(t, f"server_args=ServerArgs(model_path='org/llama', {settings})") + line(t + 1, limits)


def start(t, until=18, **given):
    """The lines of a whole start, or of its first `until` seconds."""
    settings = {"model_path": "org/llama", "api_key": KEY, "port": 30000, "tp_size": 1}
    settings |= {"mem_fraction_static": 0.9, "chunked_prefill_size": 8192} | given
    lines = {
        0: f"server_args={settings}",
        2: "Init parallel begin.",
        3: "Load weight begin. avail mem=78.40 GB",
        8: "Load weight end. elapsed=5.00 s",
        9: "Memory pool end. avail mem=8.90 GB",
        15: "max_total_num_tokens=100000, chunked_prefill_size=8192, max_running_requests=8",
        16: "INFO:     Uvicorn running on http://127.0.0.1:30000 (Press CTRL+C to quit)",
        18: "The server is fired up and ready to roll!",
    }
    return "".join(line(t + second, text) for second, text in lines.items() if second <= until)


def traceback(last_line, *functions):
    frames = (
        f'  File "/opt/sglang/srt/models/llama.py", line 77, in {name}\n    pass\n' for name in functions
    )
    return f"Traceback (most recent call last):\n{''.join(frames)}{last_line}\n"


def prefill(t, running=3, queue=0, tags="", more=""):
    counts = f"#new-seq: 1, #new-token: 100, #cached-token: 20, token usage: 0.10, #running-req: {running}"
    return line(t, f"Prefill batch, {counts}, #queue-req: {queue}, #pending-token: {120 * queue}{more}", tags)


def decode(t, running=4, queue=0, tags="", more=""):
    counts = f"#running-req: {running}, #token: 9000, token usage: 0.09, {more}cuda graph: True"
    return line(t, f"Decode batch, {counts}, gen throughput (token/s): 160.00, #queue-req: {queue}", tags)


def answer(t, status=200):
    return line(t, f'INFO:     10.0.0.9:4100 - "POST /v1/chat/completions HTTP/1.1" {status} OK')


def busy(start, end, running=4, queue=0, tags=""):
    seconds = range(start, end)
    return "".join(
        prefill(t, running - 1, queue, tags) + answer(t) + decode(t, running, queue, tags) for t in seconds
    )


def exception(t, last_line, tags=""):
    frames = '  File "/opt/sglang/srt/managers/scheduler.py", line 9, in run\n    raise ValueError(text)\n'
    frames += '  File "/opt/sglang/srt/models/llama.py", line 77, in forward\n    x = self.mlp(x)\n'
    return (
        line(t, "Scheduler hit an exception: Traceback (most recent call last):", tags)
        + frames
        + last_line
        + "\n\n"
    )


def read(folder, log, name="a.log", **options):
    (folder / name).write_bytes(log if isinstance(log, bytes) else log.encode())
    return sglscope.read(folder / name, **{"tz": "UTC"} | options)


def summary(fleet):
    return fleet.report().as_dict()


def counted_by_scheduler(metrics):
    """Prompt tokens, cached tokens and retractions. Copies on other TP and PP ranks are left out."""

    def total(series):
        found = re.findall(rf"(?m)^sglang:{series}.*\}} (\S+)", "\n".join(first_copies))
        return round(sum(map(float, found)))

    first_copies = [text for text in metrics.splitlines() if not re.search(r'[tp]p_rank="[1-9]', text)]
    computed, cached = (
        total(rf'realtime_tokens_total\{{.*"prefill_{mode}"') for mode in ("compute", "cache")
    )
    return [computed + cached, cached, total("num_retracted_requests_total")]


def counted_from_log(fleet):
    totals = summary(fleet)["totals"]
    return [totals[name] or 0 for name in ("prompt_tokens", "cached_tokens", "retractions")]
